"""One job on this machine: its monitor process, and what that reports, in the terms of a cluster."""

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

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.job.stored.tracking import CONTROL
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Container, JobObject, Pod, Snapshot
from airflow_mpi_provider.local import monitor
from airflow_mpi_provider.local.local_plan import API_VERSION, LocalPlan


class LocalJob:
    def __init__(self, plan: LocalPlan, process: subprocess.Popen[bytes]) -> None:
        now, host, self.job_folder = time.time(), socket.gethostname(), plan.job_folder
        uid = self.job_folder.folder.name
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
        main = Container(FRAMEWORKS[self.ref.kind].container)
        self.pods = {
            p.name: Pod(p.name, f"{uid}/{p.name}", p.role, now, main, p.index, hostname=host, node=host)
            for p in plan.processes
        }
        self.watchers: list[Callable[[], None]] = []
        self._monitor = process
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    def start(cls, plan: LocalPlan) -> "LocalJob":
        job_folder = plan.job_folder
        processes = [
            {
                "name": p.name,
                "argv": p.argv,
                "env": p.env,
                "cwd": job_folder.working_dir,
                "log": job_folder.log(p.name),
                "rank_failed": f"{CONTROL}rank-exit ",
            }
            for p in plan.processes
        ]
        try:
            job_folder.create(
                plan.files | {job_folder.folder / monitor.PROCESSES_FILE: json.dumps(processes, default=str)}
            )
            # asyncio's own subprocesses are killed when their loop goes, and the monitor must outlive it.
            process = subprocess.Popen(
                (sys.executable, monitor.__file__, job_folder.folder, str(os.getpid())),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Out of reach of whatever ends the worker's process group, and of Ctrl-C.
                start_new_session=True,
            )
        except OSError as error:
            shutil.rmtree(job_folder.folder, ignore_errors=True)
            raise ClusterError(f"The job cannot be set up in {job_folder.folder}: {error}") from None
        return cls(plan, process)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.ref, self.root, pods=tuple(self.pods.values()), starting="starting its processes"
        )

    def connection_error(self) -> None:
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
        assert self._monitor.stdin
        if not self._monitor.stdin.closed:
            with contextlib.suppress(BrokenPipeError):
                self._monitor.stdin.write(b"stop\n")
        await asyncio.shield(self._listener)

    async def delete(self) -> None:
        """The monitor carries this out even if the wait is cancelled."""
        assert self._monitor.stdin
        self._monitor.stdin.close()
        self.root = None
        self.update()
        await asyncio.shield(self._listener)
        await asyncio.to_thread(self._monitor.wait)
        shutil.rmtree(self.job_folder.folder, ignore_errors=True)  # A monitor that was killed could not.

    async def _listen(self) -> None:
        lines = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), self._monitor.stdout
        )
        with contextlib.closing(pipe):
            async for line in lines:
                self._note(**json.loads(line))
        if lost := [name for name, pod in self.pods.items() if not pod.finished]:
            await asyncio.to_thread(monitor.end_descendants, self._monitor.pid)
            for name in lost:
                self._note(name, time.time(), 1, "its monitor process ended unexpectedly")

    def _note(self, name: str, at: float, code: int | None = None, message: str = "") -> None:
        pod = self.pods[name]
        if code is None:
            main, phase = replace(pod.main, state="running", started_at=at), "Running"
        else:
            main = replace(pod.main, state="terminated", exit_code=code, finished_at=at, message=message)
            phase = "Failed" if code else "Succeeded"
        self.pods[name] = replace(pod, main=main, phase=phase)
        if code is not None and pod.role == FRAMEWORKS[self.ref.kind].lead:
            self.update(conditions=(Condition(phase, True, at),))
        else:
            self.update()
