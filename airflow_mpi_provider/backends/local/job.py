"""One job on this machine: its keeper process, and what that reports, in the terms of a cluster."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from airflow_mpi_provider.backends.local import keeper
from airflow_mpi_provider.backends.local.plan import API_VERSION, LocalPlan
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.lifecycle.snapshot import Condition, Container, JobObject, JobRef, Pod, Snapshot
from airflow_mpi_provider.spec.tracking import CONTROL


class LocalJob:
    def __init__(self, plan: LocalPlan, process: subprocess.Popen[bytes]) -> None:
        now, host, self.scratch = time.time(), socket.gethostname(), plan.scratch
        uid = self.scratch.folder.name
        self.ref = JobRef(
            name=plan.name,
            namespace="local",
            uid=uid,
            kind=plan.kind,
            backend="local",
            api_version=API_VERSION,
        )
        self.record = plan.record
        self.root: JobObject | None = JobObject(plan.name, uid, now, plan.record)
        main = Container(self.ref.facts.container)
        self.pods = {
            p.name: Pod(p.name, f"{uid}/{p.name}", p.role, now, main, p.index, hostname=host, node=host)
            for p in plan.processes
        }
        self.watchers: list[Callable[[], None]] = []
        self._keeper = process
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    def start(cls, plan: LocalPlan) -> "LocalJob":
        scratch = plan.scratch
        orders = [
            {
                "name": p.name,
                "argv": p.argv,
                "env": p.env,
                "cwd": scratch.working_dir,
                "log": scratch.log(p.name),
                "rank_failed": f"{CONTROL}rank-exit ",
            }
            for p in plan.processes
        ]
        try:
            scratch.create(plan.files | {scratch.folder / keeper.ORDERS: json.dumps(orders, default=str)})
            # asyncio's own subprocesses are killed when their loop goes, and the keeper must outlive it.
            process = subprocess.Popen(
                (sys.executable, keeper.__file__, scratch.folder, str(os.getpid())),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Out of reach of whatever ends the worker's process group, and of Ctrl-C.
                start_new_session=True,
            )
        except OSError as error:
            shutil.rmtree(scratch.folder, ignore_errors=True)
            raise ClusterError(f"The job cannot be set up in {scratch.folder}: {error}") from None
        return cls(plan, process)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.ref, self.root, pods=tuple(self.pods.values()))

    def trouble(self) -> None:
        """Nothing stands between us and our own processes."""

    def runs(self, name: str) -> bool:
        return name in self.pods and not self.pods[name].finished

    def update(self, **changes: Any) -> None:
        """Change the job object."""
        self.root = self.root and replace(self.root, **changes)
        for changed in self.watchers:
            changed()

    async def stop(self) -> None:
        """Return once no process is left. The logs stay."""
        assert self._keeper.stdin
        if not self._keeper.stdin.closed:
            with contextlib.suppress(BrokenPipeError):
                self._keeper.stdin.write(b"stop\n")
        await asyncio.shield(self._listener)

    async def delete(self) -> None:
        """The keeper carries this out even if the wait is cancelled."""
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self.root = None
        self.update()
        await asyncio.shield(self._listener)
        await asyncio.to_thread(self._keeper.wait)
        shutil.rmtree(self.scratch.folder, ignore_errors=True)  # A keeper that was killed could not.

    async def _listen(self) -> None:
        reports = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reports), self._keeper.stdout
        )
        with contextlib.closing(pipe):
            async for line in reports:
                self._note(**json.loads(line))
        if lost := [name for name, pod in self.pods.items() if not pod.finished]:
            await asyncio.to_thread(keeper.end_family, self._keeper.pid)
            for name in lost:
                self._note(name, time.time(), 1, "the process that watched over it ended unexpectedly")

    def _note(self, name: str, at: float, code: int | None = None, message: str = "") -> None:
        pod = self.pods[name]
        if code is None:
            main, phase = replace(pod.main, state="running", started_at=at), "Running"
        else:
            main = replace(pod.main, state="terminated", exit_code=code, finished_at=at, message=message)
            phase = "Failed" if code else "Succeeded"
        self.pods[name] = replace(pod, main=main, phase=phase)
        if code is not None and pod.role == self.ref.facts.lead:
            self.update(conditions=(Condition(phase, True, at),))
        else:
            self.update()
