"""A manifest for a controller other than its own: what parameters must say for it, and what would be lost."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.job.spec.groups import Entrypoint, Group
from airflow_mpi_provider.job.spec.job import JobSpec, MpirunSpec, Scheduling, Ssh
from airflow_mpi_provider.job.spec.parsed_manifest import ReplicaSet, command_line, runs_its_arguments
from airflow_mpi_provider.job.spec.values import Value
from airflow_mpi_provider.kubernetes.controllers import manifest_readers
from airflow_mpi_provider.kubernetes.controllers.base import TemplateWrapper
from airflow_mpi_provider.kubernetes.manifests import host_names, pod_identity
from airflow_mpi_provider.kubernetes.manifests.references import texts
from airflow_mpi_provider.kubernetes.render import pod_template
from airflow_mpi_provider.kubernetes.render.context import RenderContext
from airflow_mpi_provider.kubernetes.render.pods import Pods
from airflow_mpi_provider.kubernetes.render.scheduling import QUEUE

_REMEDY = "Give it a command."
_SSH_OPTIONS = re.compile(r".*(_plm_(rsh|ssh)_args|HYDRA_.*_EXTRA_ARGS)")
_PORT = re.compile(r"(?:-p ?|Port[= ])(\d{1,5})\b")


def groups(spec: JobSpec, controller: TemplateWrapper) -> tuple[Group, ...]:
    """The job's groups, with how their main containers start under this controller."""
    manifest = spec.manifest
    assert manifest is not None
    return tuple(
        replace(
            group,
            entrypoint=entrypoint,
            restarts=group.name == "worker" and source.restarts,
            separate_jobs=not controller.is_custom
            and (group.separate_jobs or pod_identity.needs_separate_jobs(manifest, group)),
        )
        for group, source, entrypoint in _sources(spec, controller)
    )


def _sources(spec: JobSpec, controller: TemplateWrapper) -> Iterator[tuple[Group, ReplicaSet, Entrypoint]]:
    assert spec.manifest is not None
    for group in spec.groups():
        source = spec.manifest.replica_set(group)
        line = command_line(source.main)
        hosts = isinstance(spec, MpirunSpec) and group.role == "worker"
        known = bool(source.main.get("command")) or runs_its_arguments(source.main)
        needless_sshd = line and PurePosixPath(line[0]).name == "sshd" and not _uses_sshd(controller)
        if hosts and (source.has_default_command or needless_sshd):
            yield group, source, Entrypoint.OURS
        elif hosts and source.only_idles:
            yield group, source, Entrypoint.BESIDE
        elif not hosts or spec.manifest.uses_sshd or any("sshd" in word for word in line):
            yield group, source, Entrypoint.WRAPPED if known else Entrypoint.UNTOUCHED
        else:
            yield group, source, Entrypoint.BESIDE if known else Entrypoint.POST_START


def _uses_sshd(controller: TemplateWrapper) -> bool:
    return controller.network.transport.uses_sshd


def with_parameters(spec: JobSpec, controller: TemplateWrapper) -> JobSpec:
    """The spec with parameters that mean the same as the fields that only the manifest's controller reads."""
    manifest = spec.manifest
    assert manifest is not None
    queue = spec.labels.get(QUEUE, manifest.job["metadata"].get("labels", {}).get(QUEUE))
    stated = {"kueue": queue} | controller.scheduling_of(manifest)
    changes: dict[str, Any] = {"scheduling": _filled(spec.scheduling or Scheduling(), stated)}
    if not FRAMEWORKS[spec.kind].can_retry_pods:
        changes["backoff_limit"] = 0  # It counts restarts in place, which only the controller makes.
    if isinstance(spec, MpirunSpec) and _uses_sshd(controller):
        found = {
            "home": manifest.ssh_home,
            "port": _ssh_port(spec, controller) if manifest.uses_sshd else None,
        }
        changes["ssh"] = _filled(spec.ssh or Ssh(), found)
    return spec.model_copy(update=changes)


def _ssh_port(spec: JobSpec, controller: TemplateWrapper) -> int | None:
    """The port that the launcher's variables tell ssh to call, or else where probes look for our sshd."""
    (_, lead, _), *workers = _sources(spec, controller)
    options = [
        each.get("value", "") for each in lead.main.get("env", ()) if _SSH_OPTIONS.fullmatch(each["name"])
    ]
    if found := _PORT.search(" ".join(options)):
        return int(found[1])
    return next((each.probed_port for _, each, how in workers if how is Entrypoint.OURS), None)


def _filled(given: Value, stated: dict[str, Any]) -> Value:
    return given.model_copy(update=stated | given.model_dump(exclude_none=True))


def add_defaults(context: RenderContext, pods: Pods) -> None:
    """Ours, where they take nothing away that a manifest's pods have under its own controller."""
    token = "automountServiceAccountToken"
    stated = token in pods.spec
    pod_template.add_defaults(context, pods)
    if context.spec.manifest and not stated:
        pods.spec.pop(token, None)


def losses(spec: JobSpec, controller: TemplateWrapper) -> Iterator[str]:
    """What the manifest says that this controller would not honour. ``spec`` is `with_parameters`."""
    manifest = spec.manifest
    assert manifest is not None
    if manifest.native_refusal:
        yield manifest.native_refusal
        return
    manager = manifest.run_policy.get("managedBy")
    if manager not in (None, *(each.managed_by for each in manifest_readers())):
        field = "manifest.spec.runPolicy.managedBy"
        yield f"{field} hands the job to {manager}, which needs it as written. Remove that."
    files = [file for each in manifest_readers() for file in each.supplied_files if _uses_sshd(controller)]
    for path, text in texts(manifest.spec, "manifest.spec"):
        if file := next((file for file in files if file in text), None):
            yield f"{path} uses {file}, which only its controller supplies. Remove that."
    if not controller.is_custom:
        yield from host_names.given_to_kubectl(manifest)
    sources = list(_sources(spec, controller))
    purpose = _reason_to_wrap(spec, controller)
    for group, source, how in sources:
        place = f"the container {source.main['name']} in {source.path}"
        if how is Entrypoint.UNTOUCHED and purpose:
            yield f"{place} relies on its image's ENTRYPOINT, so there is no room for {purpose}. {_REMEDY}"
        if how is Entrypoint.POST_START and "postStart" in source.main.get("lifecycle", {}):
            yield f"{place} has a postStart hook and no command, so nothing can start sshd. {_REMEDY}"
        loses_ssh = manifest.uses_sshd and group.role == "worker" and not _uses_sshd(controller)
        if loses_ssh and (how not in (Entrypoint.OURS, Entrypoint.BESIDE) or source.probed_port):
            yield f"{place} runs or probes an sshd, and version v1 gives that no keys."
        if source.restarts and not FRAMEWORKS[spec.kind].can_retry_pods:
            yield f"{source.path}.restartPolicy restarts one role, which only its controller does. Use Never."
    yield from controller.lost_from_manifest(spec, manifest)


def _reason_to_wrap(spec: JobSpec, controller: TemplateWrapper) -> str | None:
    """What has to run before a container's own command, if anything does."""
    if spec.setup:
        return "setup"
    if spec.requirements:
        return "requirements"
    if not controller.is_custom:
        return None
    return "our script"
