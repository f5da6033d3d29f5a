"""Jobs that look as if they ran. The benchmark plays the Job controller and the kubelet."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from airflow_mpi_provider.agent import channel, events
from airflow_mpi_provider.agent.events import AgentState, Verdict
from airflow_mpi_provider.agent.output.lines import BEGIN
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.backend import decode
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.resources import JOBS, PODS, Json, Resource
from airflow_mpi_provider.kubernetes.controllers import NATIVE
from airflow_mpi_provider.kubernetes.render.plan import Plan
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.runner.parsing.parse import parse_job
from benchmarks.copies import copied_uid, multiply, new_token, originals, token_of
from benchmarks.testbed import Testbed, for_each

IMAGE = "airflow-mpi-demo:dev"
COMMAND = ["python3", "train.py", "--day", "2026-01-01"]
_LEAD_CONTAINERS = ("main", channel.CONTAINER)
_POD_STATUS = Resource("v1", "pods/status")
_JOB_STATUS = Resource("batch/v1", "jobs/status")


class Waitable(Protocol):
    """A running job, as a triggerer and the benchmark need it."""

    @property
    def name(self) -> str: ...

    @property
    def ending(self) -> tuple[Resource, str]:
        """The resource and namespace of the object that `end` changes, whose name starts with the job's."""

    def trigger(self, get_logs: bool) -> tuple[str, dict[str, Any]]:
        """The class path and arguments of the trigger that waits for it."""

    async def end(self, admin: Client) -> None:
        """Write the one status from which its trigger learns that it has succeeded."""


@dataclass(frozen=True)
class OurJob:
    ref: JobRef
    launcher: str
    started_at: str

    @property
    def name(self) -> str:
        return self.ref.name

    @property
    def ending(self) -> tuple[Resource, str]:
        return PODS, self.ref.namespace

    def trigger(self, get_logs: bool) -> tuple[str, dict[str, Any]]:
        return "airflow_mpi_provider.triggers.training_job.TrainingJobTrigger", {
            "job": self.ref.model_dump_json(),
            "kubernetes_conn_id": "kubernetes_default",
            "get_logs": get_logs,
            "reader": "1",
        }

    async def end(self, admin: Client) -> None:
        ended = {"exitCode": 0, "reason": "Completed", "startedAt": self.started_at, "finishedAt": _now()}
        status = _pod_status("Succeeded", _LEAD_CONTAINERS, {"terminated": ended})
        await admin.call("PATCH", _POD_STATUS, self.ref.namespace, self.launcher, body=status)

    def first_lines(self) -> list[str]:
        """What the lead prints before its ranks do."""
        return [BEGIN, *self._lines_of(self._running_state())]

    def last_lines(self) -> list[str]:
        """What the lead prints in both of its logs when the job has succeeded."""
        verdict = Verdict(events.SUCCESS, exit_code=0)
        return self._lines_of(replace(self._running_state(), phase=events.ENDED, number=2, verdict=verdict))

    def _running_state(self) -> AgentState:
        started_at = datetime.fromisoformat(self.started_at).timestamp()
        return AgentState(events.RUNNING, number=1, at=time.time(), pod=self.launcher, started_at=started_at)

    def _lines_of(self, state: AgentState) -> list[str]:
        return channel.encode(state, self.launcher).decode().splitlines()


@dataclass(frozen=True)
class PeerJob:
    name: str
    namespace: str

    @property
    def ending(self) -> tuple[Resource, str]:
        return JOBS, self.namespace

    def trigger(self, get_logs: bool) -> tuple[str, dict[str, Any]]:
        return "airflow.providers.cncf.kubernetes.triggers.job.KubernetesJobTrigger", {
            "job_name": self.name,
            "job_namespace": self.namespace,
            "pod_names": [f"{self.name}-abcde"],
            "pod_namespace": self.namespace,
            "base_container_name": "base",
            "kubernetes_conn_id": "kubernetes_default",
        }

    async def end(self, admin: Client) -> None:
        await _complete(admin, self.namespace, self.name)


def job_spec(workers: int, **params: Any) -> JobSpec:
    return parse_job("mpi", {"image": IMAGE, "command": COMMAND, "workers": workers} | params, Path.cwd())


def new_attempt() -> tracking.Attempt:
    job_id = tracking.new_job_id()
    task = tracking.TaskKey(dag_id="bench", task_id="train", run_id=f"backfill__{job_id}")
    return tracking.Attempt(job_id=job_id, task=task)


def native_plan(spec: JobSpec, namespace: str) -> Plan:
    return render(spec, new_attempt(), Target("native", namespace))


def released(plan: Plan) -> Json:
    """The plan's root Job as it is once all of its children exist."""
    metadata = plan.root["metadata"]
    annotations = {key: value for key, value in metadata["annotations"].items() if key != tracking.INCOMPLETE}
    spec = plan.root["spec"] | {"suspend": False}
    return plan.root | {"metadata": metadata | {"annotations": annotations}, "spec": spec}


async def our_job(admin: Client, namespace: str, workers: int = 2) -> OurJob:
    """A running native MPI job: its rendered Jobs and their pods, which is all that a trigger watches."""
    plan = native_plan(job_spec(workers), namespace)
    manifests = [released(plan), *(child for child in plan.children if child["kind"] == "Job")]
    return await run_pods(admin, [await admin.call("POST", JOBS, namespace, body=each) for each in manifests])


async def our_jobs(testbed: Testbed, namespace: str, count: int) -> list[OurJob]:
    first = await our_job(testbed.admin, namespace)
    stem, token, *_ = first.name.split("-")

    def copy(new: str) -> OurJob:
        change = {"name": first.name.replace(token, new), "uid": copied_uid(first.ref.uid, new)}
        return OurJob(
            first.ref.model_copy(update=change), first.launcher.replace(token, new), first.started_at
        )

    return [first, *map(copy, await multiply(testbed, namespace, stem, token, count - 1))]


async def run_pods(admin: Client, jobs: Sequence[Json]) -> OurJob:
    """Give these Jobs, of which the first is the root, all their pods, and start those."""
    namespace = jobs[0]["metadata"]["namespace"]
    started_at = _now()

    async def run(pod: Json) -> str:
        name: str = (await admin.call("POST", PODS, namespace, body=pod))["metadata"]["name"]
        containers = [container["name"] for container in pod["spec"]["containers"]]
        status = _pod_status("Running", containers, {"running": {"startedAt": started_at}})
        await admin.call("PATCH", _POD_STATUS, namespace, name, body=status)
        return name

    pods = (_pod(job, index) for job in jobs for index in range(job["spec"].get("parallelism", 1)))
    launcher, *_ = await for_each(pods, run)
    return OurJob(decode.job_ref(jobs[0], NATIVE), launcher, started_at)


async def peer_jobs(testbed: Testbed, namespace: str, count: int) -> list[PeerJob]:
    """Jobs of one plain container. The peer's trigger never looks at their pods, so they get none."""
    token = new_token()
    labels = {"dag_id": "bench", "task_id": "train", "run_id": f"backfill-{token}"}
    template = {"metadata": {"labels": labels}, "spec": _plain_pod_spec("base")}
    manifest = {"metadata": {"name": f"train-{token}", "labels": labels}, "spec": {"template": template}}
    await testbed.admin.call("POST", JOBS, namespace, body=manifest)
    tokens = [token, *await multiply(testbed, namespace, "train", token, count - 1)]
    return [PeerJob(f"train-{each}", namespace) for each in tokens]


async def unrelated_pods(testbed: Testbed, namespace: str, count: int) -> None:
    token = new_token()
    metadata = {"name": f"unrelated-{token}", "labels": {"app": "unrelated"}}
    await testbed.admin.call(
        "POST", PODS, namespace, body={"metadata": metadata, "spec": _plain_pod_spec("web")}
    )
    await multiply(testbed, namespace, "unrelated", token, count - 1)


async def end_evenly(admin: Client, jobs: Sequence[Waitable], seconds: float) -> dict[str, float]:
    """End the jobs at an even pace. Return when, on the monotonic clock, each one's write was sent."""
    return await _evenly(jobs, seconds, lambda job: job.end(admin))


async def end_like(
    testbed: Testbed, ended: Waitable, jobs: Sequence[Waitable], seconds: float
) -> dict[str, float]:
    """The same for copies of a job that has ended, inside etcd: the API takes fewer than 100 a second."""
    async with originals(testbed, *ended.ending, ended.name) as found:
        return await _evenly(jobs, seconds, lambda job: found.copy([token_of(job.name)]))


async def _evenly(
    jobs: Sequence[Waitable], seconds: float, write: Callable[[Waitable], Awaitable[None]]
) -> dict[str, float]:
    loop = asyncio.get_running_loop()
    began = loop.time()

    async def end(numbered: tuple[int, Waitable]) -> tuple[str, float]:
        number, job = numbered
        await asyncio.sleep(began + seconds * number / len(jobs) - loop.time())
        sent = loop.time()
        await write(job)
        return job.name, sent

    return dict(await for_each(enumerate(jobs), end))


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _plain_pod_spec(container: str) -> Json:
    return {"restartPolicy": "Never", "containers": [{"name": container, "image": IMAGE, "command": COMMAND}]}


def _pod(job: Json, index: int) -> Json:
    template, name = job["spec"]["template"], job["metadata"]["name"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
    labels = template["metadata"]["labels"] | {"batch.kubernetes.io/job-completion-index": str(index)}
    metadata = {"name": f"{name}-{index}-abcde", "labels": labels, "ownerReferences": [owner]}
    spec = template["spec"] | {"nodeName": f"node-{index}", "hostname": f"{name}-{index}"}
    return {"metadata": template["metadata"] | metadata, "spec": spec}


def _pod_status(phase: str, containers: Sequence[str], state: Json) -> Json:
    """The patch that puts all of a pod's containers into one state."""
    running = phase == "Running"
    common = {"image": IMAGE, "imageID": "", "ready": running, "restartCount": 0, "state": state}
    statuses = [{"name": name, **common} for name in containers]
    facts = {"Initialized": True, "Ready": running, "ContainersReady": running, "PodScheduled": True}
    return {"status": {"phase": phase, "containerStatuses": statuses, "conditions": _conditions(facts)}}


async def _complete(admin: Client, namespace: str, name: str) -> None:
    conditions = _conditions({"SuccessCriteriaMet": True, "Complete": True})
    status = {"startTime": _now(), "completionTime": _now(), "succeeded": 1, "conditions": conditions}
    await admin.call("PATCH", _JOB_STATUS, namespace, name, body={"status": status})


def _conditions(facts: dict[str, bool]) -> list[Json]:
    return [
        {"type": fact, "status": str(holds), "lastTransitionTime": _now()} for fact, holds in facts.items()
    ]
