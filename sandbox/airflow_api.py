"""A user's view of a running Airflow: its REST API, a DAG run and one task of it."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from sandbox.errors import SandboxError

FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
PATIENCE = 360.0

_Value = TypeVar("_Value")


class ApiError(SandboxError):
    """Airflow refused a request."""

    def __init__(self, response: httpx.Response) -> None:
        request = response.request
        super().__init__(f"{request.method} {request.url.path}: {response.status_code} {response.text}")
        self.status = response.status_code


def poll(condition: Callable[[], _Value | None], what: str, seconds: float = PATIENCE) -> _Value:
    """Return the first true value of ``condition``, asking seldom, because each question costs Airflow."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SandboxError(f"Gave up after {seconds:.0f} s of waiting for {what}.")
        time.sleep(1)
    return value


class Api:
    """Requests below ``/api/v2`` by one user. It may be shared between threads."""

    def __init__(self, url: str, user: str, password: str, logs: Path) -> None:
        self.logs = logs
        # Without kept connections, a restart of the server breaks no later request.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False, limits=limits)
        login = {"username": user, "password": password}
        self.token: str = _body(self._http.post("/auth/token", json=login))["access_token"]
        self._http.headers["Authorization"] = f"Bearer {self.token}"

    def request(self, method: str, path: str, body: object = None, **query: Any) -> Any:
        """Return the JSON of the answer, or raise ``ApiError``."""
        return _body(self._http.request(method, f"/api/v2/{path}", json=body, params=query))

    def find(self, path: str, **query: Any) -> Any:
        """Like a GET, with ``None`` for what does not exist."""
        try:
            return self.request("GET", path, **query)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def add_connection(self, conn_id: str, extra: Mapping[str, object]) -> None:
        """Store a ``kubernetes`` connection in Airflow's database."""
        connection = {"connection_id": conn_id, "conn_type": "kubernetes", "extra": json.dumps(dict(extra))}
        self.request("POST", "connections", connection)

    def trigger(
        self, dag_id: str, conf: Mapping[str, object] = {}, run_id: str | None = None, day: str | None = None
    ) -> "Run":
        """Start a run, as soon as Airflow has parsed the DAG.

        :param day: its logical date, such as 2025-01-31.
        """

        def parsed() -> bool:
            if self.find(f"dags/{dag_id}"):
                return True
            for error in self.request("GET", "importErrors")["import_errors"]:
                if Path(error["filename"]).stem == dag_id:
                    raise SandboxError(f"Airflow cannot import {error['filename']}:\n{error['stack_trace']}")
            return False

        poll(parsed, f"the DAG {dag_id}")
        run = Run(self, dag_id, run_id or f"run_{secrets.token_hex(4)}")
        body = {"dag_run_id": run.run_id, "logical_date": day and f"{day}T00:00:00Z", "conf": dict(conf)}
        self.request("POST", f"dags/{dag_id}/dagRuns", body)
        return run


@dataclass(frozen=True)
class Run:
    """One run of a DAG."""

    api: Api
    dag_id: str
    run_id: str

    @property
    def path(self) -> str:
        return f"dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"

    def state(self) -> str:
        return str(self.api.request("GET", self.path)["state"])

    def wait(self, seconds: float = PATIENCE) -> str:
        """Return ``success`` or ``failed`` once the run has ended."""
        return poll(lambda: _among(self.state(), FINISHED), f"the end of {self.path}", seconds)

    def task(self, task_id: str, map_index: int = -1) -> "Task":
        return Task(self, task_id, map_index)

    def loop_task(self, task_id: str, iteration: int, map_index: int = -1) -> "LoopTask":
        return LoopTask(self, task_id, map_index, iteration=iteration)

    def delete(self) -> None:
        self.api.request("DELETE", self.path)


@dataclass(frozen=True)
class Task:
    """One task instance, through all its tries."""

    run: Run
    task_id: str
    map_index: int = -1

    @property
    def path(self) -> str:
        index = f"/{self.map_index}" if self.map_index >= 0 else ""
        return f"{self.run.path}/taskInstances/{self.task_id}{index}"

    def info(self) -> dict[str, Any]:
        """Return ``state``, ``try_number``, ``pid`` and the rest; nothing until a mapped task is expanded."""
        return self.run.api.find(self.path) or {}

    def state(self) -> str | None:
        return self.info().get("state")

    def wait(self, *states: str, try_number: int = 1, seconds: float = PATIENCE) -> str:
        """Wait for one of ``states`` in that try or a later one. Any end will do if none is named."""

        def reached() -> str | None:
            info = self.info()
            if info.get("try_number", 0) < try_number:
                return None
            if states and info["state"] in FINISHED and info["state"] not in states:
                raise SandboxError(f"{self.path} ended as {info['state']}:\n{self.log()[-6000:]}")
            return _among(info["state"], states or FINISHED)

        return poll(reached, f"{self.path} to be {' or '.join(states) or 'finished'}", seconds)

    def xcom(self, key: str = "return_value") -> Any:
        """Return the value under ``key``, or ``None`` if there is none."""
        path = f"{self.run.path}/taskInstances/{self.task_id}/xcomEntries/{key}"
        entry = self.run.api.find(path, stringify=False, **self._selection())
        return entry and entry["value"]

    def clear(self) -> None:
        task = self.task_id if self.map_index < 0 else [self.task_id, self.map_index]
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run.run_id, "task_ids": [task]}
        self.run.api.request("POST", f"dags/{self.run.dag_id}/clearTaskInstances", body)

    def mark(self, state: str) -> None:
        self.run.api.request("PATCH", self.path, {"new_state": state})

    def records(self, try_number: int | None = None) -> list[dict[str, Any]]:
        """Return what workers and triggerers have logged, by time. It is read from the files."""
        files = sorted(self._log_folder().glob(f"attempt={try_number or '*'}.log*"))
        return sorted((each for file in files for each in _records(file)), key=lambda each: each["timestamp"])

    def log(self, try_number: int | None = None) -> str:
        """Return the messages of one try, or of all, with the exceptions that they carry."""
        return "".join(f"{message(record)}\n" for record in self.records(try_number))

    def wait_for_log(self, text: str, try_number: int | None = None, seconds: float = PATIENCE) -> None:
        """Wait for the text anywhere but in the logged manifests, which hold the program's source."""

        def logged() -> bool:
            messages = map(message, self.records(try_number))
            return any(text in each for each in messages if not each.startswith("apiVersion:"))

        try:
            poll(logged, f"{text!r} in the log of {self.path}", seconds)
        except SandboxError as error:
            raise SandboxError(f"{error} It ends:\n{self.log()[-6000:]}") from None

    def _selection(self) -> dict[str, Any]:
        """Return the query that tells this instance of the task from its others."""
        return {"map_index": self.map_index}

    def _log_folder(self) -> Path:
        run = self.run
        folder = run.api.logs / f"dag_id={run.dag_id}/run_id={run.run_id}/task_id={self.task_id}"
        return folder / f"map_index={self.map_index}" if self.map_index >= 0 else folder


@dataclass(frozen=True, kw_only=True)
class LoopTask(Task):
    """A task instance in one pass of a task loop, from Airflow 3.4.

    :param trajectory: whose logs are read. It rises when a clear of the loop's gate repeats later passes.
    """

    iteration: int
    trajectory: int = 1

    def info(self) -> dict[str, Any]:
        listed = self.run.api.request("GET", f"{self.run.path}/taskInstances", task_id=self.task_id)
        for each in listed["task_instances"]:
            if each["map_index"] == self.map_index and each["loop_iteration"]["iteration"] == self.iteration:
                return dict(each)
        return {}

    def clear(self) -> None:
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run.run_id}
        body["task_instance_ids"] = [self.info()["id"]]
        self.run.api.request("POST", f"dags/{self.run.dag_id}/clearTaskInstances", body)

    def mark(self, state: str) -> None:
        self.run.api.request("PATCH", self.path, {"new_state": state} | self._selection())

    def _selection(self) -> dict[str, Any]:
        info = self.info()
        return {key: info[key] for key in ("region_id", "region_index")}

    def _log_folder(self) -> Path:
        trajectory = f".{self.trajectory}" if self.trajectory > 1 else ""
        folder = super()._log_folder() / f"pass={self.iteration}{trajectory}"
        return folder / f"map={self.map_index}" if self.map_index >= 0 else folder


def message(record: Mapping[str, Any]) -> str:
    """Return a log record's text, followed by its exceptions."""
    errors = [f"{each['exc_type']}: {each['exc_value']}" for each in record.get("error_detail") or []]
    return "\n".join([str(record["event"]), *errors])


def _records(file: Path) -> Iterator[dict[str, Any]]:
    # What follows the last newline is still being written.
    return map(json.loads, file.read_bytes().split(b"\n")[:-1])


def _among(state: str | None, states: tuple[str, ...]) -> str | None:
    return state if state in states else None


def _body(response: httpx.Response) -> Any:
    if response.is_error:
        raise ApiError(response)
    return response.json() if response.content else None
