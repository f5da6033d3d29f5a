"""Specs whose pods start from a manifest's templates. Their parameters say only what is to differ."""

from copy import deepcopy
from dataclasses import replace

from airflow_mpi_provider.spec.command_line import argv, is_elastic
from airflow_mpi_provider.spec.groups import Group
from airflow_mpi_provider.spec.jobs import ChainerSpec, JobSpec, MPISpec, MXNetSpec
from airflow_mpi_provider.spec.manifest.objects import Object
from airflow_mpi_provider.spec.manifest.origin import Origin, ReplicaSet, line_of
from airflow_mpi_provider.spec.pod import ProgramRole, Role
from airflow_mpi_provider.spec.resources import Resources
from airflow_mpi_provider.spec.values import Whole

Words = tuple[str, ...]


class ManifestSpec(JobSpec):
    manifest: Origin

    def replica_set(self, group: Group) -> ReplicaSet:
        """The part of the manifest that a group comes from, with the group's own template."""
        source = self._source(group)
        return replace(source, fields=source.fields | {"template": group.pod.template})

    def words(self, group: Group) -> tuple[Words | None, Words | None]:
        """The ``command`` and ``args`` that parameters put in place of the container's, if any."""
        command, args = None, None
        for role in self._roles(group):
            if isinstance(role, ProgramRole):
                if role.command is not None:
                    command, args = role.command, None
                args = args if role.args is None else role.args
        return (None, args) if command is None else (argv(command, args or (), self.shell), None)

    def line(self, group: Group) -> Words:
        main, (command, args) = self._source(group).main, self.words(group)
        return command or line_of(main if args is None else main | {"args": args})

    @property
    def lead_line(self) -> Words:
        return self.line(self.groups()[0])

    @property
    def elastic(self) -> bool:
        return is_elastic(self.lead_line)

    @property
    def launch_line(self) -> Words:
        """Empty, since a manifest's commands travel in its templates."""
        return ()

    def _source(self, group: Group) -> ReplicaSet:
        sets = {each.name: each for each in self.manifest.replica_sets()}
        return sets.get(group.name) or sets[group.role]

    def _roles(self, group: Group) -> list[Role | None]:
        """The role parameters that reach a group, the strongest last."""
        return [getattr(self, group.role)]

    def _on_template(self, group: Group) -> Group:
        """The group with its template, from which all that parameters replace or remove is gone."""
        source = self._source(group)
        replicas = replace(source, fields=deepcopy(source.fields))
        main, roles = replicas.main, list(filter(None, self._roles(group)))
        _remove_unset(replicas, self)
        for role in roles:
            _remove_unset(replicas, role)
        resources = group.resources
        if resources.limits or resources.requests or any("resources" in r.model_fields_set for r in roles):
            main.pop("resources", None)
        else:
            resources = _resources(main)
        pod = group.pod.model_copy(update={"template": replicas.template})
        return replace(group, pod=pod, resources=resources, program=())


def _resources(container: Object) -> Resources:
    written = container.get("resources", {})
    return Resources.model_construct(requests=written.get("requests", {}), limits=written.get("limits", {}))


def _remove_unset(replicas: ReplicaSet, level: JobSpec | Role) -> None:
    """A key that is set to None removes the manifest's entry, as it would an earlier level's."""
    main = replicas.main
    for key, identity, given in (
        ("env", "name", level.env_vars),
        ("volumeMounts", "mountPath", level.mounts),
    ):
        if unset := {name for name, value in (given or {}).items() if value is None}:
            main[key] = [entry for entry in main.get(key, ()) if entry[identity] not in unset]
    for key, texts in (("labels", level.labels), ("annotations", level.annotations)):
        for name, text in (texts or {}).items():
            if text is None:
                replicas.template.get("metadata", {}).get(key, {}).pop(name, None)


class MPIManifest(ManifestSpec, MPISpec):
    workers: Whole = 0

    def groups(self) -> tuple[Group, ...]:
        launcher, worker = super().groups()
        launcher = self._on_template(launcher)
        # Version v1 takes a GPU on the launcher for a wish that it compute.
        by_gpu = self.manifest.version == "v1" and launcher.resources.gpus
        if by_gpu or self.manifest.spec.get("runLauncherAsWorker"):
            launcher = replace(launcher, slots=worker.slots)
        return (launcher, self._on_template(worker)) if self.workers else (launcher,)


class ChainerManifest(ManifestSpec, ChainerSpec):
    def _roles(self, group: Group) -> list[Role | None]:
        return [self.master if group.role == "master" else self.worker_sets[group.name[len("worker-") :]]]

    def groups(self) -> tuple[Group, ...]:
        return tuple(
            self._on_template(group).hosting(getattr(self._roles(group)[0], "slots", None))
            for group in super().groups()
        )


class MXNetManifest(ManifestSpec, MXNetSpec):
    servers: Whole = 0

    def _roles(self, group: Group) -> list[Role | None]:
        role = getattr(self, group.role)
        return [role, getattr(role, "overrides", {}).get(group.first_index)]

    def groups(self) -> tuple[Group, ...]:
        present = {each.name for each in self.manifest.replica_sets()}
        groups = super().groups()
        return tuple(self._on_template(group) for group in groups if group.role in present)


MANIFEST_SPECS: dict[str, type[ManifestSpec]] = {
    "mpi": MPIManifest,
    "chainer": ChainerManifest,
    "mxnet": MXNetManifest,
}
