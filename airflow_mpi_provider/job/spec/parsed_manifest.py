"""A checked manifest, seen in the same way whatever its kind."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from airflow_mpi_provider.job.spec.command_line import argv, launch_part, literal
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.pod_options import Arguments, Command, ProgramRole, Role
from airflow_mpi_provider.job.spec.quantities import Resources
from airflow_mpi_provider.job.spec.values import Value
from airflow_mpi_provider.job.stored import tracking

Object = dict[str, Any]

_PROGRAMS = re.compile(r"sshd|(ba|da)?sh|sleep|tail|python[\d.]*")
_PAUSE = r"(?:exec )?(?:/\S*/)?(?:sleep [\w.]+|tail -[fF] /dev/null)(?: ?& ?wait)?"
_IDLE = re.compile(
    rf"(?:(?:/\S*/)?(?:ba|da)?sh -c (?:-- )?)?(?:{_PAUSE}|while (?:true|:);? do {_PAUSE};? done);?"
)
_DERIVED = Field(exclude=True)
"""Marks a field that is derived from the manifest, and so stays out of the spec's digest."""


def title(item: Object) -> str:
    """How an object is named at the start of a problem's path."""
    return f"{item['kind']}/{item['metadata'].get('name', '')}".rstrip("/")


def command_line(container: Object) -> tuple[str, ...]:
    """A container's command line, as far as the manifest shows it: an image's ENTRYPOINT may precede it."""
    return (*container.get("command", ()), *container.get("args", ()))


def runs_its_arguments(container: Object) -> bool:
    """Whether the image's ENTRYPOINT, if it has one, must be one that ends by running the ``args``."""
    if container.get("command") or not container.get("args"):
        return False
    first = container["args"][0]
    return bool(launch_part([first]) or _PROGRAMS.fullmatch(PurePosixPath(first).name))


@dataclass(frozen=True)
class ReplicaSet:
    """One pod template of the manifest, with what stands around it."""

    name: str
    """As in ``Group.name``: ``launcher``, ``server``, ``worker-<set>``."""
    keys: tuple[str, ...]
    """The keys that lead from the job's ``spec`` to this replica set."""
    fields: Object
    main_name: str = ""
    """The main container is the one of this name, or else the first."""
    default_replicas: int = 1
    has_default_command: bool = False
    """The manifest leaves the main container's command to its controller."""

    @property
    def path(self) -> str:
        return ".".join(("manifest.spec", *self.keys))

    @property
    def template(self) -> Object:
        return cast(Object, self.fields["template"])

    @property
    def main(self) -> Object:
        containers: list[Object] = self.template["spec"]["containers"]
        return next((each for each in containers if each["name"] == self.main_name), containers[0])

    @property
    def restart(self) -> str | None:
        policy: str | None = self.fields.get("restartPolicy") or self.template["spec"].get("restartPolicy")
        return policy

    @property
    def restarts(self) -> bool:
        return self.restart not in (None, "Never")

    @property
    def only_idles(self) -> bool:
        """Whether the template shows that nothing in the pod listens."""
        pod = self.template["spec"]
        if not self.main.get("command"):
            return False
        has_other_containers = len(pod["containers"]) > 1
        has_sidecars = any("restartPolicy" in each for each in pod.get("initContainers", ()))
        has_start_hook = "postStart" in self.main.get("lifecycle", {})
        if has_other_containers or has_sidecars or has_start_hook:
            return False
        words = " ".join(command_line(self.main)).split()
        return bool(_IDLE.fullmatch(" ".join(words)))

    @property
    def probed_port(self) -> int | None:
        """The port that the main container's TCP probes try."""
        named = {port.get("name"): port["containerPort"] for port in self.main.get("ports", ())}
        for key in ("startupProbe", "readinessProbe", "livenessProbe"):
            match self.main.get(key):
                case {"tcpSocket": {"port": int() | str() as port}}:
                    return port if isinstance(port, int) else named.get(port)
        return None


class ParsedManifest(Value):
    job: Object
    extra_objects: tuple[Object, ...] = Field((), serialization_alias="beside")
    distribution: str | None = None
    """The MPI implementation of a v1alpha2 job, for which v1 has no field."""
    replica_sets: Annotated[tuple[ReplicaSet, ...], _DERIVED]
    parameters: Annotated[Object, _DERIVED]
    """What the manifest says of the whole job, as our parameters."""
    run_policy: Annotated[Object, _DERIVED] = {}
    uses_sshd: Annotated[bool, _DERIVED] = False
    """Under its own controller, workers are reached by SSH."""
    native_refusal: Annotated[str | None, _DERIVED] = None
    """Why only its own controller can run it, and what to do instead."""
    ssh_home: Annotated[str | None, _DERIVED] = None
    lead_is_worker: Annotated[Literal["never", "with-gpu", "always"], _DERIVED] = "never"

    @property
    def name(self) -> str:
        metadata = self.job["metadata"]
        return str(metadata.get("name") or metadata.get("generateName", ""))

    @property
    def spec(self) -> Object:
        return cast(Object, self.job["spec"])

    @property
    def text(self) -> str:
        """The job's ``spec`` and the extra objects as JSON, in which to look for a word."""
        return json.dumps([self.spec, self.extra_objects], default=str)

    @property
    def retries(self) -> int | None:
        """How often the lead is retried, if the manifest asks for retries."""
        return self.parameters.get("backoff_limit")

    def lead_computes(self, lead: Group) -> bool:
        if self.lead_is_worker == "with-gpu":
            return lead.resources.gpus > 0
        return self.lead_is_worker == "always"

    def source(self, group: Group) -> ReplicaSet | None:
        """The part of the manifest that a group comes from."""
        sets = {each.name: each for each in self.replica_sets}
        return sets.get(group.name) or sets.get(group.role)

    def replica_set(self, group: Group) -> ReplicaSet:
        """The group's `source`, with the template that `on_template` has given to the group."""
        # If the manifest has no lead, the first worker is the lead.
        source = self.source(group) or self.replica_sets[0]
        return replace(source, fields=source.fields | {"template": group.pod.template})


def on_template(group: Group, source: ReplicaSet, job: Any, roles: list[Role]) -> Group:
    """The group with the manifest's template, as the job's and its roles' parameters change it."""
    replicas = replace(source, fields=deepcopy(source.fields))
    main = replicas.main
    levels = (job, *roles)
    for level in levels:
        _remove_unset(replicas, level)

    command, args = _command_and_args(levels)
    program = argv(command, args or (), job.shell)
    if program:
        line = program
        main.pop("args", None)
        main["command"] = [literal(word) for word in program]
    elif args is not None:
        line = command_line(main | {"args": args})
        main["args"] = [literal(word) for word in args]
    else:
        line = command_line(main)

    resources = group.resources
    role_sets_resources = any("resources" in role.model_fields_set for role in roles)
    if resources.limits or resources.requests or role_sets_resources:
        main.pop("resources", None)
    else:
        written = main.get("resources", {})
        resources = Resources.model_construct(
            requests=written.get("requests", {}), limits=written.get("limits", {})
        )

    metadata = replicas.template.setdefault("metadata", {})
    metadata.setdefault("annotations", {})[tracking.MAIN_CONTAINER] = main["name"]
    pod = group.pod.model_copy(update={"template": replicas.template})
    return replace(group, pod=pod, resources=resources, program=program, line=line)


def _command_and_args(levels: Sequence[Any]) -> tuple[Command | None, Arguments | None]:
    """Each level overrides those before it. A level that gives a command also discards their ``args``."""
    command = None
    args = None
    for level in levels:
        if not isinstance(level, ProgramRole):
            continue
        if level.command is not None:
            command = level.command
            args = level.args
        elif level.args is not None:
            args = level.args
    return command, args


def _remove_unset(replicas: ReplicaSet, level: Any) -> None:
    """A key that is set to None removes the manifest's entry, as it would an earlier level's."""
    main = replicas.main
    if names := _unset_keys(level.env_vars):
        main["env"] = [each for each in main.get("env", ()) if each["name"] not in names]
    if paths := _unset_keys(level.mounts):
        main["volumeMounts"] = [
            each for each in main.get("volumeMounts", ()) if each["mountPath"] not in paths
        ]
    metadata = replicas.template.get("metadata", {})
    for key in ("labels", "annotations"):
        for name in _unset_keys(getattr(level, key)):
            metadata.get(key, {}).pop(name, None)


def _unset_keys(given: Mapping[str, Any] | None) -> set[str]:
    return {key for key, value in (given or {}).items() if value is None}
