"""The process under measurement. It runs triggers in Airflow's own `TriggerRunner`, or follows one pod's log.

Each line of standard input is a call to a method of `Subject`, and is answered by one line of output.
"""

import asyncio
import cProfile
import gc
import json
import os
import sys
import time
import uuid
from collections import Counter, deque
from pathlib import Path
from typing import Any

from airflow.executors.workloads import RunTrigger
from airflow.executors.workloads.task import TaskInstanceDTO
from airflow.jobs.triggerer_job_runner import TriggerRunner
from airflow.sdk.execution_time import task_runner
from airflow.sdk.log import configure_logging, reset_logging

_WATCHDOG_SLEEP = 0.1


class _Supervisor:
    """Stands in for the triggerer's parent process, to which a trigger sends its XCom values."""

    def __init__(self) -> None:
        self.messages = 0
        self.running: set[str] = set()

    def send(self, msg: Any) -> None:
        body = msg.model_dump()
        self.messages += 1
        if isinstance(body.get("value"), dict) and body["value"].get("state") == "Running":
            self.running.add(body["run_id"])

    async def asend(self, msg: Any) -> None:
        self.send(msg)
        await asyncio.sleep(0)


class _StampedEvents(deque[Any]):
    """The runner's queue of events, which notes when each arrives and keeps none."""

    def __init__(self) -> None:
        super().__init__()
        self.fired: dict[int, float] = {}
        self.outcomes = Counter[str]()

    def append(self, entry: Any) -> None:
        self.fired[entry.trigger_id] = time.monotonic()
        payload = entry.event.payload
        ours = json.loads(payload.get("outcome", "{}"))
        self.outcomes[ours.get("state") or payload.get("status") or str(payload)] += 1


class Subject:
    def __init__(self) -> None:
        self._runner = TriggerRunner()
        self._runner.events = self._events = _StampedEvents()
        task_runner.SUPERVISOR_COMMS = self._supervisor = _Supervisor()
        self._names: list[str] = []
        self._gap = self._collection = self._collection_began = 0.0
        self._profile = cProfile.Profile(time.thread_time)
        self._watchdog = asyncio.create_task(self._watch())
        gc.callbacks.append(self._time_collection)

    async def start(self, triggers: list[tuple[str, str, dict[str, Any]]]) -> None:
        for name, classpath, kwargs in triggers:
            instance = TaskInstanceDTO.model_construct(
                id=uuid.uuid4(), dag_id="bench", task_id="train", run_id=name, try_number=1, map_index=-1
            )
            self._runner.to_create.append(
                RunTrigger(
                    id=len(self._names), classpath=classpath, encrypted_kwargs=json.dumps(kwargs), ti=instance
                )
            )
            self._names.append(name)
        await self._runner.create_triggers()

    async def progress(self) -> dict[str, Any]:
        tasks = (details["task"] for details in self._runner.triggers.values())
        errors = [error for _, error in self._runner.failed_triggers]
        errors += [task.exception() for task in tasks if task.done()]
        if error := next(filter(None, errors), None):
            raise error
        return {"running": len(self._supervisor.running), "fired": len(self._events.fired)}

    async def events(self) -> dict[str, Any]:
        fired = {self._names[number]: moment for number, moment in self._events.fired.items()}
        return {"fired": fired, "outcomes": self._events.outcomes}

    async def sample(self) -> dict[str, Any]:
        """Totals so far, and the extremes since the last sample."""
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        sample = {
            "at": time.monotonic(),
            "cpu": time.process_time(),
            "memory": int(status["VmRSS"].split()[0]) * 1024,
            "peak": int(status["VmHWM"].split()[0]) * 1024,
            "gap": self._gap,
            "collection": self._collection,
            "messages": self._supervisor.messages,
        }
        self._gap = self._collection = 0
        return sample

    async def collect(self) -> float:
        """Return how long a full garbage collection takes. It counts in no sample."""
        extremes, began = (self._gap, self._collection), time.monotonic()
        gc.collect()
        seconds = time.monotonic() - began
        await asyncio.sleep(2 * _WATCHDOG_SLEEP)
        self._gap, self._collection = extremes
        return seconds

    async def profile(self, path: str | None) -> None:
        """Write the profile so far to ``path``, if given, and begin a new one."""
        if path:
            self._profile.dump_stats(path)
        self._profile = cProfile.Profile(time.thread_time)
        self._profile.enable()

    async def follow_as_peer(self, namespace: str, pod: str) -> float:
        """Follow a log to its end as `KubernetesPodOperator` does, and return the seconds that took."""
        from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator

        operator = KubernetesPodOperator(task_id="train")
        found = operator.client.read_namespaced_pod(pod, namespace)
        manager, began = operator.pod_manager, time.monotonic()
        manager.fetch_requested_container_logs(pod=found, containers="main", follow_logs=True)
        return time.monotonic() - began

    async def _watch(self) -> None:
        """Time the event loop as Airflow's watchdog does."""
        while True:
            began = time.monotonic()
            await asyncio.sleep(_WATCHDOG_SLEEP)
            self._gap = max(self._gap, time.monotonic() - began)

    def _time_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collection_began = time.monotonic()
        else:
            self._collection = max(self._collection, time.monotonic() - self._collection_began)


async def _serve(log: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    reset_logging()
    configure_logging(json_output=True, output=log.open("wb", buffering=0), sending_to_supervisor=True)
    sys.excepthook = sys.__excepthook__
    subject, calls = Subject(), asyncio.StreamReader(limit=2**30)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(calls), sys.stdin)
    while line := await calls.readline():
        method, arguments = json.loads(line)
        print(json.dumps(await getattr(subject, method)(*arguments)), file=answers)
    # Cancelling thousands of triggers one by one would only cost time.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
