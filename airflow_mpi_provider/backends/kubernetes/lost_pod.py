"""What became of a pod that failed its job and went while nothing watched it.

Its owner says the same whether the pod was taken away, or failed and was removed afterwards. Only events tell
the two apart, for as long as the cluster keeps them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_mpi_provider.backends.kubernetes import decode
from airflow_mpi_provider.kube.client import Client
from airflow_mpi_provider.kube.errors import ignore_not_found
from airflow_mpi_provider.kube.resources import EVENTS, Json
from airflow_mpi_provider.lifecycle.snapshot import Event, JobObject, Snapshot
from airflow_mpi_provider.spec import tracking

_PREFIX, _RANDOM = 58, 5
"""How many characters of a generated name come from the owner's at most, and how many are added."""
_BLAMED_ROLE = re.compile(r"(\w+) replica\(s\) failed")


async def find(client: Client, snapshot: Snapshot, jobs: Sequence[Json]) -> str | None:
    """The name of that pod, if it was removed before its program could end."""
    ref, root = snapshot.ref, snapshot.root
    if not ref.ours or root is None or root.outcome:
        return None
    by_name = {raw["metadata"]["name"]: raw for raw in jobs}
    with ignore_not_found(403):
        if ref.backend == "kubeflow" and ref.api_version.endswith("/v1"):
            return await _of_training_operator(client, snapshot, root, by_name[ref.name])
        lead_job = by_name.get(ref.name if ref.backend == "native" else f"{ref.name}-launcher")
        if lead_job and not snapshot.lead:
            return await _of_lead_job(client, lead_job)
        # Where workers only host ranks, the lead pod witnesses their loss.
        if not ref.facts.idle and (failed := next(filter(_blames_pod, snapshot.children), None)):
            return await _of_indexed_job(client, snapshot, failed, by_name[failed.name])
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

    async def started(self) -> set[str]:
        """Complete for pods with an older event: while that has not expired, this one has not."""
        return {event.name for event in await self._of_main("reason=Started")}

    async def last_made_in_vain(self) -> str | None:
        """A batch Job's newest pod, if its program never started."""
        made = await self.events(f"reason=SuccessfulCreate,involvedObject.uid={self.owner.uid}")
        if not made:
            return None
        pod = made[-1].message.rpartition(" ")[2]
        return None if await self._of_main(f"reason=Started,involvedObject.name={pod}") else pod


def _blames_pod(job: JobObject) -> bool:
    return bool(job.failed and job.failed.reason in ("BackoffLimitExceeded", "PodFailurePolicy"))


async def _of_lead_job(client: Client, raw: Json) -> str | None:
    job, template = decode.job(raw), raw["spec"]["template"]
    # A Job itself deletes a pod whose container has been restarted too often.
    if not _blames_pod(job) or template["spec"]["restartPolicy"] != "Never":
        return None
    history = _History(client, raw["metadata"]["namespace"], job, template)
    for pod in await history.stopped():
        if pod[:-_RANDOM] == f"{job.name}-"[:_PREFIX]:
            return pod
    return await history.last_made_in_vain()


async def _of_indexed_job(client: Client, snapshot: Snapshot, job: JobObject, raw: Json) -> str | None:
    """A failed Job stops its other pods too, so a stop counts only if no pod ended by itself."""
    if any(pod.phase == "Failed" and pod.deleted_at is None for pod in snapshot.pods):
        return None
    history = _History(client, snapshot.ref.namespace, job, raw["spec"]["template"])
    prefix = f"{tracking.stem(snapshot.ref.name)}-"
    stopped = [pod for pod in await history.stopped() if pod.startswith(prefix)]
    unexplained = await history.started() - {*stopped, *(pod.name for pod in snapshot.pods)}
    if any(pod.startswith(prefix) for pod in unexplained):
        return None
    return stopped[0] if stopped else await history.last_made_in_vain()


async def _of_training_operator(client: Client, snapshot: Snapshot, job: JobObject, raw: Json) -> str | None:
    """MPIJob v1 and MXJob own their pods, and name only the role of the one that failed."""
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
    placed = [event.name for event in await history.events("reason=Scheduled")]
    known = await history.started() | {pod.name for pod in snapshot.pods}
    return next((pod for pod in placed if pod.startswith(prefix) and pod not in known), None)
