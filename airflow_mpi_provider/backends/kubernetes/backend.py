"""`Backend` on Kubernetes, for native jobs and Kubeflow's alike."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

from airflow_mpi_provider import _python
from airflow_mpi_provider.backends.base import LogGoneError, Say
from airflow_mpi_provider.backends.kubernetes import choice, decode, listing, observation, pool
from airflow_mpi_provider.backends.kubernetes.discovery import JobDiscovery
from airflow_mpi_provider.backends.kubernetes.owned_data import OwnedData
from airflow_mpi_provider.backends.kubernetes.resources import root_resource
from airflow_mpi_provider.backends.kubernetes.submit import submit
from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kube.credentials import ClusterConfig
from airflow_mpi_provider.kube.errors import ApiError
from airflow_mpi_provider.kube.resources import JOBS, POD_LOGS, PODS, Json, describe
from airflow_mpi_provider.lifecycle.cleanup import beyond_reach
from airflow_mpi_provider.lifecycle.outcome import Outcome, Progress
from airflow_mpi_provider.lifecycle.snapshot import JobObject, JobRef, Pod, Snapshot
from airflow_mpi_provider.render.job import render
from airflow_mpi_provider.render.plan import Plan
from airflow_mpi_provider.spec import tracking
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.tracking import Attempt

_LOG_CHUNK = 32 * 1024
_CLEAN_UP_SECONDS = 20.0
"""How long deleting expired jobs may keep a new one from being watched."""

log = logging.getLogger(__name__)


class KubernetesBackend:
    def __init__(self, shared: pool.Shared, *, single_job: bool) -> None:
        self.client = shared.client
        self.discovery = JobDiscovery(shared.client)
        self.owned_data = OwnedData(shared.client, self.discovery, shared.searches)
        self._watches, self._single_job = shared.watches, single_job

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, config: ClusterConfig, *, single_job: bool = True, retry_outages: bool = False
    ) -> AsyncIterator["KubernetesBackend"]:
        """Connect to a cluster.

        :param single_job: whether this event loop supervises a single job.
        :param retry_outages: wait out an outage from the first request on, since a job is known to exist.
        """
        async with pool.borrow(config) as shared:
            shared.client.http.cluster_exists |= retry_outages
            yield cls(shared, single_job=single_job)

    def now(self) -> float:
        return self.client.now()

    async def namespace(self, given: str | None) -> str:
        return given or (await self.client.credentials()).namespace

    async def plan(self, spec: JobSpec, attempt: Attempt, say: Say) -> Plan:
        target = await choice.choose(self.discovery, spec, await self.namespace(spec.namespace), say)
        plan = render(spec, attempt, target)
        await choice.check(self.discovery, plan, self.client.config.source)
        # Before an earlier attempt, which may own these, is adopted or stopped.
        await self.owned_data.release_named(plan.kept)
        return plan

    async def create(self, plan: Plan) -> JobRef:
        ref = await submit(self.client, self.discovery, plan)
        labels = plan.root["metadata"]["labels"]
        if ref.backend == "kubeflow" and tracking.SERIES in labels:
            # Not every controller removes a job when its TTL is up, so each run clears up after earlier ones.
            try:
                async with _python.timeout(_CLEAN_UP_SECONDS):
                    await self._delete_expired(ref, labels[tracking.SERIES])
            except (ClusterError, asyncio.TimeoutError) as error:
                log.warning(
                    "Could not delete this task's expired jobs. %s", str(error) or "It took too long."
                )
        return ref

    async def _delete_expired(self, new: JobRef, series: str) -> None:
        resource = root_resource(new)
        selector = f"{tracking.SERIES}={series},{tracking.EXPIRES}<{int(self.now())}"
        for raw in await self.client.items(resource, new.namespace, labelSelector=selector):
            ref, _ = listing.entry(raw, resource)
            if isinstance(ref, JobRef) and ref.ours and ref != new:
                try:
                    await self.delete(ref)
                except ClusterError as error:
                    log.warning("Could not delete the expired job %s. %s", ref.name, error)

    async def entries(self, namespace: str | None, *labels: str) -> list[listing.Entry]:
        """Our jobs that match these label selectors, oldest first; with no namespace, everywhere."""
        selector = ",".join((tracking.KIND, *labels))
        found = [
            listing.entry(raw, resource) if decode.is_root(raw) else listing.unknown(raw, resource)
            for resource in await self.discovery.job_resources(namespace)
            for raw in await self.client.items(resource, namespace, labelSelector=selector)
            # A copy under another name is not ours.
            if raw["metadata"]["labels"].get(tracking.JOB) == raw["metadata"]["name"]
        ]
        return sorted(
            found, key=lambda pair: (pair[1].created_at, pair[1].record.attempt if pair[1].record else 0)
        )

    async def select(self, namespace: str | None, *labels: str) -> list[tuple[JobRef, JobObject]]:
        """Those of `entries` that can be read.

        :raises ClusterError: if the newest with these labels cannot. Missing it could mean training twice.
        """
        found = await self.entries(namespace, *labels)
        if labels and found:
            listing.readable(found[-1][0])
        return [(ref, job) for ref, job in found if isinstance(ref, JobRef)]

    async def named(self, name: str, namespace: str) -> list[JobRef]:
        """The jobs of that name: ours, or anyone's of a Kubeflow kind."""
        return [
            listing.readable(listing.entry(raw, resource)[0])
            for resource in await self.discovery.job_resources(namespace)
            if (raw := await self.client.get(resource, namespace, name))
            and (resource != JOBS or decode.is_root(raw))
        ]

    async def find(self, job_id: str, namespace: str | None) -> list[JobRef]:
        found = await self.select(await self.namespace(namespace), f"{tracking.JOB_ID}={job_id}")
        return [ref for ref, _ in found]

    async def await_vacancy(self, job_id: str, namespace: str | None, say: Say) -> None:
        namespace, selector = await self.namespace(namespace), f"{tracking.JOB_ID}={job_id}"
        announced = False
        while True:
            pods = map(decode.pod, await self.client.items(PODS, namespace, labelSelector=selector))
            busy = [
                pod.name for pod in pods if pod and not pod.finished and not beyond_reach(pod, self.now())
            ]
            busy += [job.name for _, job in await self.select(namespace, selector) if job.deleting]
            if not busy:
                return
            if not announced:
                say(f"Waiting for {busy[0]}, left by an earlier attempt, to end.")
                announced = True
            await asyncio.sleep(1)

    async def read(self, ref: JobRef, *, events: bool = False) -> Snapshot:
        snapshot = await observation.read(self.client, ref, events=events)
        if root := snapshot.root:
            ended = root.finished or bool(root.outcome)
            await self.owned_data.try_release(ref, (root, *snapshot.children), search=ended)
        return snapshot

    @contextlib.asynccontextmanager
    async def observe(
        self, ref: JobRef, changed: Callable[[], None]
    ) -> AsyncIterator[observation.Observation]:
        releasing: asyncio.Task[None] | None = None

        def notify() -> None:
            nonlocal releasing
            if releasing is None and (snapshot := view.snapshot()) and snapshot.root:
                jobs = (snapshot.root, *snapshot.children)
                releasing = asyncio.create_task(self.owned_data.try_release(ref, jobs, search=False))
            changed()

        async with observation.observe(
            self.client, self._watches, ref, notify, single_job=self._single_job
        ) as view:
            try:
                notify()
                yield view
            finally:
                if releasing:
                    releasing.cancel()

    async def log(
        self,
        ref: JobRef,
        pod: Pod,
        *,
        container: str | None = None,
        since: str | None = None,
        tail: int | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[bytes, None]:
        options = {"sinceTime": since, "tailLines": tail and str(tail), "follow": follow and "true"}
        params = {"container": container or pod.main.name, "timestamps": "true"}
        params |= {name: value for name, value in options.items() if isinstance(value, str)}
        path, action = POD_LOGS.path(ref.namespace, pod.name), describe("get", POD_LOGS, ref.namespace)
        try:
            async with self.client.http.stream(path, action, params, lasting=follow) as response:
                yield b""
                async for chunk in response.content.iter_chunked(_LOG_CHUNK):
                    yield chunk
        except ApiError as error:
            if error.status in (400, 404):
                raise LogGoneError(str(error)) from None
            raise

    async def _patch(self, ref: JobRef, change: Json) -> None:
        await self.client.patch(root_resource(ref), ref.namespace, ref.name, ref.uid, change)

    async def save(self, ref: JobRef, progress: Progress) -> None:
        async with self.client.background:
            annotations = {tracking.PROGRESS: progress.model_dump_json()}
            await self._patch(ref, {"metadata": {"annotations": annotations}})

    async def record(self, outcome: Outcome, keep: float) -> Outcome:
        ref = outcome.job
        while True:
            raw = await self.client.get(root_resource(ref), ref.namespace, ref.name)
            if raw is None or raw["metadata"]["uid"] != ref.uid:
                return outcome
            if recorded := decode.job(raw).outcome:
                return Outcome.model_validate_json(recorded)
            metadata = {
                "resourceVersion": raw["metadata"]["resourceVersion"],
                "labels": {tracking.EXPIRES: str(int(self.now() + keep))},
                "annotations": {tracking.OUTCOME: outcome.model_dump_json(), tracking.PROGRESS: None},
            }
            try:
                await self._patch(ref, {"metadata": metadata})
            except ApiError as error:
                if error.status != 409:
                    raise
            else:
                return outcome

    async def halt(self, snapshot: Snapshot) -> None:
        ref, root = snapshot.ref, snapshot.root
        if root is None:
            return
        # A deadline, unlike a suspension, finishes a Job: its TTL can run, and no queue resumes it.
        jobs = (root, *snapshot.children) if ref.backend == "native" else snapshot.children
        for job in jobs:
            if not job.finished:
                deadline = {"spec": {"activeDeadlineSeconds": 1}}
                await self.client.patch(JOBS, ref.namespace, job.name, job.uid, deadline)
        if ref.backend == "kubeflow" and not root.finished and not jobs:
            if ref.kind == "chainer" or root.queue:
                await self.delete(ref)  # Suspension is unknown to the one, and undone by the other.
            else:
                await self._patch(ref, {"spec": {"runPolicy": {"suspend": True}}})

    async def remove(self, snapshot: Snapshot, pods: Sequence[Pod]) -> None:
        namespace = snapshot.ref.namespace
        await asyncio.gather(*(self.client.delete(PODS, namespace, pod.name, pod.uid) for pod in pods))

    async def expire(self, ref: JobRef, keep: float) -> None:
        await self.release_data(ref)
        ttl = {"ttlSecondsAfterFinished": int(keep)}
        if ref.backend == "native":
            await self._patch(ref, {"spec": ttl})
        elif ref.api_version.endswith("/v1"):
            # On v2beta1 a TTL would remove only the launcher, and ChainerJob has none.
            await self._patch(ref, {"spec": {"runPolicy": ttl}})

    async def release_data(self, ref: JobRef) -> None:
        """See that no data goes with the job."""
        if ref.ours and ref.uid not in self.owned_data.released:
            jobs = [decode.job(raw) for raw in await observation.read_jobs(self.client, ref)]
            await self.owned_data.release(ref, jobs, search=True)

    async def delete(self, ref: JobRef) -> None:
        await self.release_data(ref)
        await self.client.delete(root_resource(ref), ref.namespace, ref.name, ref.uid)
