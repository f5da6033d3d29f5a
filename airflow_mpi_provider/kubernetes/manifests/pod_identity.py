"""What a manifest's own controller makes of each pod, for a job that runs without it: its labels, its host
name, and the names by which the other pods reach it.
"""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest
from airflow_mpi_provider.kubernetes.controllers import NATIVE, reader_of
from airflow_mpi_provider.kubernetes.controllers.base import Controller
from airflow_mpi_provider.kubernetes.manifests import host_names
from airflow_mpi_provider.kubernetes.render import dns
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.plan import Manifest
from airflow_mpi_provider.kubernetes.render.pods import Pods

_HOST_NAME = "airflow-mpi/host-name"
"""An annotation that the downward API gives in place of the pod's name, which has a random ending."""
_POD_NAME = "metadata.name"


def needs_separate_jobs(manifest: ParsedManifest, group: Group) -> bool:
    """Whether the group's pods must differ in more than an Indexed Job can vary."""
    source = manifest.replica_set(group)
    is_part_of_role = group.name != source.name
    text = manifest.text + repr([each.source for each in group.env_vars.values()])
    tells_pods_apart = reader_of(manifest).index_label in text or re.search(
        r"""['"]metadata\.(name|labels)['"]""", text
    )
    return bool(is_part_of_role or tells_pods_apart or _own_host_name(manifest, source.template["spec"]))


def as_under_own_controller(
    context: RenderContext, all_pods: Sequence[Pods], controller: Controller
) -> tuple[list[Pods], list[Manifest]]:
    """The pods, with an entry for each one that gets a Job of its own, and the Services that name them."""
    manifest = context.spec.manifest
    assert manifest is not None
    own = reader_of(manifest)
    if controller.is_custom:
        # Another Kubeflow controller names and numbers the pods alike, but has other labels for their roles.
        for pods in all_pods:
            pods.labels.update(own.pod_labels(context, pods.group, None))
        return list(all_pods), []

    lead, *others = all_pods
    separate = [each for pods in others for each in _separated(context, pods)]
    lead.labels.update(own.pod_labels(context, lead.group, 0))
    if own.names_pods_by_services:
        _name(manifest, lead, context.host_name(lead.group, 0))
    elif own.lead_job_suffix is None:
        _name(manifest, lead, context.root_name)
    else:
        # Its controller runs it in a Job too, so the pod's name has the same form.
        lead.spec["hostname"] = context.root_name
    for pods in separate:
        index = pods.group.first_index if pods.group.separate_jobs else None
        pods.labels.update(own.pod_labels(context, pods.group, index))
        if index is not None:
            _name(manifest, pods, context.host_name(pods.group, index))
    services = list(_services(context, lead, separate)) if own.names_pods_by_services else []
    return [lead, *separate], services


def _separated(context: RenderContext, pods: Pods) -> Iterator[Pods]:
    group = pods.group
    if not group.separate_jobs:
        yield pods
        return
    for index in group.indexes:
        one = replace(group, replicas=1, first_index=index)
        yield replace(pods, group=one, template=deepcopy(pods.template))


def _own_host_name(manifest: ParsedManifest, pod: Manifest) -> str | None:
    """The template's ``hostname``, if the controller keeps it and it does not repeat the job's name."""
    name: str | None = pod.get("hostname")
    if name and reader_of(manifest).names_pods_by_services and not name.startswith(f"{manifest.name}-"):
        return name
    return None


def _name(manifest: ParsedManifest, pods: Pods, host_name: str) -> None:
    pods.spec["hostname"] = _own_host_name(manifest, pods.spec) or host_name
    pods.annotations[_HOST_NAME] = host_name
    _read_host_name(pods.spec.get("volumes"))
    for container in pods.all_containers:
        calls = " ".join(host_names.kubectl_calls(container))
        for variable in container.get("env", ()):
            # The API server knows only the pod's real name.
            if not re.search(rf"\$[({{]?{re.escape(variable['name'])}\b", calls):
                _read_host_name(variable)


def _read_host_name(value: Any) -> None:
    """Make the downward API's references to the pod's name, within this value, give its host name."""
    if isinstance(value, list):
        for item in value:
            _read_host_name(item)
    elif isinstance(value, dict):
        if value.get("fieldPath") == _POD_NAME:
            value["fieldPath"] = f"metadata.annotations['{_HOST_NAME}']"
        _read_host_name(list(value.values()))


def _services(context: RenderContext, lead: Pods, others: Sequence[Pods]) -> Iterator[Manifest]:
    """A headless Service for each pod, so that ``HOST.NAMESPACE.svc`` and its other forms resolve."""
    for pods in (lead, *others):
        pods.has_service = True
        # Only the lead's name is waited for.
        ports = dns.service_ports() if pods is lead else dns.service_ports()[:1]
        for index in pods.group.indexes:
            selector = NATIVE.labels_of_pod(context, pods.group, index)
            if pods.is_replaced:
                # A successor may belong to another Job.
                assert context.spec.manifest is not None
                selector = reader_of(context.spec.manifest).pod_labels(context, pods.group, index)
            spec = dns.headless_service(selector, ports)
            yield context.child("v1", "Service", f"{context.replica_type(pods.group)}-{index}", spec=spec)
