"""What became of a pod that failed its job and went while nothing watched it.

Its owner says the same whether the pod was taken away, or failed and was removed afterwards. Only events tell
the two apart, for as long as the cluster keeps them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.backends.kubernetes import decode
from airflow_mpi_provider.backends.kubernetes.client import Client, Json, absent_is_fine
from airflow_mpi_provider.backends.kubernetes.resources import EVENTS
from airflow_mpi_provider.lifecycle.snapshot import Event, JobObject, Snapshot

_PREFIX, _RANDOM = 58, 5
"""How many characters of a generated name come from the owner's at most, and how many are added."""
_BLAMED_ROLE = re.compile(r"(\w+) replica\(s\) failed")


async def find(client: Client, snapshot: Snapshot, jobs: Sequence[Json]) -> str | None:
    """The name of that pod, if it was removed before its program could end."""
    ref, root = snapshot.ref, snapshot.root
    if not ref.ours or root is None or root.outcome:
        return None
    by_name = {raw["metadata"]["name"]: raw for raw in jobs}
    with absent_is_fine(403):
        if ref.backend == "kubeflow" and ref.api_version.endswith("/v1"):
            return await _of_training_operator(client, snapshot, by_name[ref.name])
        lead_job = by_name.get(ref.name if ref.backend == "native" else f"{ref.name}-launcher")
        if lead_job and not snapshot.lead:
            return await _of_batch_job(client, lead_job)
    return None


@dataclass(frozen=True)
class _History:
    """The events since an owner last started its pods, which it makes from ``template``."""

    client: Client
    namespace: str
    owner: JobObject
    template: Json

    async def events(self, selector: str) -> list[Event]:
        found = await self.client.items(EVENTS, self.namespace, fieldSelector=selector)
        since = self.owner.resumed_at or self.owner.created_at
        return sorted((e for e in map(decode.event, found) if e.at >= since), key=lambda event: event.at)

    async def _of_main(self, selector: str) -> list[Event]:
        main = decode.main_container(self.template)["name"]
        return await self.events(f"{selector},involvedObject.fieldPath=spec.containers{{{main}}}")

    async def stopped(self) -> list[str]:
        # A failed probe has the same reason, in other words.
        return [e.name for e in await self._of_main("reason=Killing") if e.message.startswith("Stopping")]

    async def started(self, pod: str) -> bool:
        """Ask only about a pod with an older event: while that has not expired, this one has not."""
        return bool(await self._of_main(f"reason=Started,involvedObject.name={pod}"))


async def _of_batch_job(client: Client, raw: Json) -> str | None:
    job, template = decode.job(raw), raw["spec"]["template"]
    blames_pod = job.failed and job.failed.reason in ("BackoffLimitExceeded", "PodFailurePolicy")
    # A Job itself deletes a pod whose container has been restarted too often.
    if not blames_pod or template["spec"]["restartPolicy"] != "Never":
        return None
    history = _History(client, raw["metadata"]["namespace"], job, template)
    for pod in await history.stopped():
        if pod[:-_RANDOM] == f"{job.name}-"[:_PREFIX]:
            return pod
    if made := await history.events(f"reason=SuccessfulCreate,involvedObject.uid={job.uid}"):
        pod = made[-1].message.rpartition(" ")[2]
        return None if await history.started(pod) else pod
    return None


async def _of_training_operator(client: Client, snapshot: Snapshot, raw: Json) -> str | None:
    """MPIJob v1 and MXJob own their pods, and name only the role of the one that failed."""
    job = decode.job(raw)
    blamed = job.failed and _BLAMED_ROLE.search(job.failed.message)
    if not blamed:
        return None
    role = blamed[1].lower()
    if any(pod.phase == "Failed" for pod in snapshot.with_role(role)):
        return None
    replicas = next(specs for field, specs in raw["spec"].items() if field.endswith("ReplicaSpecs"))
    history = _History(client, snapshot.ref.namespace, job, replicas[blamed[1]]["template"])
    prefix = f"{job.name}-{role}"
    for pod in await history.stopped():
        if pod.startswith(prefix):
            return pod
    present = {pod.name for pod in snapshot.pods}
    for placed in await history.events("reason=Scheduled"):
        pod = placed.name
        if pod.startswith(prefix) and pod not in present and not await history.started(pod):
            return pod
    return None
