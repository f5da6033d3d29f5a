"""One job on this machine: its kubelet process, and what that reports, in the terms of a cluster."""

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
from pathlib import Path
from typing import Any

from airflow_mpi_provider.agent.events import split_tally
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Container, JobObject, Pod, Snapshot
from airflow_mpi_provider.local import kubelet
from airflow_mpi_provider.local.job_folder import write_file
from airflow_mpi_provider.local.kubelet import PodChange, PodCommand
from airflow_mpi_provider.local.local_plan import API_VERSION, LOOPBACK, LocalPlan, LocalPod

_KUBELET_PROGRAM = f"""\
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
from {kubelet.__name__} import main
main(sys.argv[1], int(sys.argv[2]))
"""


class LocalJob:
    def __init__(self, plan: LocalPlan, process: subprocess.Popen[bytes], port: socket.socket) -> None:
        uid = plan.job_folder.folder.name
        now = time.time()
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
        self.pods = {pod.name: self._pending_pod(pod, now) for pod in plan.pods}
        self.pod_folders = {pod.name: pod.folder for pod in plan.pods}
        self.watchers: list[Callable[[], None]] = []
        self._folder = plan.job_folder.folder
        self._lead = plan.pods[0].name
        self._port = port
        self._kubelet = process
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    def start(cls, plan: LocalPlan) -> "LocalJob":
        folder = plan.job_folder.folder
        port = socket.socket()
        try:
            # This socket never listens. It keeps the port from others until the lead does, after `setup`.
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port.bind((LOOPBACK, 0))
            _write_files(plan, port.getsockname()[1])
            process = _start_kubelet(folder)
        except OSError as error:
            port.close()
            shutil.rmtree(folder, ignore_errors=True)
            raise ClusterError(f"The job cannot be set up in {folder}: {error}") from None
        return cls(plan, process, port)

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
        self._order(kubelet.STOP)
        await asyncio.shield(self._listener)

    async def delete(self) -> None:
        """The kubelet carries this out even if the wait is cancelled."""
        assert self._kubelet.stdin
        self._order(kubelet.DELETE)
        self._kubelet.stdin.close()
        self._port.close()
        self.root = None
        self.update()
        await asyncio.shield(self._listener)
        await asyncio.to_thread(self._kubelet.wait)
        # A kubelet that was killed has left the folder.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _pending_pod(self, pod: LocalPod, now: float) -> Pod:
        host = socket.gethostname()
        main = Container(FRAMEWORKS[self.ref.kind].container)
        uid = f"{self.ref.uid}/{pod.name}"
        is_lead = pod.role == FRAMEWORKS[self.ref.kind].lead
        return Pod(pod.name, uid, pod.role, now, main, pod.index, hostname=host, node=host, wrapped=is_lead)

    def _order(self, order: bytes) -> None:
        assert self._kubelet.stdin
        if not self._kubelet.stdin.closed:
            with contextlib.suppress(BrokenPipeError):
                self._kubelet.stdin.write(order)

    async def _listen(self) -> None:
        lines = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), self._kubelet.stdout
        )
        with contextlib.closing(pipe):
            async for line in lines:
                self._note(PodChange(*json.loads(line)))
        lost = [name for name, pod in self.pods.items() if not pod.finished]
        if lost:
            deadline = time.monotonic() + kubelet.GRACE
            await asyncio.to_thread(kubelet.end_processes, self._kubelet.pid, deadline)
        for name in lost:
            self._note(PodChange(name, time.time(), 1, "the process that started it ended unexpectedly"))

    def _note(self, change: PodChange) -> None:
        pod = self.pods[change.name]
        if change.exit_code is None:
            main = replace(pod.main, state="running", started_at=change.at)
            self.pods[pod.name] = replace(pod, main=main, phase="Running")
            self.update()
            return
        phase = "Failed" if change.exit_code else "Succeeded"
        self.pods[pod.name] = replace(pod, main=self._ended_container(pod, change), phase=phase)
        if pod.name == self._lead:
            self.update(conditions=(Condition(phase, True, change.at),))
        else:
            self.update()

    def _ended_container(self, pod: Pod, change: PodChange) -> Container:
        message, tally = split_tally(self.pod_folders[pod.name].termination_message())
        return replace(
            pod.main,
            state="terminated",
            exit_code=change.exit_code,
            finished_at=change.at,
            message=change.error or message,
            tally=tally,
        )


def _write_files(plan: LocalPlan, port: int) -> None:
    job_folder = plan.job_folder
    job_folder.create(plan.files)
    for pod in plan.pods:
        pod.folder.create(plan.agent_job._replace(port=port), plan.settings)
    commands = [_command(plan, pod) for pod in plan.pods]
    write_file(job_folder.folder / kubelet.PODS_FILE, json.dumps(commands))


def _command(plan: LocalPlan, pod: LocalPod) -> PodCommand:
    part = "lead" if pod is plan.pods[0] else "worker"
    return PodCommand(
        name=pod.name,
        argv=("/bin/sh", str(pod.folder.scripts / "start.sh"), part, *pod.program),
        variables=pod.variables,
        working_dir=str(plan.job_folder.working_dir),
        log=str(pod.folder.log),
    )


def _start_kubelet(folder: Path) -> subprocess.Popen[bytes]:
    # asyncio's own subprocesses are killed when their loop goes, and the kubelet must outlive it.
    return subprocess.Popen(
        (sys.executable, "-I", "-S", "-c", _KUBELET_PROGRAM, folder, str(os.getpid())),
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # This keeps it out of reach of whatever ends the worker's process group, and of Ctrl-C.
        start_new_session=True,
    )
