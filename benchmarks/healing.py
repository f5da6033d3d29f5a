"""The time that a job loses to each kind of fault, on three nodes, beside plain jobs."""

import asyncio
import json
import math
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, closing
from itertools import compress
from pathlib import Path
from subprocess import DEVNULL

import sandbox
from airflow_mpi_provider.agent import channel
from airflow_mpi_provider.agent.events import AgentState
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.kubernetes.client.resources import Json
from airflow_mpi_provider.runner.logs.agent_events import EventLines
from benchmarks import plain_jobs
from benchmarks.first_output import sandbox_namespace
from benchmarks.plain_jobs import MPI_IMAGE, MPI_JOBS, PYTORCH_JOBS, TORCH_IMAGE
from benchmarks.table import Row, figure
from benchmarks.testbed import Settings, note
from sandbox.layout import CHECKOUT
from sandbox.node import FURTHER
from tests.support.kube import Kube
from tests.support.servers import Nodes

_ROUNDS = (("hang", "crash", "eviction"), ("dead node",))
_RESTARTS = {"in place": ("crash", "hang"), "with a new pod": ("eviction", "dead node")}
_WAYS = {"mpi": ("ours", "a plain MPIJob"), "pytorch": ("ours", "a plain PyTorchJob")}
_STALL = 15
_PATIENCE = 150
"""Seconds after which a job counts as not having recovered."""
_COMMAND = ["python", "/shared/program.py"]
_CLI = "import sys; from airflow_mpi_provider.cli.main import main; sys.exit(main())"


async def measure(settings: Settings) -> AsyncIterator[Row]:
    with closing(Kube(sandbox.KUBECONFIG)) as admin:
        nodes = Nodes(admin, tuple(node.name for node in FURTHER[:2]))
        for kind, ways in _WAYS.items():
            totals, restarts = dict.fromkeys(ways, 0.0), {}
            for faults in _ROUNDS:
                trials = {
                    (fault, way): _Trial(settings, nodes, kind, way, fault)
                    for fault in faults
                    for way in ways
                }
                await _side_by_side(list(trials.values()), nodes)
                for fault in faults:
                    lost = {way: trials[fault, way].lost_seconds for way in ways}
                    totals = {way: totals[way] + min(lost[way], _PATIENCE) for way in ways}
                    restarts[fault] = trials[fault, "ours"].restart_seconds
                    yield _row(f"Time lost to one {fault}, `{kind}`", lost)
            yield _row(f"Time lost to all four, `{kind}`", totals, goal=True)
            for how, faults in _RESTARTS.items():
                seconds = [restarts[fault] for fault in faults]
                measure = f"Noticing → new ranks started, {how} ({' / '.join(faults)}), `{kind}`"
                judgement = ("≤ 3 s", all(each <= 3 for each in seconds)) if how == "in place" else ("", None)
                yield Row(measure, f"{' / '.join(map(figure, seconds))} s", "", "", *judgement)


def _row(measure: str, lost: dict[str, float], *, goal: bool = False) -> Row:
    def text(seconds: float) -> str:
        if math.isnan(seconds):
            return "not measured"
        return f"over {_PATIENCE} s" if math.isinf(seconds) else f"{figure(seconds)} s"

    (_, ours), *others = lost.items()
    ratio = ours / min((seconds for _, seconds in others if not math.isnan(seconds)), default=math.nan)
    compared = "; ".join(f"{text(seconds)} ({way})" for way, seconds in others)
    judgement = ("≤ 1/3", ratio <= 1 / 3) if goal and ratio > 0 else ("", None)
    return Row(measure, text(ours), compared, figure(ratio) if ratio > 0 else "", *judgement)


async def _side_by_side(trials: list["_Trial"], nodes: Nodes) -> None:
    """All ways meet a dead node together. Other faults come in turn, so that their restarts share no core."""
    together = trials[0].fault == "dead node"
    async with AsyncExitStack() as stack:
        await asyncio.to_thread(nodes.restore)
        started = [trial for trial in trials if await trial.start(stack)]
        stack.callback(nodes.restore)
        stepping = await asyncio.gather(*(trial.steps_after(time.time(), 15) for trial in started))
        if together:
            nodes.cut(nodes.names[0])
        waits = []
        for trial in compress(started, stepping):
            waits.append(asyncio.create_task(trial.measure()))
            await asyncio.wait(waits[-1:], timeout=0 if together else 25)
        await asyncio.gather(*waits)


class _Trial:
    def __init__(self, settings: Settings, nodes: Nodes, kind: str, way: str, fault: str) -> None:
        self.fault, self.lost_seconds, self.restart_seconds = fault, math.nan, math.nan
        self._settings, self._nodes, self._kind, self._way = settings, nodes, kind, way
        self._folder = settings.new_folder("healing")
        shutil.copy(Path(__file__).with_name("healing_program.py"), self._folder / "program.py")
        (self._folder / "marks").touch()

    async def start(self, stack: AsyncExitStack) -> bool:
        """Returns whether the sandbox has what this way needs."""
        testbed, namespace = await stack.enter_async_context(sandbox_namespace(self._settings))
        self._kube = self._nodes.admin.within(namespace)
        if self._way == "ours":
            stack.callback(asyncio.create_task(self._run(namespace)).cancel)
        elif await plain_jobs.is_served(testbed, MPI_JOBS if self._kind == "mpi" else PYTORCH_JOBS):
            await plain_jobs.submit(testbed, namespace, self._plain_job())
        else:
            return False
        return True

    def _placement(self) -> Json:
        """Workers go to the node that is to die for as long as they may. Any other node takes them too."""
        first = {"key": "kubernetes.io/hostname", "operator": "In", "values": [self._nodes.names[0]]}
        preferred = [{"weight": 100, "preference": {"matchExpressions": [first]}}]
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
        return {"tolerations": self._nodes.anywhere["tolerations"], "affinity": affinity}

    def _placement_beside_master(self) -> Json:
        """All of our PyTorch pods have one template, so a placeholder keeps the master off that node."""
        pod, role = self._placement(), tracking.ROLE
        term = {
            "labelSelector": {"matchLabels": {"placeholder": "master"}},
            "topologyKey": "kubernetes.io/hostname",
        }
        pod["affinity"]["podAntiAffinity"] = {
            "requiredDuringSchedulingIgnoredDuringExecution": [term | {"matchLabelKeys": [role]}]
        }
        main = {"name": "main", "image": MPI_IMAGE, "command": ["sleep", "infinity"]}
        spec = {"nodeName": self._nodes.names[0], "containers": [main]}
        labels = {"placeholder": "master", role: "master"}
        self._kube.add("Pod", "placeholder", metadata={"labels": labels}, spec=spec)
        return pod

    def _plain_job(self) -> Json:
        pod = self._placement() | {"volumes": [{"name": "shared", "hostPath": {"path": str(self._folder)}}]}
        at_once = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "tolerationSeconds": 0}
        pod["tolerations"].append(at_once | {"effect": "NoExecute"})
        mounts = [{"name": "shared", "mountPath": "/shared"}]
        if self._kind == "mpi":
            return plain_jobs.mpi_job(_COMMAND, pod=pod, volumeMounts=mounts)
        variables = [{"name": "TIMEOUT", "value": str(_STALL)}]
        command = ["--no-python", *_COMMAND]
        return plain_jobs.pytorch_job(command, elastic=True, pod=pod, volumeMounts=mounts, env=variables)

    async def _run(self, namespace: str) -> None:
        """A failed job is run again at once, as by a task's retry with no delay."""
        job: Json = {
            "kind": self._kind,
            "image": MPI_IMAGE if self._kind == "mpi" else TORCH_IMAGE,
            "workers": 2,
        }
        job |= {"command": _COMMAND, "namespace": namespace, "time_limits": {"stall": _STALL}}
        job |= {"mounts": {"/shared": {"host_path": str(self._folder)}}, "worker": self._placement()}
        if self._kind == "pytorch":
            job["worker"] = self._placement_beside_master()
        job["restart_on"] = [42, "stall"]
        (self._folder / "job.json").write_text(json.dumps(job))
        while True:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _CLI, "run", self._folder / "job.json", "--backend", "native"),
                cwd=CHECKOUT,
                env=os.environ | {"KUBECONFIG": str(sandbox.KUBECONFIG)},
                stdout=DEVNULL,
                stderr=DEVNULL,
            )
            try:
                await process.wait()
            finally:
                if process.returncode is None:
                    process.kill()

    def _marks(self, what: str, started_after: float = 0) -> list[float]:
        rows = (line.split() for line in (self._folder / "marks").read_text().split("\n")[:-1])
        return [float(at) for word, at, started in rows if word == what and float(started) > started_after]

    async def steps_after(self, moment: float, count: int) -> bool:
        while sum(at > moment for at in self._marks("step")) < count:
            if time.time() > moment + _PATIENCE:
                return False
            await asyncio.sleep(0.5)
        return True

    async def measure(self) -> None:
        self.lost_seconds = await self._lose(self.fault)

    async def _lose(self, fault: str) -> float:
        """From the fault to the new ranks' first step. Those on a node that is cut off may go on stepping."""
        began = time.time()
        if fault == "eviction":
            self._kube.evict(self._kube.names("pods", f"{tracking.ROLE}=worker")[-1])
        elif fault != "dead node":
            (self._folder / fault).touch()
        while not (steps := self._marks("step", began)):
            if time.time() > began + _PATIENCE:
                return math.inf
            await asyncio.sleep(0.5)
        started = min(self._marks("start", began))
        if self._way == "ours":
            self.restart_seconds = started - self._noticed_at(began)
        note(f"{self._kind}, {self._way}, {fault}: new ranks after {started - began:.1f} s.")
        return steps[0] - began

    def _noticed_at(self, began: float) -> float:
        for fault in self._agent_state().faults:
            if fault.at >= began:
                return fault.at
            note(f"The job had restarted before its fault: {fault.reason}")
        return math.nan

    def _agent_state(self) -> AgentState:
        lead = self._kube.names("pods", f"{tracking.JOB},{tracking.ROLE} in (launcher, master)")[-1]
        event_lines = EventLines(lead)
        lines = self._kube.log(lead, channel.CONTAINER).splitlines()
        events = [event_lines.feed(line) for line in lines if line.startswith(event_lines.line_start)]
        states = [event for event in events if isinstance(event, AgentState)]
        return states[-1]
