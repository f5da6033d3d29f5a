"""`Backend` on Kubernetes, for native jobs and Kubeflow's alike."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import TypeVar

from airflow_mpi_provider import _python
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.job.backend_values import JobPlan, Log, LogGoneError, LogQuery, UnknownJob
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import Cursor, JobRef, Outcome, Pause, Progress
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.backend import (
    blockers,
    decode,
    observation,
    pool,
    quota,
    select_controller,
)
from airflow_mpi_provider.kubernetes.backend.positions import noted
from airflow_mpi_provider.kubernetes.backend.select_controller import JobDiscovery, root_resource
from airflow_mpi_provider.kubernetes.backend.submit import submit, try_out
from airflow_mpi_provider.kubernetes.backend.successor import create_successor
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.kubernetes.client.errors import ApiError
from airflow_mpi_provider.kubernetes.client.resources import JOBS, POD_LOGS, PODS, SECRETS, Json, describe
from airflow_mpi_provider.kubernetes.controllers import controller_of
from airflow_mpi_provider.kubernetes.controllers.base import Controller
from airflow_mpi_provider.kubernetes.render import code
from airflow_mpi_provider.kubernetes.render.plan import Plan
from airflow_mpi_provider.kubernetes.renderer import render
from airflow_mpi_provider.kubernetes.states.cleanup import on_dead_nodes, stuck_terminating
from airflow_mpi_provider.kubernetes.states.snapshot import JobObject, Pod, Snapshot

T = TypeVar("T")
_LOG_CHUNK = 32 * 1024
_CLEAN_UP_SECONDS = 20.0
"""How long deleting expired jobs may keep a new one from being watched."""

log = logging.getLogger(__name__)


class KubernetesBackend:
    def __init__(self, shared: pool.Shared, *, single_job: bool) -> None:
        self.client = shared.client
        self.discovery = JobDiscovery(shared.client)
        self._single_job = single_job
        self._watches = shared.watches
        self._positions = shared.positions

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, config: ClusterConfig, *, single_job: bool = True, retry_outages: bool = False
    ) -> AsyncIterator["KubernetesBackend"]:
        """Connect to a cluster.

        :param single_job: whether this event loop supervises a single job.
        :param retry_outages: wait out an outage from the first request on, since a job is known to exist.
        """
        async with pool.shared_client(config) as shared:
            if retry_outages:
                shared.client.http.cluster_exists = True
            yield cls(shared, single_job=single_job)

    def now(self) -> float:
        return self.client.now()

    async def namespace(self, given: str | None) -> str:
        if given:
            return given
        credentials = await self.client.credentials()
        return credentials.namespace

    async def plan(self, spec: JobSpec, attempt: Attempt, info: Log) -> Plan:
        namespace = await self.namespace(spec.namespace)
        target = await select_controller.select_target(self.client, self.discovery, spec, namespace, info)
        plan = render(spec, attempt, target)
        await select_controller.check(self.discovery, plan, self.client.config.source)
        for note in plan.notes:
            info(note)
        return plan

    async def try_out(self, plan: JobPlan) -> None:
        assert isinstance(plan, Plan), "only this back end's own plans can run here"
        await try_out(self.client, self.discovery, plan)

    async def create(self, plan: JobPlan) -> JobRef:
        assert isinstance(plan, Plan), "only this back end's own plans can run here"
        ref = await submit(self.client, self.discovery, plan)
        labels = plan.root["metadata"]["labels"]
        if controller_of(ref).is_custom and tracking.SERIES in labels:
            # Not every controller removes a job when its TTL is up, so each run clears up after earlier ones.
            try:
                async with _python.timeout(_CLEAN_UP_SECONDS):
                    await self._delete_expired(ref, labels[tracking.SERIES])
            except (ClusterError, asyncio.TimeoutError) as error:
                reason = str(error) or "It took too long."
                log.warning("Could not delete this task's expired jobs. %s", reason)
        return ref

    async def _delete_expired(self, new: JobRef, series: str) -> None:
        controller = controller_of(new)
        selector = f"{tracking.SERIES}={series},{tracking.EXPIRES}<{int(self.now())}"
        for raw in await self.client.items(root_resource(controller), new.namespace, labelSelector=selector):
            ref, _ = decode.entry(raw, controller)
            if isinstance(ref, JobRef) and ref.ours and ref != new:
                try:
                    await self.delete(ref)
                except ClusterError as error:
                    log.warning("Could not delete the expired job %s. %s", ref.name, error)

    async def _entries(self, namespace: str | None, *labels: str) -> list[decode.Entry]:
        """Our jobs that match these label selectors, oldest first; with no namespace, everywhere."""
        selector = ",".join((tracking.KIND, *labels))
        found = []
        for controller in await self.discovery.controllers(namespace):
            for raw in await self._roots(controller, namespace, selector):
                metadata = raw["metadata"]
                if metadata["labels"].get(tracking.JOB) != metadata["name"]:
                    continue  # A copy under another name is not ours.
                if decode.is_root(raw):
                    found.append(decode.entry(raw, controller))
                else:
                    found.append(decode.unknown(raw, controller))
        return sorted(found, key=_order_of_creation)

    async def _roots(self, controller: Controller, namespace: str | None, selector: str) -> list[Json]:
        try:
            return await self.client.items(root_resource(controller), namespace, labelSelector=selector)
        except ApiError as error:
            # The kind may have been uninstalled since we found it, and all of its jobs with it.
            if error.status != 404 or controller in await JobDiscovery(self.client).controllers(namespace):
                raise
            return []

    async def all_jobs(self, namespace: str | None) -> list[decode.Entry]:
        return await self._entries(namespace)

    async def select(self, namespace: str | None, *labels: str) -> list[tuple[JobRef, JobObject]]:
        found = await self._entries(namespace, *labels)
        if labels and found:
            newest, _ = found[-1]
            _require_readable(newest)
        return [(ref, job) for ref, job in found if isinstance(ref, JobRef)]

    async def named(self, name: str, namespace: str) -> list[JobRef]:
        refs = []
        for controller in await self.discovery.controllers(namespace):
            raw = await self.client.get(root_resource(controller), namespace, name)
            if raw and (controller.is_custom or decode.is_root(raw)):
                ref, _ = decode.entry(raw, controller)
                refs.append(_require_readable(ref))
        return refs

    async def find(self, job_id: str, namespace: str | None) -> list[JobRef]:
        found = await self.select(await self.namespace(namespace), f"{tracking.JOB_ID}={job_id}")
        return [ref for ref, _ in found]

    async def wait_until_stopped(
        self, job_id: str, namespace: str | None, info: Log, lost_nodes: Collection[str] = ()
    ) -> None:
        namespace = await self.namespace(namespace)
        selector = f"{tracking.JOB_ID}={job_id}"
        announced = False
        while True:
            busy = []
            for pod in await self._pods_of_all_attempts(job_id, namespace):
                if not pod.finished and not stuck_terminating(pod, self.now(), lost_nodes):
                    busy.append(pod.name)
            for _, job in await self.select(namespace, selector):
                if job.deleting:
                    busy.append(job.name)
            if not busy:
                return
            if not announced:
                info(f"Waiting for {busy[0]}, left by an earlier attempt, to end.")
                announced = True
            await asyncio.sleep(1)

    async def _pods_of_all_attempts(self, job_id: str, namespace: str) -> list[Pod]:
        found = await self.client.items(PODS, namespace, labelSelector=f"{tracking.JOB_ID}={job_id}")
        # Pods without our labels are known by their job's name, which holds the start of its id.
        id_in_name = f"-{job_id[: tracking.ID_DIGITS]}-"
        for controller in await self.discovery.controllers(namespace):
            if not controller.labels_pods:
                theirs = await self.client.items(PODS, namespace, labelSelector=controller.name_labels[0])
                found += [raw for raw in theirs if id_in_name in raw["metadata"]["name"]]
        return [pod for pod in map(decode.pod, found) if pod]

    async def read(self, ref: JobRef, *, events: bool = False) -> Snapshot:
        return await observation.read(self.client, ref, events=events)

    def observe(
        self, ref: JobRef, changed: Callable[[], None]
    ) -> contextlib.AbstractAsyncContextManager[observation.Observation]:
        return observation.observe(self.client, self._watches, ref, changed, single_job=self._single_job)

    async def log(self, ref: JobRef, pod: Pod, query: LogQuery) -> AsyncGenerator[bytes, None]:
        params = {"container": query.container or pod.main.name, "timestamps": "true"}
        if query.since is not None:
            params["sinceTime"] = query.since
        if query.tail:
            params["tailLines"] = str(query.tail)
        if query.follow:
            params["follow"] = "true"
        path = POD_LOGS.path(ref.namespace, pod.name)
        action = describe("get", POD_LOGS, ref.namespace)
        try:
            async with self.client.http.stream(path, action, params, lasting=query.follow) as response:
                yield b""
                async for chunk in response.content.iter_chunked(_LOG_CHUNK):
                    yield chunk
        except ApiError as error:
            if error.status in (400, 404):
                raise LogGoneError(str(error)) from None
            raise

    async def _patch(self, ref: JobRef, change: Json) -> None:
        await self.client.patch(root_resource(controller_of(ref)), ref.namespace, ref.name, ref.uid, change)

    async def save(self, ref: JobRef, progress: Progress) -> None:
        async with self.client.background:
            annotations = {tracking.PROGRESS: progress.model_dump_json()}
            await self._patch(ref, {"metadata": {"annotations": annotations}})

    def note_position(self, ref: JobRef, reader: str, cursors: Mapping[str, Cursor] | None) -> bool:
        if self._single_job:
            return False
        self._positions.note(self.client, ref, reader, cursors)
        return True

    def noted_position(self, ref: JobRef, reader: str) -> dict[str, Cursor]:
        if self._single_job:
            return {}
        watch = self._watches.get(observation.job_query(ref, single_job=False))
        return noted(watch.shared.values(), ref, reader) if watch else {}

    async def record(self, outcome: Outcome, keep: float) -> Outcome:
        ref = outcome.job
        while True:
            raw = await self.client.get(root_resource(controller_of(ref)), ref.namespace, ref.name)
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
        if not await self._halt_in_place(snapshot):
            await self.delete(snapshot.ref)

    async def _halt_in_place(self, snapshot: Snapshot) -> bool:
        """Returns False if only its deletion can halt the job."""
        ref = snapshot.ref
        root = snapshot.root
        if root is None:
            return True
        # A deadline, unlike a suspension, finishes a Job: its TTL can run, and no queue resumes it.
        jobs = (root, *snapshot.children) if snapshot.controller.root_is_lead_job else snapshot.children
        for job in jobs:
            if not job.finished:
                deadline = {"spec": {"activeDeadlineSeconds": 1}}
                await self.client.patch(JOBS, ref.namespace, job.name, job.uid, deadline)
        if root.finished or jobs:
            return True
        if root.queue:
            return False  # The queue would undo a suspension.
        suspend = snapshot.controller.suspend_patch
        if not suspend:
            return False
        await self._patch(ref, suspend)
        return True

    async def set_pause(self, snapshot: Snapshot, pause: Pause) -> None:
        ref = snapshot.ref
        controller = snapshot.controller
        if not (controller.root_is_lead_job or controller.suspend_patch):
            raise InvalidJobError(
                f"Job {ref.name} cannot be paused, since {controller.kind} has no way to suspend it. "
                'Use backend="native".'
            )
        if snapshot.pause is None and snapshot.root and snapshot.root.queue:
            await quota.check_may_deactivate(self.discovery, ref)
        await self._patch(ref, {"metadata": {"annotations": {tracking.PAUSE: pause.model_dump_json()}}})

    async def take_back(self, snapshot: Snapshot) -> bool:
        if snapshot.root and snapshot.root.queue:
            return await quota.deactivate(self.client, self.discovery, snapshot.ref)
        if suspend := snapshot.controller.suspend_patch:
            await self._patch(snapshot.ref, suspend)
            return True
        return await self._halt_in_place(snapshot)

    async def remove(self, snapshot: Snapshot, pods: Sequence[Pod]) -> None:
        namespace = snapshot.ref.namespace
        await asyncio.gather(*(self.client.delete(PODS, namespace, pod.name, pod.uid) for pod in pods))

    async def free_quota(self, snapshot: Snapshot, stuck: Sequence[Pod]) -> None:
        await quota.free(self.client, self.discovery, snapshot, stuck)

    async def block_node(self, ref: JobRef, node: str) -> None:
        await blockers.add(self.client, self.discovery, ref, node)

    async def replace(self, snapshot: Snapshot, pod: Pod) -> None:
        if not snapshot.record.renumbers_workers:
            await create_successor(self.client, snapshot.ref, pod)
        await self.remove(snapshot, [pod])

    async def set_parallelism(self, snapshot: Snapshot, job: JobObject, parallelism: int) -> None:
        change = {"spec": {"parallelism": parallelism}}
        await self.client.patch(JOBS, snapshot.ref.namespace, job.name, job.uid, change)

    async def set_code_link(self, ref: JobRef, link: str) -> None:
        name = f"{tracking.stem(ref.name)}-{code.SECRET}"
        await self.client.call("PATCH", SECRETS, ref.namespace, name, body={"data": code.link_data(link)})

    async def is_node_coming(self, snapshot: Snapshot, pod: Pod) -> bool:
        return await blockers.is_node_coming(self.client, snapshot.ref, pod)

    async def unblock_nodes(self, ref: JobRef) -> None:
        await blockers.remove(self.client, ref)

    async def expire(self, ref: JobRef, keep: float) -> None:
        ttl = controller_of(ref).ttl_patch(int(keep))
        if ttl and await self._removable_root(ref):
            await self._patch(ref, ttl)

    async def delete(self, ref: JobRef) -> None:
        root = await self._removable_root(ref)
        if root is None:
            return
        # Which pods are on dead nodes has to be read before the deletion.
        queued = await self.read(ref) if root.uses_quota else None
        await self.client.delete(root_resource(controller_of(ref)), ref.namespace, ref.name, ref.uid)
        if queued:
            await self.free_quota(queued, on_dead_nodes(queued, self.now()))

    async def _removable_root(self, ref: JobRef) -> JobObject | None:
        """The root object, if it still exists.

        :raises ClusterError: for a job of 0.1.0. Such a job owns the other objects of its manifest, so a
            volume claim could be deleted with it. It is halted instead, so that it holds no GPUs.
        """
        resource = root_resource(controller_of(ref))
        raw = await self.client.get(resource, ref.namespace, ref.name)
        if raw is None or raw["metadata"]["uid"] != ref.uid:
            return None
        if not decode.is_root(raw) or tracking.OWNS_NO_DATA in raw["metadata"]["annotations"]:
            return decode.job(raw)
        snapshot = await self.read(ref)
        if snapshot.outcome is None:
            await self._halt_in_place(snapshot)
        raise ClusterError(
            f"Job {ref.name} is kept, since airflow-mpi-provider 0.1.0 made it and a volume claim could be "
            f"deleted with it. Run `airflow-mpi ls -n {ref.namespace}` of version 0.2.0 as an administrator, "
            f"which releases its claims, and then `kubectl delete {resource} {ref.name} -n {ref.namespace}`."
        )


async def connected(
    config: ClusterConfig, work: Callable[[KubernetesBackend], Awaitable[T]], *, retry_outages: bool = False
) -> T:
    async with KubernetesBackend.open(config, retry_outages=retry_outages) as backend:
        return await work(backend)


def _order_of_creation(entry: decode.Entry) -> tuple[float, int]:
    """Two attempts can be created in the same second, so their numbers break a tie."""
    _, root = entry
    attempt = root.record.attempt if root.record else 0
    return root.created_at, attempt


def _require_readable(ref: JobRef | UnknownJob) -> JobRef:
    if isinstance(ref, UnknownJob):
        raise ref.error()
    return ref
