"""The rows that run jobs in the sandbox. They use only ``airflow-mpi run``, which every revision has."""

import asyncio
import json
import random
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.resources import PODS, Json
from benchmarks.first_output import sandbox_namespace
from benchmarks.plain_jobs import MPI_IMAGE
from benchmarks.revisions.revision import Meter, Reading, Revision
from benchmarks.testbed import Settings, Testbed
from sandbox.layout import KUBECONFIG, KUBECTL
from sandbox.system import log_tail

_COMMAND_LINE = "import sys; from airflow_mpi_provider.cli.main import main; sys.exit(main())"
_OUTPUT_SECONDS = 300
_WAYS = {
    "MPI with the agent": {"kind": "mpi"},
    "PyTorch": {"kind": "pytorch"},
    "MPI by SSH": {"kind": "mpi", "transport": "ssh"},
}
_LINES = 100_000
"""The kubelet would rotate more of them away."""
_FLOOD = f"""
import time
# The pause lets the reader open the log first.
time.sleep(2)
print("began", time.time())
for number in range({_LINES}):
    print("step", number, "loss 0.123456")
print("ended")
"""
_IDLE_PROGRAM = "sleep"
_IDLE_SECONDS = 15
"""A round is at least as long as the period in which the lead repeats its state."""
_SETTLE_SECONDS = 3


@dataclass(frozen=True)
class _RunningJob:
    testbed: Testbed
    namespace: str
    command: Process
    began_at: float
    errors: Path

    async def read_until(self, text: str) -> bytes:
        """Return the command's output up to the end of the first line that ends with this text."""
        assert self.command.stdout is not None
        ending = f"{text}\n".encode()
        output = bytearray()
        async with asyncio.timeout(_OUTPUT_SECONDS):
            while chunk := await self.command.stdout.read(2**20):
                unsearched = max(0, len(output) - len(ending))
                output += chunk
                if output.find(ending, unsearched) >= 0:
                    return bytes(output)
        raise RuntimeError(f"The job did not print {text!r}. {log_tail(self.errors)}")


@asynccontextmanager
async def _running(revision: Revision, settings: Settings, job: Json) -> AsyncIterator[_RunningJob]:
    folder = settings.new_folder("job")
    job_file = folder / "job.json"
    job_file.write_text(json.dumps({"image": MPI_IMAGE, **job}))
    async with sandbox_namespace(settings) as (testbed, namespace):
        # The kubelet looks at its containers once a second, and the last round ended at such a look.
        await asyncio.sleep(random.random())
        arguments = ("run", job_file, "--backend", "native", "--namespace", namespace)
        began_at = time.time()
        with (folder / "errors").open("wb") as errors:
            command = await revision.python("-u", "-c", _COMMAND_LINE, *arguments, errors=errors)
        try:
            yield _RunningJob(testbed, namespace, command, began_at, folder / "errors")
        finally:
            if command.returncode is None:
                command.kill()
            await command.communicate()


@asynccontextmanager
async def first_output(revision: Revision, settings: Settings) -> AsyncIterator[Meter]:
    async def measure_way(way: str) -> Reading:
        job = {**_WAYS[way], "workers": 2, "command": ["echo", "first output"]}
        async with _running(revision, settings, job) as running:
            await running.read_until("first output")
            seconds = time.time() - running.began_at
        return Reading(f"`airflow-mpi run` → first output, two workers, {way} (s)", seconds)

    async def measure() -> list[Reading]:
        return [await measure_way(way) for way in _WAYS]

    yield measure


@asynccontextmanager
async def output(revision: Revision, settings: Settings) -> AsyncIterator[Meter]:
    async def measure() -> list[Reading]:
        job = {"kind": "mpi", "command": ["python", "-u", "-c", _FLOOD]}
        async with _running(revision, settings, job) as running:
            text = await running.read_until("ended")
            ended_at = time.time()
        # Pods share the host's clock.
        began_at = float(text.partition(b"began ")[2].partition(b"\n")[0])
        arrived = text.count(b" loss ")
        return [
            Reading(
                "Lines a second, from a rank through the lead to the reader", arrived / (ended_at - began_at)
            ),
            Reading(f"The same: lines lost of {_LINES:,}", _LINES - arrived),
        ]

    yield measure


@dataclass(frozen=True)
class _Usage:
    at: float
    cpu_seconds: float
    resident_bytes: int


class _IdlePod:
    def __init__(self, label: str, pod: Json) -> None:
        self._label = label
        self._pod = pod
        self._last = _Usage(at=0, cpu_seconds=0, resident_bytes=0)

    async def start(self) -> None:
        self._last = await self._usage()

    async def measure(self) -> list[Reading]:
        """The use since the last call. Both revisions idle at once, so their rounds overlap."""
        first = self._last
        await asyncio.sleep(first.at + _IDLE_SECONDS - time.monotonic())
        self._last = await self._usage()
        share = (self._last.cpu_seconds - first.cpu_seconds) / (self._last.at - first.at)
        return [
            Reading(f"Idle, {self._label}: processor time (% of a core)", 100 * share),
            Reading(f"Idle, {self._label}: resident memory (MB)", self._last.resident_bytes / 1e6),
        ]

    async def _usage(self) -> _Usage:
        cpu_seconds = 0.0
        resident_bytes = 0
        for container in self._pod["spec"]["containers"]:
            seconds, size = await self._container_usage(container["name"])
            cpu_seconds += float(seconds)
            resident_bytes += int(size)
        return _Usage(time.monotonic(), cpu_seconds, resident_bytes)

    async def _container_usage(self, container: str) -> list[bytes]:
        metadata = self._pod["metadata"]
        script = Path(__file__).with_name("container_usage.py").read_text()
        process = await asyncio.create_subprocess_exec(
            *(KUBECTL, "--kubeconfig", KUBECONFIG, "--namespace", metadata["namespace"]),
            *("exec", metadata["name"], "--container", container),
            *("--", "python", "-S", "-c", script, _IDLE_PROGRAM),
            stdout=PIPE,
        )
        answer, _ = await process.communicate()
        if process.returncode:
            raise RuntimeError(f"The processes of {metadata['name']} could not be read.")
        return answer.split()


@asynccontextmanager
async def idle(revision: Revision, settings: Settings) -> AsyncIterator[Meter]:
    job = {"kind": "pytorch", "workers": 2, "command": ["sh", "-c", f"echo idle; exec {_IDLE_PROGRAM} 1d"]}
    async with _running(revision, settings, job) as running:
        await running.read_until("idle")
        await asyncio.sleep(_SETTLE_SECONDS)
        pods = []
        for role, label in {"master": "all containers of the lead's pod", "worker": "a worker's pod"}.items():
            selector = f"{tracking.ROLE}={role}"
            (pod,) = await running.testbed.admin.items(PODS, running.namespace, labelSelector=selector)
            idle_pod = _IdlePod(label, pod)
            await idle_pod.start()
            pods.append(idle_pod)

        async def measure() -> list[Reading]:
            return [reading for pod in pods for reading in await pod.measure()]

        yield measure
