"""A checked manifest, seen in the same way whatever its kind."""

import json
import re
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from airflow_mpi_provider.job.spec.command_line import argv, launch_part, literal
from airflow_mpi_provider.job.spec.groups import Group
from airflow_mpi_provider.job.spec.pod_options import ProgramRole, Role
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
"""Stays out of the spec's digest."""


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
    """The way to it from the job's ``spec``."""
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
        pod, line = self.template["spec"], " ".join(" ".join(command_line(self.main)).split())
        sidecars = [
            *pod["containers"][1:],
            *(c for c in pod.get("initContainers", ()) if "restartPolicy" in c),
        ]
        hooked = "postStart" in self.main.get("lifecycle", {})
        return bool(self.main.get("command") and not sidecars and not hooked and _IDLE.fullmatch(line))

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
        """Of the lead, if the manifest asks for any."""
        return self.parameters.get("backoff_limit")

    def lead_computes(self, lead: Group) -> bool:
        return self.lead_is_worker == "always" or (
            self.lead_is_worker == "with-gpu" and lead.resources.gpus > 0
        )

    def source(self, group: Group) -> ReplicaSet | None:
        """The part of the manifest that a group comes from."""
        sets = {each.name: each for each in self.replica_sets}
        return sets.get(group.name) or sets.get(group.role)

    def replica_set(self, group: Group) -> ReplicaSet:
        """Like `source`, with the template of a group that is `on_template`."""
        source = self.source(group) or self.replica_sets[0]  # Without a lead, the first worker is one.
        return replace(source, fields=source.fields | {"template": group.pod.template})


def on_template(group: Group, source: ReplicaSet, job: Any, roles: list[Role]) -> Group:
    """The group with the manifest's template, as the job's and its roles' parameters change it."""
    replicas = replace(source, fields=deepcopy(source.fields))
    main, command, args = replicas.main, None, None
    for level in (job, *roles):
        _remove_unset(replicas, level)
        if isinstance(level, ProgramRole):
            command, args = (command, args) if level.command is None else (level.command, None)
            args = args if level.args is None else level.args
    program = argv(command, args or (), job.shell)
    line = program or command_line(main if args is None else main | {"args": args})
    if program:
        main.pop("args", None)
    if program or args is not None:
        main["command" if program else "args"] = [literal(word) for word in program or args or ()]
    resources = group.resources
    if resources.limits or resources.requests or any("resources" in role.model_fields_set for role in roles):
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


def _remove_unset(replicas: ReplicaSet, level: Any) -> None:
    """A key that is set to None removes the manifest's entry, as it would an earlier level's."""
    main = replicas.main
    for key, identity, given in (
        ("env", "name", level.env_vars),
        ("volumeMounts", "mountPath", level.mounts),
    ):
        if unset := {name for name, value in (given or {}).items() if value is None}:
            main[key] = [entry for entry in main.get(key, ()) if entry[identity] not in unset]
    for key in ("labels", "annotations"):
        for name, text in (getattr(level, key) or {}).items():
            if text is None:
                replicas.template.get("metadata", {}).get(key, {}).pop(name, None)
