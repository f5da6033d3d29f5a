"""Creating a plan's objects, in a way that can be repeated after a crash or a lost reply."""

import asyncio
from itertools import groupby
from operator import itemgetter

from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.job.stored import tracking
from airflow_mpi_provider.job.stored.status import JobRef
from airflow_mpi_provider.kubernetes.backend import admission, blockers, decode
from airflow_mpi_provider.kubernetes.backend.select_controller import root_resource
from airflow_mpi_provider.kubernetes.client.client import Client
from airflow_mpi_provider.kubernetes.client.discovery import Discovery
from airflow_mpi_provider.kubernetes.client.errors import ApiError
from airflow_mpi_provider.kubernetes.client.resources import JOBS, Json, Resource
from airflow_mpi_provider.kubernetes.client.retries import backoff
from airflow_mpi_provider.kubernetes.controllers import CONTROLLERS
from airflow_mpi_provider.kubernetes.render.plan import Manifest, Plan
from airflow_mpi_provider.kubernetes.render.scheduling import QUEUE

_INVALID = (400, 413, 422)
_TRIES = 20
"""How often we try an object that the garbage collector or another run is changing. That takes a minute."""
_MOST_JOBS_TRIED = 4
"""A manifest has a Job for each pod, and they are alike."""


async def try_out(client: Client, discovery: Discovery, plan: Plan) -> None:
    """Have the API server admit the objects that hold the pods' templates, without storing them."""
    jobs = [manifest for manifest in plan.children if manifest["kind"] == "Job"]
    for manifest in (plan.root, *jobs[:_MOST_JOBS_TRIED]):
        resource = await discovery.resource_of(manifest)
        namespace = manifest["metadata"]["namespace"]
        options = {"dryRun": "All", "fieldValidation": "Strict"}
        try:
            await client.call("POST", resource, namespace, params=options, body=manifest)
        except ApiError as error:
            # A policy of this cluster says nothing about another one.
            if error.status in _INVALID and " denied " not in str(error):
                raise _invalid(manifest, error) from None
            if error.status != 409:
                raise


async def submit(client: Client, discovery: Discovery, plan: Plan) -> JobRef:
    resource = await discovery.resource_of(plan.root)
    # A controller makes its pods as soon as the root exists.
    await blockers.create(client, plan.blockers)
    if plan.avoids_default_queue:
        root = await _create_root_outside_default_queue(client, resource, plan)
    else:
        root = await _create_root(client, resource, owning_no_data(plan.root))
    controller = next(each for each in CONTROLLERS if root_resource(each) == resource)
    ref = decode.job_ref(root, controller)
    if plan.blockers:
        await blockers.give_to(client, ref, plan.root["kind"])
    if tracking.INCOMPLETE not in root["metadata"]["annotations"]:
        return ref
    try:
        await _create_dependents(client, discovery, plan, ref, root)
    except (ClusterError, InvalidJobError) as error:
        # After an outage the next try completes the job. After a refusal there is nothing to complete.
        if not (isinstance(error, ApiError) and error.transient):
            await client.delete(resource, ref.namespace, ref.name, ref.uid)
        raise
    complete: Json = {"metadata": {"annotations": {tracking.INCOMPLETE: None}}}
    if plan.release:
        complete["spec"] = {"suspend": False}
    await client.patch(resource, ref.namespace, ref.name, ref.uid, complete)
    return ref


async def _create_root_outside_default_queue(client: Client, resource: Resource, plan: Plan) -> Json:
    """Create the root under a holder, then release it and delete the holder. `_holder` says why."""
    namespace = plan.root["metadata"]["namespace"]
    holder = await _create_root(client, resource, _holder(plan.root))
    held = _with_owners(owning_no_data(plan.root), [_controller_reference(holder)])
    root = await _create_root(client, resource, held)
    release = {"metadata": {"ownerReferences": None}}
    await client.patch(resource, namespace, root["metadata"]["name"], root["metadata"]["uid"], release)
    await client.delete(resource, namespace, holder["metadata"]["name"], holder["metadata"]["uid"])
    return root


async def _create_dependents(
    client: Client, discovery: Discovery, plan: Plan, ref: JobRef, root: Json
) -> None:
    """Create all objects but the root."""
    owner = {"apiVersion": ref.api_version, "kind": plan.root["kind"], "name": ref.name, "uid": ref.uid}
    for manifest in plan.shared:
        resource = await discovery.resource_of(manifest)
        if manifest in plan.kept:
            await _create_if_absent(client, resource, manifest)
        else:
            await _share(client, resource, manifest, owner)
    # A manifest has a Job and a Service for each pod. Kinds keep their order, which pods rely on.
    for kind, of_kind in groupby(plan.children, itemgetter("kind")):
        if plan.record.elasticity and kind == "Job":
            await _start_lead(client, ref)
        if plan.avoids_default_queue and kind == "Job":
            await _create_children(client, discovery, list(of_kind), _controller_reference(root))
        else:
            await _create_children(client, discovery, list(of_kind), owner)


async def _start_lead(client: Client, ref: JobRef) -> None:
    """Where not all pods fit, the workers must not take the lead's quota or its node."""
    await client.patch(JOBS, ref.namespace, ref.name, ref.uid, {"spec": {"suspend": False}})
    await blockers.wait_for_pod(client, ref.namespace, ref.name)


def owning_no_data(root: Manifest) -> Manifest:
    """The root as it is created. Without this annotation we would never delete it."""
    metadata = root["metadata"]
    annotations = metadata["annotations"] | {tracking.OWNS_NO_DATA: "true"}
    return root | {"metadata": metadata | {"annotations": annotations}}


def _holder(root: Manifest) -> Manifest:
    """A Job that never runs, and controls the root while that is being created.

    Kueue gives the default queue to every new Job that no other Job controls, and lets nobody take it away.
    It would then admit our Jobs one by one, and not their pods as a group.
    """
    metadata = root["metadata"]
    labels = {tracking.JOB_ID: metadata["labels"][tracking.JOB_ID], QUEUE: "airflow-mpi-no-queue"}
    names = {"name": f"{tracking.stem(metadata['name'])}-holder", "namespace": metadata["namespace"]}
    return admission.idle_job(names | {"labels": labels})


def _controller_reference(job: Json) -> Json:
    """An owner reference that makes this Job the controller of another object."""
    metadata = job["metadata"]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": metadata["name"],
        "uid": metadata["uid"],
        "controller": True,
    }


async def _create_or_get(client: Client, resource: Resource, manifest: Manifest) -> Json | None:
    """The object of that name, made now or earlier. It is None if it was deleted between the two requests."""
    metadata = manifest["metadata"]
    try:
        return await client.create(resource, manifest)
    except ApiError as error:
        if error.status in _INVALID:
            raise _invalid(manifest, error) from None
        if error.status != 409:
            raise
    return await client.get(resource, metadata["namespace"], metadata["name"])


def _invalid(manifest: Manifest, error: ApiError) -> InvalidJobError:
    return InvalidJobError(f"{manifest['kind']} {manifest['metadata']['name']} is not valid. {error}")


def _check_ours(found: Json, manifest: Manifest) -> None:
    metadata = manifest["metadata"]
    if found["metadata"].get("labels", {}).get(tracking.JOB_ID) != metadata["labels"][tracking.JOB_ID]:
        raise ClusterError(
            f"{manifest['kind']} {metadata['name']} already exists in namespace {metadata['namespace']} and "
            "belongs to someone else, so it was left alone. Clear the task to get a new name."
        )


def _still_terminating(manifest: Manifest) -> ClusterError:
    return ClusterError(
        f"An earlier {manifest['kind']} {manifest['metadata']['name']} is still being deleted."
    )


async def _create_root(client: Client, resource: Resource, manifest: Manifest) -> Json:
    for tries in range(_TRIES):
        if found := await _create_or_get(client, resource, manifest):
            _check_ours(found, manifest)
            if "deletionTimestamp" not in found["metadata"]:
                return found
        await asyncio.sleep(backoff(tries))
    raise _still_terminating(manifest)


def _with_owners(manifest: Manifest, owners: list[Json]) -> Manifest:
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": owners}}


async def _create_children(
    client: Client, discovery: Discovery, manifests: list[Manifest], owner: Json
) -> None:
    """Create them concurrently. An error is raised only when no request is under way any more."""
    resources = [await discovery.resource_of(manifest) for manifest in manifests]
    creations = (
        _create_child(client, resource, manifest, owner)
        for resource, manifest in zip(resources, manifests, strict=True)
    )
    for error in await asyncio.gather(*creations, return_exceptions=True):
        if error:
            raise error


async def _create_child(client: Client, resource: Resource, manifest: Manifest, owner: Json) -> None:
    for tries in range(_TRIES):
        if found := await _create_or_get(client, resource, _with_owners(manifest, [owner])):
            _check_ours(found, manifest)
            if decode.is_owned_by(found, owner["uid"]):
                return
        # It belongs to a deleted job of the same name, and the garbage collector will remove it.
        await asyncio.sleep(backoff(tries))
    raise _still_terminating(manifest)


async def _create_if_absent(client: Client, resource: Resource, manifest: Manifest) -> None:
    namespace = manifest["metadata"]["namespace"]
    name = manifest["metadata"]["name"]
    for tries in range(_TRIES):
        # Looking comes first: a storage quota refuses a claim before the server notices that it exists.
        found = await client.get(resource, namespace, name)
        if found is None:
            found = await _create_or_get(client, resource, manifest)
        if found and "deletionTimestamp" not in found["metadata"]:
            return
        await asyncio.sleep(backoff(tries))
    raise _still_terminating(manifest)


async def _share(client: Client, resource: Resource, manifest: Manifest, owner: Json) -> None:
    """Apply an object that several runs use. The cluster removes it with the last of its owners."""
    namespace = manifest["metadata"]["namespace"]
    name = manifest["metadata"]["name"]
    for tries in range(_TRIES):
        found = await _create_or_get(client, resource, _with_owners(manifest, [owner]))
        if found and "deletionTimestamp" not in found["metadata"]:
            is_someone_elses = tracking.SHARED not in found["metadata"].get("labels", {})
            if is_someone_elses or decode.is_owned_by(found, owner["uid"]):
                return
            owners = found["metadata"].get("ownerReferences", [])
            change = _with_owners(manifest, [*owners, owner])
            change["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
            try:
                await client.call("PATCH", resource, namespace, name, body=change)
            except ApiError as error:
                if error.status not in (404, 409):
                    raise
            else:
                return
        await asyncio.sleep(backoff(tries))
    raise _still_terminating(manifest)
