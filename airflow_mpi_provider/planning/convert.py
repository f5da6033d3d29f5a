"""A manifest for a controller other than its own: what parameters must say for it, and what would be lost."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from airflow_mpi_provider.controllers import custom_controllers, reader_of
from airflow_mpi_provider.controllers.base import Controller
from airflow_mpi_provider.frameworks import FRAMEWORKS
from airflow_mpi_provider.planning.references import texts
from airflow_mpi_provider.render import pod_template
from airflow_mpi_provider.render.context import RenderContext
from airflow_mpi_provider.render.pods import Pods
from airflow_mpi_provider.render.scheduling import QUEUE
from airflow_mpi_provider.spec.groups import Entrypoint, Group
from airflow_mpi_provider.spec.job import JobSpec, MpirunSpec, Scheduling, Ssh
from airflow_mpi_provider.spec.parsed_manifest import ReplicaSet, command_line, runs_its_arguments
from airflow_mpi_provider.spec.values import Value
from airflow_mpi_provider.state.tracking import Record

_REMEDY = "Give it a command."
_SSH_OPTIONS = re.compile(r".*(_plm_(rsh|ssh)_args|HYDRA_.*_EXTRA_ARGS)")
_PORT = re.compile(r"(?:-p ?|Port[= ])(\d{1,5})\b")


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
        line, hosts = (
            command_line(source.main),
            group.role in FRAMEWORKS[spec.kind].for_job(Record()).host_roles,
        )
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
        found = {
            "home": manifest.ssh_home,
            "port": _ssh_port(spec, controller) if manifest.uses_sshd else None,
        }
        changes["ssh"] = _filled(spec.ssh or Ssh(), found)
    return spec.model_copy(update=changes)


def _ssh_port(spec: JobSpec, controller: Controller) -> int | None:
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


def add_defaults(context: RenderContext, pods: Pods, controller: Controller) -> None:
    """Ours, where they take nothing away that a manifest's pods have under its own controller."""
    manifest, token = context.spec.manifest, "automountServiceAccountToken"
    stated = token in pods.spec
    pod_template.add_defaults(context, pods)
    if manifest is None:
        return
    if not stated:
        pods.spec.pop(token, None)
    # Selectors and the downward API may ask for the labels that its own controller would have set.
    own, text = reader_of(manifest), json.dumps([manifest.spec, manifest.extra_objects], default=str)
    role = manifest.replica_set(pods.group).role_label or pods.group.role
    for label in (label for each in custom_controllers() for label in each.role_labels if label in text):
        pods.labels.setdefault(label, role)
    if f"['{own.name_labels[0]}']" in text:
        pods.labels.setdefault(own.name_labels[0], context.name)
    if own.index_label not in (controller.index_label, *pods.labels):
        _repoint(
            pods.spec, f"metadata.labels['{own.index_label}']", f"metadata.labels['{controller.index_label}']"
        )


def _repoint(value: Any, old: str, new: str) -> None:
    if isinstance(value, dict) and value.get("fieldPath") == old:
        value["fieldPath"] = new
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _repoint(item, old, new)


def losses(spec: JobSpec, controller: Controller) -> Iterator[str]:
    """What the manifest says that this controller would not honour. ``spec`` is `with_parameters`."""
    manifest = spec.manifest
    assert manifest is not None
    if manifest.native_refusal:
        yield manifest.native_refusal
        return
    manager = manifest.run_policy.get("managedBy")
    if manager not in (None, *(each.managed_by for each in custom_controllers())):
        field = "manifest.spec.runPolicy.managedBy"
        yield f"{field} hands the job to {manager}, which needs it as written. Remove that."
    files = [file for each in custom_controllers() for file in each.supplied_files if _uses_sshd(controller)]
    for path, text in texts(manifest.spec, "manifest.spec"):
        if file := next((file for file in files if file in text), None):
            yield f"{path} uses {file}, which only its controller supplies. Remove that."
    sources = list(_sources(spec, controller))
    overridden = any(group.first_index and group.replicas > 1 for group, _, _ in sources)
    script = "our script" if controller.is_custom else None
    purpose = (
        "setup"
        if spec.setup
        else "requirements"
        if spec.requirements
        else "overrides"
        if overridden
        else script
    )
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
