"""A real Airflow on loopback, as four processes that can be stopped and killed one by one."""

import json
import secrets
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
import psutil

from sandbox import airflow_home
from sandbox.airflow_api import Api, Task, poll
from sandbox.errors import SandboxError
from sandbox.layout import LOOPBACK
from sandbox.system import free_ports, log_tail, run

# Not `airflow standalone`: its log servers listen on every interface.
_FLAGS = {
    "api-server": (),
    "scheduler": ("--skip-serve-logs",),
    "dag-processor": (),
    "triggerer": ("--skip-serve-logs",),
}


class Airflow:
    """Use it as a context manager; ``api`` is then logged in as ``admin``.

    :param folder: becomes ``AIRFLOW_HOME``; each component's output goes to ``<name>.log`` in it
    :param dags: the DAG folder, by default an empty one; files may be added at any time
    :param connections: connection id → the extras of a ``kubernetes`` connection
    :param settings: ``section.key`` → value
    :param database_url: an empty database to use instead of SQLite
    :param components: which to start. A suffix names a further one of a kind: ``triggerer.2``.
    :param variables: further environment variables
    :param program: the ``airflow`` of another installation, which then needs a ``database_url``
    """

    api: Api

    def __init__(
        self,
        folder: Path,
        dags: Path | None = None,
        *,
        connections: Mapping[str, Mapping[str, object]] = {},
        settings: Mapping[str, object] = {},
        database_url: str | None = None,
        components: Sequence[str] = tuple(_FLAGS),
        variables: Mapping[str, str] = {},
        program: Path = airflow_home.PROGRAM,
    ) -> None:
        self.folder, self.dags, self.program = folder, dags or folder / "dags", program
        self.dags.mkdir(parents=True, exist_ok=True)
        (port,) = free_ports(1)
        self.url = f"http://{LOOPBACK}:{port}"
        self.passwords = {role: secrets.token_urlsafe(12) for role in ("admin", "viewer")}
        usual = airflow_home.prepare(folder, port, self.passwords) | {
            "core.dags_folder": self.dags,
            "database.sql_alchemy_conn": database_url or airflow_home.copy_database(folder / "airflow.db"),
        }
        self.environment = airflow_home.environment(folder, {**usual, **settings}, program) | dict(variables)
        for conn_id, extra in connections.items():
            connection = {"conn_type": "kubernetes", "extra": dict(extra)}
            self.environment[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps(connection)
        self._components = components
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        if database_url:
            self.cli("db", "migrate")

    def __enter__(self) -> Self:
        try:
            self.start(*self._components)
            self.api = self.login("admin")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill(*self._processes)

    def login(self, user: str) -> Api:
        """Return the API as ``admin`` or ``viewer`` sees it."""
        return Api(self.url, user, self.passwords[user], self.folder / "logs")

    def cli(self, *arguments: str) -> str:
        """Run ``airflow`` with these arguments and return its output."""
        return run(self.program, *arguments, cwd=self.folder, env=self.environment)

    def start(self, *names: str) -> None:
        """Start those of the components that are not running. Only the API server is waited for."""
        for name in names:
            if name in self._processes:
                continue
            kind = name.partition(".")[0]
            with self.log_file(name).open("ab") as log:
                self._processes[name] = subprocess.Popen(
                    [self.program, kind, *_FLAGS[kind]],
                    cwd=self.folder,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # Linux shares the processor between sessions, and each container is one.
                    start_new_session=True,
                )
        if "api-server" in names:
            try:
                poll(self._answers, "Airflow's API server")
            except SandboxError as error:
                raise SandboxError(f"{error}\n{log_tail(self.log_file('api-server'))}") from None

    def stop(self, name: str, seconds: float = 60) -> None:
        """Shut a component down as a redeployment does: SIGTERM, and SIGKILL for whatever outstays it."""
        family = self._family(name)
        process = self._processes.pop(name)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        _send(family, signal.SIGKILL)
        process.wait()

    def kill(self, *names: str) -> None:
        """End components as a lost machine does. The scheduler's running tasks die with it."""
        for name in self._processes.keys() & names:
            # Frozen first, so that none sees another die or starts a new child.
            self.signal(name, signal.SIGSTOP)
            self.signal(name, signal.SIGKILL)
            self._processes.pop(name).wait()

    def restart(self, name: str) -> None:
        self.stop(name)
        self.start(name)

    def signal(self, name: str, number: int) -> None:
        """Signal a component and all its descendants: SIGSTOP makes it stall, and SIGCONT carry on."""
        _send(self._family(name), number)

    def signal_task(self, task: Task, number: int, *, supervisor: bool = False) -> bool:
        """Signal the process that runs a task, and say whether there was one.

        :param supervisor: signal its parent instead, as the shutdown of a worker does. Only in Airflow 3.3
            does the parent pass it on, so in others the task gets the signal itself.
        """
        version = self.api.request("GET", "version")["version"]
        supervisor = supervisor and tuple(map(int, version.split(".")[:2])) == (3, 3)
        info = task.info()
        for process in self._family("scheduler") if info.get("state") == "running" else ():
            if process.pid == info["pid"]:
                with suppress(psutil.NoSuchProcess):
                    (psutil.Process(process.ppid()) if supervisor else process).send_signal(number)
                    return True
        return False

    def pid(self, name: str) -> int:
        return self._processes[name].pid

    def log_file(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def check(self) -> None:
        """Raise if a component has ended by itself."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise SandboxError(f"Airflow's {name} stopped. {log_tail(self.log_file(name))}")

    def _answers(self) -> bool:
        self.check()
        try:
            return httpx.get(f"{self.url}/api/v2/version", trust_env=False, timeout=60).is_success
        except httpx.TransportError:
            return False

    def _family(self, name: str) -> list[psutil.Process]:
        if name not in self._processes or self._processes[name].poll() is not None:
            return []
        head = psutil.Process(self.pid(name))
        return [head, *head.children(recursive=True)]


def _send(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
