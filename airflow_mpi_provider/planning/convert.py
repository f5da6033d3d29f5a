"""A manifest for a controller other than its own: what parameters must say for it, and what would be lost."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from airflow_mpi_provider.controllers import custom_controllers
from airflow_mpi_provider.controllers.base import Controller
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.planning.references import texts
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.render.scheduling import QUEUE
from airflow_mpi_provider.spec.groups import Entrypoint, Group
from airflow_mpi_provider.spec.job import JobSpec, MpirunSpec, Scheduling, Ssh
from airflow_mpi_provider.spec.parsed_manifest import (
    ParsedManifest,
    ReplicaSet,
    command_line,
    runs_its_arguments,
)
from airflow_mpi_provider.spec.values import Value

_REMEDY = "Give it a command."


def groups(spec: JobSpec, controller: Controller) -> tuple[Group, ...]:
    """The job's groups, with how their main containers start under this controller."""
    return tuple(
        replace(group, entrypoint=entrypoint, restarts=group.name == "worker" and source.restarts)
        for group, source, entrypoint in _sources(spec, controller)
    )


def _sources(spec: JobSpec, controller: Controller) -> Iterator[tuple[Group, ReplicaSet, Entrypoint]]:
    assert spec.manifest is not None
    for group in spec.groups():
        source = spec.manifest.replica_set(group)
        line, hosts = command_line(source.main), group.role in FRAMEWORKS[spec.kind].host_roles
        known = bool(source.main.get("command")) or runs_its_arguments(source.main)
        needless_sshd = line and PurePosixPath(line[0]).name == "sshd" and not _uses_sshd(controller)
        if hosts and (source.has_default_command or needless_sshd):
            yield group, source, Entrypoint.OURS
        elif not hosts or spec.manifest.uses_sshd or any("sshd" in word for word in line):
            yield group, source, Entrypoint.WRAPPED if known else Entrypoint.UNTOUCHED
        else:
            yield group, source, Entrypoint.BESIDE if known else Entrypoint.POST_START


def _uses_sshd(controller: Controller) -> bool:
    return controller.network.transport.uses_sshd


def with_parameters(spec: JobSpec, controller: Controller) -> JobSpec:
    """The spec with parameters that mean the same as the fields that only the manifest's controller reads."""
    manifest = spec.manifest
    assert manifest is not None
    queue = spec.labels.get(QUEUE, manifest.job["metadata"].get("labels", {}).get(QUEUE))
    stated = {"kueue": queue} | controller.scheduling_of(manifest)
    changes: dict[str, Any] = {"scheduling": _filled(spec.scheduling or Scheduling(), stated)}
    if not FRAMEWORKS[spec.kind].can_retry_pods:
        changes["backoff_limit"] = 0  # It counts restarts in place, which only the controller makes.
    if isinstance(spec, MpirunSpec) and _uses_sshd(controller):
        # Where our sshd stands in for the controller's, it listens where the manifest's probes look for that.
        ours = (each.probed_port for _, each, how in _sources(spec, controller) if how is Entrypoint.OURS)
        found = {"home": manifest.ssh_home, "port": next(ours, None) if manifest.uses_sshd else None}
        changes["ssh"] = _filled(spec.ssh or Ssh(), found)
    return spec.model_copy(update=changes)


def _filled(given: Value, stated: dict[str, Any]) -> Value:
    return given.model_copy(update=stated | given.model_dump(exclude_none=True))


def label_role(pods: Pods, manifest: ParsedManifest | None) -> None:
    """Selectors in the manifest may ask for the labels that its own controller would have set."""
    if manifest:
        text = json.dumps([manifest.spec, manifest.extra_objects], default=str)
        for label in (label for each in custom_controllers() for label in each.role_labels if label in text):
            pods.labels.setdefault(label, manifest.replica_set(pods.group).role_label or pods.group.role)


def losses(spec: JobSpec, controller: Controller) -> Iterator[str]:
    """What the manifest says that this controller would not honour. ``spec`` is `with_parameters`."""
    manifest = spec.manifest
    assert manifest is not None
    manager = manifest.run_policy.get("managedBy")
    if manager not in (None, *(each.managed_by for each in custom_controllers())):
        field = "manifest.spec.runPolicy.managedBy"
        yield f"{field} hands the job to {manager}, which needs it as written. Remove that."
    files = [file for each in custom_controllers() for file in each.supplied_files if _uses_sshd(controller)]
    for path, text in texts(manifest.spec, "manifest.spec"):
        if file := next((file for file in files if file in text), None):
            yield f"{path} uses {file}, which only its controller supplies. Remove that."
    sources = list(_sources(spec, controller))
    overridden = any(group.name != source.name for group, source, _ in sources)
    script = "our script" if controller.is_custom else None
    purpose = "setup" if spec.setup else "overrides" if overridden else script
    for group, source, how in sources:
        place = f"the container {source.main['name']} in {source.path}"
        if how is Entrypoint.UNTOUCHED and purpose:
            yield f"{place} relies on its image's ENTRYPOINT, so there is no room for {purpose}. {_REMEDY}"
        if how is Entrypoint.POST_START and "postStart" in source.main.get("lifecycle", {}):
            yield f"{place} has a postStart hook and no command, so nothing can start sshd. {_REMEDY}"
        loses_ssh = manifest.uses_sshd and group.role == "worker" and not _uses_sshd(controller)
        if loses_ssh and (how is not Entrypoint.OURS or source.probed_port):
            yield f"{place} runs or probes an sshd, and version v1 gives that no keys."
        if source.restarts and not FRAMEWORKS[spec.kind].can_retry_pods:
            yield f"{source.path}.restartPolicy restarts one role, which only its controller does. Use Never."
    yield from controller.lost_from_manifest(spec, manifest)
