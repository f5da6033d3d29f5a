"""``airflow-mpi doctor``: whether jobs can run on a cluster, and what to change where they cannot."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from airflow_mpi_provider.cli.image_check import check_image
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.tracking import Attempt, new_job_id
from airflow_mpi_provider.kubernetes.backend import admission, decode
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend
from airflow_mpi_provider.kubernetes.backend.select_controller import (
    describe_permissions,
    needed_permissions,
    root_resource,
)
from airflow_mpi_provider.kubernetes.backend.submit import owning_no_data
from airflow_mpi_provider.kubernetes.client.errors import ApiError
from airflow_mpi_provider.kubernetes.client.resources import Resource
from airflow_mpi_provider.kubernetes.controllers import NATIVE, api_kinds
from airflow_mpi_provider.kubernetes.controllers.base import Controller
from airflow_mpi_provider.kubernetes.render.plan import Manifest, Plan
from airflow_mpi_provider.kubernetes.renderer import Target, render
from airflow_mpi_provider.kubernetes.states import pending
from airflow_mpi_provider.runner.parsing.parse import parse_job

_SCHEDULERS = {
    "kueue.x-k8s.io": "Kueue",
    "scheduling.volcano.sh": "Volcano",
    "scheduling.x-k8s.io": "scheduler-plugins",
}
_FOR_OPTIONS = {
    "tensorboard": Resource("apps/v1", "deployments"),
    "network_policy": Resource("networking.k8s.io/v1", "networkpolicies"),
}
_QUOTAS = Resource("v1", "resourcequotas")
_NO_NODE = {"airflow-mpi/doctor": "no-such-node"}


@dataclass
class _Findings:
    out: TextIO
    problems: int = 0

    def add(self, mark: str, text: str) -> None:
        print(f"{mark:8}{text}".replace("\n", "\n" + " " * 8), file=self.out, flush=True)

    def ok(self, text: str) -> None:
        self.add("ok", text)

    def note(self, text: str) -> None:
        self.add("note", text)

    def problem(self, text: str) -> None:
        self.problems += 1
        self.add("PROBLEM", text)


async def doctor(
    backend: KubernetesBackend, namespace: str | None, image: str | None, out: TextIO, choice: str = "auto"
) -> int:
    """Check what the back end ``choice`` needs, which for ``auto`` is both. Returns 1 if anything is wrong.

    :raises InvalidJobError: if the namespace or the image is misspelt.
    :raises ClusterError: if the cluster cannot be reached.
    """
    sample = {"name": "doctor", "namespace": namespace, "image": "none" if image is None else image}
    parse_job("mpi", sample | {"command": ["true"]}, Path())
    findings = _Findings(out)
    namespace = await backend.namespace(namespace)

    version = await admission.server_version(backend.client)
    host = (await backend.client.credentials()).host
    findings.ok(f"Connected to Kubernetes {version} at {host}; the namespace is {namespace}.")
    if reason := admission.too_old(version):
        findings.problem(reason)
    schedulers = [name for group, name in _SCHEDULERS.items() if await backend.discovery.versions(group)]
    findings.note(f"Queues and gang schedulers: {', '.join(schedulers) or 'none'}.")

    await _check_admission(backend, namespace, findings)

    if choice != "kubeflow":
        children = _probe("mpi", Target(NATIVE.backend, namespace)).children
        await _check_permissions(backend, NATIVE, namespace, children, findings)
    if choice != "native":
        await _check_kubeflow(backend, namespace, findings, required=choice == "kubeflow")
    for option, resource in _FOR_OPTIONS.items():
        if missing := await backend.discovery.missing([("create", resource), ("get", resource)], namespace):
            findings.note(f"Jobs with `{option}` also need to {describe_permissions(missing)}.")

    if image and findings.problems:
        findings.note(f"Image {image} was not tried, since the problems above come first.")
    elif image:
        findings.note(f"Running a job with two workers of image {image}.")
        worked, text = await check_image(backend, {**sample, "namespace": namespace, "backend": choice})
        report = findings.ok if worked else findings.problem
        report(text)
    return 1 if findings.problems else 0


async def _check_admission(backend: KubernetesBackend, namespace: str, findings: _Findings) -> None:
    """What the namespace will do to a job's pods. Only `--image` shows whether it lets them run."""
    client = backend.client
    discovery = backend.discovery
    if queue := await admission.default_queue(client, discovery, namespace):
        findings.note(f"Jobs that name no queue wait in Kueue's LocalQueue {queue}.")
    if await discovery.missing([("list", admission.LIMIT_RANGES)], namespace):
        findings.note("Without the right to list limitranges, containers without resources get no requests.")
    elif ranges := await client.items(admission.LIMIT_RANGES, namespace):
        findings.note(
            f"The LimitRange {ranges[0]['metadata']['name']} sets and bounds containers' resources."
        )
    elif not await discovery.missing([("list", _QUOTAS)], namespace):
        hard = {
            name for quota in await client.items(_QUOTAS, namespace) for name in quota["spec"].get("hard", ())
        }
        if needed := sorted(hard & {"limits.cpu", "limits.memory"}):
            findings.note(
                f"A ResourceQuota refuses pods without {' and '.join(needed)}: set `resources_per_worker`, "
                "and `resources` on a launcher."
            )
    if await discovery.versions("security.openshift.io"):
        findings.note(
            "On OpenShift pods get a random user, as whom sshd cannot run: use an image with Python."
        )


async def _check_kubeflow(
    backend: KubernetesBackend, namespace: str, findings: _Findings, *, required: bool
) -> None:
    served = await backend.discovery.served()
    if absent := [kind for kind in api_kinds() if kind not in [each.kind for each in served]]:
        report = findings.problem if required and not served else findings.note
        report(f'Not served: {", ".join(absent)}. Such jobs run with backend="auto" or "native".')
    probes = []
    for controller in served:
        findings.ok(f"The cluster serves {controller.kind} {controller.api_version}.")
        if not controller.takes(_probe_spec(controller.framework)):
            # It takes only manifests, which name objects of the user's.
            await _check_permissions(backend, controller, namespace, (), findings)
            continue
        plan = _probe(controller.framework, Target(controller.backend, namespace, controller.version))
        if await _check_permissions(backend, controller, namespace, plan.children, findings):
            probes.append((controller, plan))
    await asyncio.gather(*(_check_controller(backend, *probe, findings) for probe in probes))


def _probe(kind: str, target: Target) -> Plan:
    return render(_probe_spec(kind), Attempt(job_id=new_job_id()), target)


def _probe_spec(kind: str) -> JobSpec:
    """A job that needs what any job of its kind does, and whose pods no node would take."""
    params = {"name": "doctor", "image": "none", "command": ["true"], "pod": {"node_selector": _NO_NODE}}
    # A file makes the job need a Secret, even where it has no SSH keys.
    return parse_job(kind, params | {"files": {"/doctor": {"text": "probe"}}}, Path())


async def _check_permissions(
    backend: KubernetesBackend,
    controller: Controller,
    namespace: str,
    objects: Sequence[Manifest],
    findings: _Findings,
) -> bool:
    children = [await backend.discovery.resource_of(manifest) for manifest in objects]
    missing = await backend.discovery.missing(
        needed_permissions(root_resource(controller), children), namespace
    )
    subject = controller.kind if controller.is_custom else "native jobs"
    if missing:
        findings.problem(
            f"Missing permissions for {subject}: {describe_permissions(missing)}.\n"
            f"deploy/rbac/{controller.backend}.yaml grants them. To check only one back end, use --backend."
        )
    else:
        findings.ok(f"All permissions for {subject} are granted.")
    return not missing


async def _check_controller(
    backend: KubernetesBackend, controller: Controller, plan: Plan, findings: _Findings
) -> None:
    kind = controller.kind
    try:
        answered = await _gets_status(backend, controller, plan)
    except ApiError as error:
        if error.status in (0, 401):
            raise
        findings.problem(f"The cluster refused a trial {kind}. {error}")
        return
    if answered:
        findings.ok(f"A controller for {kind} is running.")
    else:
        findings.problem(
            f"No controller gave a status to a trial {kind} in {pending.CONTROLLER_SILENCE:.0f} s.\n"
            'Start one that watches this namespace, or use backend="native".'
        )


async def _gets_status(backend: KubernetesBackend, controller: Controller, plan: Plan) -> bool:
    """Whether the probe is given a status. A controller may run anywhere, so its pod is no evidence."""
    for key, change in (controller.suspend_patch or {}).get("spec", {}).items():
        plan.root["spec"][key] |= change
    resource = root_resource(controller)
    ref = decode.job_ref(await backend.client.create(resource, owning_no_data(plan.root)), controller)
    until = time.monotonic() + pending.CONTROLLER_SILENCE
    try:
        while time.monotonic() < until:
            if "status" in (await backend.client.get(resource, ref.namespace, ref.name) or ()):
                return True
            await asyncio.sleep(0.5)
        return False
    finally:
        await backend.delete(ref)
