"""A job as its user describes it, for each kind."""

import hashlib
import json
import shlex
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from airflow_mpi_provider.spec.command_line import argv, literal_ranks, refuse_launcher
from airflow_mpi_provider.spec.groups import Group, by_key
from airflow_mpi_provider.spec.kinds import KindName
from airflow_mpi_provider.spec.pod import (
    Arguments,
    Command,
    IndexedRole,
    Master,
    Mounts,
    PodOptions,
    ProgramRole,
    Role,
    Variables,
    WorkerSet,
)
from airflow_mpi_provider.spec.resources import Resources
from airflow_mpi_provider.spec.shell_line import hidden_by_pipe
from airflow_mpi_provider.spec.shipped import Code, File
from airflow_mpi_provider.spec.tracking import CleanPodPolicy, Limits
from airflow_mpi_provider.spec.values import (
    Annotations,
    Count,
    DnsLabel,
    Filled,
    Image,
    Labels,
    LabelValue,
    ObjectName,
    PodPath,
    Port,
    Seconds,
    Spelled,
    Text,
    Value,
    Whole,
    any_case,
    matching,
    short_names,
    spelled,
)

BackendChoice = Literal["auto", "kubeflow", "native", "local"]


def _positive(seconds: float | None) -> float | None:
    if seconds == 0:
        raise ValueError("must be more than 0; None sets no limit")
    return seconds


def _words(value: Any) -> Any:
    value = spelled(value)
    return shlex.split(value) if isinstance(value, str) else value


_Limit = Annotated[Seconds, AfterValidator(_positive)]
SetName = Annotated[DnsLabel, matching(".*", 14, "a shorter name, since it becomes part of host names")]

PolicyInAnyCase = Annotated[CleanPodPolicy, any_case("All", "Running", "None")]


class TimeLimits(Value):
    queued: _Limit = None
    start: _Limit = 1800
    run: _Limit = None
    stall: _Limit = None
    keep: Seconds = None


class Scheduling(Value):
    kueue: Annotated[ObjectName, matching(".*", 63, "a LocalQueue's name")] | None = None
    gang: (
        Annotated[Literal["volcano", "scheduler-plugins"], any_case("volcano", "scheduler-plugins")] | None
    ) = None
    volcano_queue: ObjectName | None = None
    priority_class: LabelValue | None = None
    min_available: Count | None = None


class TensorBoard(Value):
    log_dir: Filled
    image: Image | None = None


class Ssh(Value):
    port: Port | None = None
    home: PodPath | None = None
    command: Command | None = None


class JobSpec(Value):
    """What all kinds share."""

    kind: KindName
    image: Image | None = None
    command: Command | None = None
    args: Arguments = ()
    shell: Filled = "sh"
    setup: Text | None = None
    working_dir: (
        Annotated[Text, matching("/.*", 4096, "an absolute path"), AfterValidator(short_names)] | None
    ) = None
    env_vars: Variables = {}
    resources_per_worker: Resources | None = None
    mounts: Mounts = {}
    files: Annotated[dict[PodPath, File], Spelled] = {}
    code: Code | None = None
    pod: PodOptions | None = None
    name: Text | None = None
    namespace: DnsLabel | None = None
    labels: Labels = {}
    annotations: Annotations = {}
    clean_pod_policy: PolicyInAnyCase = "All"
    time_limits: TimeLimits | None = None
    max_restarts: Whole = 3
    backoff_limit: Whole = 0
    scheduling: Scheduling | None = None
    tensorboard: TensorBoard | None = None
    network_policy: bool = False
    backend: Annotated[BackendChoice, any_case("auto", "kubeflow", "native", "local")] = "auto"

    def groups(self) -> tuple[Group, ...]:
        """The job's pods, the leading role first."""
        raise NotImplementedError

    @property
    def program(self) -> tuple[str, ...]:
        """What each rank runs; empty if the user wrote the launcher's line."""
        return argv(self.command, self.args, self.shell)

    def line(self, group: Group) -> tuple[str, ...]:
        """The user's command line that runs in a group's pods."""
        return group.program or self.program

    @property
    def warnings(self) -> list[str]:
        """What is valid but seldom meant, to be said before the start."""
        inherited = self.env_vars.get("SHELLOPTS")
        if inherited and "pipefail" in (inherited.value or ""):
            return []
        lines = dict.fromkeys(map(self.line, self.groups()))
        return [
            f"A command pipes into `{reader:.60}`, and a pipeline has the exit code of its last command, so "
            "the job can succeed although the program failed. Start the line with `set -o pipefail;` and run "
            'it under bash (shell="bash", or `bash -c` in a list or manifest), since sh may lack pipefail.'
            for reader in [reader for line in lines for reader in hidden_by_pipe(line)][:1]
        ]

    @property
    def limits(self) -> Limits:
        return Limits(**(self.time_limits or TimeLimits()).model_dump(exclude_none=True))

    @property
    def metadata(self) -> dict[str, dict[str, str]]:
        """The user's labels and annotations for the job object."""
        return {"labels": by_key({}, self.labels), "annotations": by_key({}, self.annotations)}

    @property
    def shipped(self) -> list[bytes]:
        """The contents of ``files`` and of local ``code``."""
        return [file.content for _, file in sorted(self.files.items())] + (
            [self.code.archive] if self.code else []
        )

    def digest(self) -> str:
        """Equal for equal jobs, in every release. The back end and local files' places are no part."""
        places: Any = {"backend": True, "files": {"__all__": {"path"}}, "code": {"path"}}
        described = self.model_dump(mode="json", exclude_defaults=True, exclude=places)
        contents = [hashlib.sha256(content).hexdigest() for content in self.shipped]
        return hashlib.sha256(json.dumps([described, contents], sort_keys=True).encode()).hexdigest()[:32]

    def _group(self, role: str, *, computes: bool, mounts: bool = True) -> Group:
        """The parameters that reach a role before its own are applied."""
        return Group(
            name=role,
            role=role,
            image=self.image,
            env_vars=by_key({}, self.env_vars),
            resources=(computes and self.resources_per_worker) or Resources(),
            mounts=by_key({}, self.mounts) if mounts else {},
            labels=by_key({}, self.labels),
            annotations=by_key({}, self.annotations),
            pod=self.pod or PodOptions(),
        )


class LaunchedSpec(JobSpec):
    """A job whose ranks are started by mpirun."""

    command: Annotated[Command, AfterValidator(refuse_launcher)] | None = None
    mpirun_args: Annotated[
        tuple[Text, ...], BeforeValidator(_words, json_schema_input_type=list[Any] | str)
    ] = ()
    ssh: Ssh | None = None

    @property
    def lead(self) -> ProgramRole | None:
        raise NotImplementedError

    @property
    def launch_line(self) -> tuple[str, ...]:
        """The lead's own command line, if the user wrote one."""
        return argv(self.lead.command, self.lead.args or (), self.shell) if self.lead else ()

    @property
    def slots(self) -> int:
        return sum(group.replicas * group.slots for group in self.groups())

    @property
    def ranks(self) -> int:
        """One for each slot, unless ``mpirun_args`` holds an ``-np``."""
        return literal_ranks(("mpirun", *self.mpirun_args)) or self.slots


class MPISpec(LaunchedSpec):
    kind: Literal["mpi"] = "mpi"
    workers: Count = 1
    slots_per_worker: Count | None = None
    mpi_implementation: Annotated[
        Literal["OpenMPI", "MPICH", "Intel"], any_case("OpenMPI", "MPICH", "Intel")
    ] = "OpenMPI"
    launcher: ProgramRole | None = None
    worker: Role | None = None

    @property
    def lead(self) -> ProgramRole | None:
        return self.launcher

    def groups(self) -> tuple[Group, ...]:
        launcher = self._group("launcher", computes=False, mounts=False).with_role(self.launcher)
        worker = self._group("worker", computes=True).with_role(self.worker).hosting(self.slots_per_worker)
        return replace(launcher, program=self.launch_line), replace(worker, replicas=self.workers)


class ChainerSpec(LaunchedSpec):
    kind: Literal["chainer"] = "chainer"
    master: Master | None = None
    worker_sets: Annotated[dict[SetName, WorkerSet], Spelled] = {}

    @property
    def lead(self) -> ProgramRole | None:
        return self.master

    def groups(self) -> tuple[Group, ...]:
        master = self._group("master", computes=True).with_role(self.master)
        worker = self._group("worker", computes=True)
        return (
            replace(master.hosting(self.master.slots if self.master else None), program=self.launch_line),
            *(
                replace(
                    worker.with_role(role).hosting(role.slots), name=f"worker-{name}", replicas=role.replicas
                )
                for name, role in self.worker_sets.items()
            ),
        )


class MXNetSpec(JobSpec):
    kind: Literal["mxnet"] = "mxnet"
    workers: Count = 1
    servers: Count = 1
    scheduler: ProgramRole | None = None
    server: IndexedRole | None = None
    worker: IndexedRole | None = None

    def groups(self) -> tuple[Group, ...]:
        return (
            self._running(self._group("scheduler", computes=False), self.scheduler),
            *self._split(self._group("server", computes=False), self.server, self.servers),
            *self._split(self._group("worker", computes=True), self.worker, self.workers),
        )

    def _running(self, group: Group, *roles: ProgramRole | None) -> Group:
        command, args = self.command, self.args
        for role in filter(None, roles):
            group = group.with_role(role)
            if role.command is not None:
                command, args = role.command, ()
            args = args if role.args is None else role.args
        return replace(group, program=argv(command, args, self.shell))

    def _split(self, group: Group, role: IndexedRole | None, count: int) -> list[Group]:
        """One group for each override, and one for each run of pods between them."""
        overrides = {index: own for index, own in role.overrides.items() if index < count} if role else {}
        bounds = sorted({0, count, *overrides, *(index + 1 for index in overrides)})
        return [
            replace(
                self._running(group, role, overrides.get(first)),
                name=f"{group.role}-{first}" if overrides else group.role,
                first_index=first,
                replicas=end - first,
            )
            for first, end in pairwise(bounds)
        ]


SPECS: dict[str, type[JobSpec]] = {"mpi": MPISpec, "chainer": ChainerSpec, "mxnet": MXNetSpec}
