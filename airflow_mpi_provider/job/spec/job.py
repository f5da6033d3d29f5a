"""A job as its user describes it, in what all frameworks have in common."""

import re
import shlex
from collections.abc import Iterator, Sequence, Set
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import Self

from airflow_mpi_provider.agent.budget import Budget
from airflow_mpi_provider.job.spec import digest
from airflow_mpi_provider.job.spec.checkpoints import Checkpoints
from airflow_mpi_provider.job.spec.code import Code
from airflow_mpi_provider.job.spec.command_line import (
    argv,
    is_elastic,
    literal_ranks,
    places_ranks_itself,
    refuse_launcher,
)
from airflow_mpi_provider.job.spec.files import MAX_FILES_BYTES, File
from airflow_mpi_provider.job.spec.groups import Group, by_key
from airflow_mpi_provider.job.spec.parsed_manifest import ParsedManifest, command_line, on_template
from airflow_mpi_provider.job.spec.pipelines import hidden_by_pipe, with_failing_pipes
from airflow_mpi_provider.job.spec.pod_options import (
    Arguments,
    Command,
    Mounts,
    PodOptions,
    ProgramRole,
    Role,
    Variables,
    as_list,
)
from airflow_mpi_provider.job.spec.problems import Problem, invalid
from airflow_mpi_provider.job.spec.quantities import Resources
from airflow_mpi_provider.job.spec.requirements import Requirements
from airflow_mpi_provider.job.spec.spelling import numeric_value
from airflow_mpi_provider.job.spec.training import training_digest
from airflow_mpi_provider.job.spec.values import (
    Annotations,
    Count,
    DnsLabel,
    Filled,
    Image,
    Labels,
    LabelValue,
    ObjectName,
    ParsedLiteral,
    PodPath,
    Port,
    Seconds,
    Text,
    Value,
    Whole,
    any_case,
    matching,
    parse_literal,
    short_names,
    whole_number,
)
from airflow_mpi_provider.job.stored.tracking import (
    TRY_NUMBER_VARIABLE,
    Attempt,
    CleanPodPolicy,
    Folder,
    Limits,
    Record,
    Requests,
)

BackendChoice = Literal["auto", "kubeflow", "native", "local"]
DEFAULT_START_LIMIT = 1800
_DEFAULT_CAPACITY_LIMIT = 600


def _positive(seconds: float | None) -> float | None:
    if seconds == 0:
        raise ValueError("must be more than 0; None sets no limit")
    return seconds


def _least(count: int, info: ValidationInfo) -> int:
    if count < (least := 0 if info.data.get("manifest") else 1):
        raise ValueError(f"must be greater than or equal to {least}")
    return count


def _words(value: Any) -> Any:
    value = parse_literal(value)
    return shlex.split(value) if isinstance(value, str) else value


_Limit = Annotated[Seconds, AfterValidator(_positive)]
Replicas = Annotated[
    int,
    Field(lt=2**31, json_schema_extra={"minimum": 1}),
    BeforeValidator(whole_number),
    AfterValidator(_least),
]
"""Of a role that a manifest may lack."""
PolicyInAnyCase = Annotated[CleanPodPolicy, any_case("All", "Running", "None")]


def _restart_cause(value: Any) -> str | int:
    text = str(numeric_value(value)).strip().lower()
    if text in ("hardware", "stall"):
        return text
    if text.isdecimal() and 0 < int(text) < 256:
        return int(text)
    raise ValueError(f'must be "hardware", "stall" or an exit code from 1 to 255, not {value!r:.60}')


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def _one_group(text: str) -> str:
    if (groups := re.compile(text).groups) != 1:
        raise ValueError(rf"must have one group around the value, as in loss: (\S+), and has {groups}")
    return text


def _bound(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {value}")
    return numeric_value(value)


_RestartCause = Annotated[str | int, BeforeValidator(_restart_cause)]
_Pattern = Annotated[Text, matching("(?s).+", 1000, "a regular expression"), AfterValidator(_pattern)]
_MetricName = Annotated[Text, matching(r".*\S.*", 100, "a name on one line")]
_Bound = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_bound)]
_MetricPatterns = Annotated[
    dict[_MetricName, Annotated[_Pattern, AfterValidator(_one_group)]], Field(max_length=20), ParsedLiteral
]


class MetricLimit(Value):
    """With neither bound, only NaN stops the job."""

    min: _Bound | None = None
    max: _Bound | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}), so no value would be allowed")
        return self


_MetricLimits = Annotated[dict[_MetricName, MetricLimit], Field(max_length=100), ParsedLiteral]


class TimeLimits(Value):
    queued: _Limit = None
    capacity: _Limit = _DEFAULT_CAPACITY_LIMIT
    start: _Limit = DEFAULT_START_LIMIT
    run: _Limit = None
    stall: _Limit = None
    idle: _Limit = None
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
    """The parameters of every job. With a manifest, they say only what is to differ from that."""

    roles: ClassVar[tuple[str, ...]] = ()
    """The parameters that each hold one `Role`. The first is where a program's command goes."""
    role_sets: ClassVar[tuple[str, ...]] = ()
    """The parameters that hold roles by name."""
    counts: ClassVar[tuple[str, ...]]
    """The parameters that say how many pods and ranks there are. The first is the one to change."""
    optional_count: ClassVar[str | None] = None
    """The one of them that is of type `Replicas`."""

    kind: str
    manifest: SkipJsonSchema[ParsedManifest | None] = None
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
    files: Annotated[dict[PodPath, File], ParsedLiteral] = {}
    code: Code | None = None
    requirements: Requirements = ()
    checkpoints: Checkpoints | None = None
    pod: PodOptions | None = None
    name: Text | None = None
    namespace: DnsLabel | None = None
    labels: Labels = {}
    annotations: Annotations = {}
    clean_pod_policy: PolicyInAnyCase = "All"
    time_limits: TimeLimits | None = None
    max_restarts: Whole = 3
    restart_on: Annotated[tuple[_RestartCause, ...], as_list] = ("hardware",)
    backoff_limit: Whole = 0
    log_ranks: Annotated[tuple[Whole, ...], as_list] | None = None
    metric_patterns: _MetricPatterns = {}
    metric_limits: _MetricLimits = {}
    progress_pattern: _Pattern | None = None
    inspect_ranks: bool = True
    scheduling: Scheduling | None = None
    tensorboard: TensorBoard | None = None
    network_policy: bool = False
    backend: Annotated[BackendChoice, any_case("auto", "kubeflow", "native", "local")] = "auto"
    _own_scheduling: Scheduling | None = PrivateAttr(None)

    def groups(self) -> tuple[Group, ...]:
        """The job's pods, the leading role first."""
        raise NotImplementedError

    def problems(self) -> Iterator[Problem]:
        """The framework's own mistakes that only show in several parameters together."""
        return iter(())

    @classmethod
    def over_manifest(cls, own: dict[str, Any], stated: dict[str, Any], present: Set[str]) -> dict[str, Any]:
        """A task's ``own`` parameters, ready to be merged over those of a manifest that has these roles.

        :raises InvalidJobError: if some are for pods that the manifest does not describe.
        """
        absent = {name: role for role in cls.roles if role not in present for name in (role, f"{role}s")}
        if found := [name for name in absent if name in own and name in cls.model_fields]:
            raise invalid(
                Problem(n, f"the manifest has no {absent[n].title()} to take a pod template from")
                for n in found
            )
        return own

    @property
    def is_local(self) -> bool:
        """Whether the job needs no cluster, and ends with the process that runs it."""
        return self.backend == "local"

    @property
    def sizes(self) -> tuple[str, ...]:
        """The parameters on which the numbers of pods and slots depend."""
        return (*self.counts, "resources_per_worker", *self.roles)

    @property
    def elastic(self) -> bool:
        """Whether the program finds its workers itself, and survives losing one."""
        return self.manifest is not None and is_elastic(self.groups()[0].line)

    @property
    def optional_workers(self) -> int:
        """How many of its workers the job can do without."""
        return 0

    @property
    def processes(self) -> int:
        """How many times the program runs."""
        return sum(group.replicas for group in self.groups())

    @property
    def program(self) -> tuple[str, ...]:
        """What each rank runs; empty if the user wrote the launcher's line."""
        return argv(self.command, self.args, self.shell)

    def line(self, group: Group) -> tuple[str, ...]:
        """The user's command line that runs in a group's pods."""
        return group.line or group.program or self.program

    @property
    def warnings(self) -> list[str]:
        """What is valid but seldom meant, to be said before the start."""
        return self.pipe_warnings(as_written=False)

    def pipe_warnings(self, *, as_written: bool) -> list[str]:
        """:param as_written: the commands are submitted unchanged, so no pipeline is made to fail."""
        inherited = self.env_vars.get("SHELLOPTS")
        if inherited and "pipefail" in (inherited.value or ""):
            return []
        written = dict.fromkeys(map(self.line, self.groups()))
        lines = written if as_written else map(with_failing_pipes, written)
        return [
            f"A command pipes into `{reader:.60}`, and a pipeline has the exit code of its last command, so "
            "the job can succeed although the program failed. Start the line with `set -o pipefail;` and run "
            'it under bash (shell="bash", or `bash -c` in a list or manifest), since sh may lack pipefail.'
            for reader in [reader for line in lines for reader in hidden_by_pipe(line)][:1]
        ]

    @property
    def from_airflow(self) -> list[str]:
        """The connections' fields and the Variables that ``env_vars`` names."""
        named = (each.in_airflow for group in self.groups() for each in group.env_vars.values())
        return list(dict.fromkeys(filter(None, named)))

    @property
    def limits(self) -> Limits:
        return Limits(**(self.time_limits or TimeLimits()).model_dump(exclude_none=True))

    @property
    def metric_bounds(self) -> dict[str, tuple[float | None, float | None]]:
        return {name: (limit.min, limit.max) for name, limit in self.metric_limits.items()}

    @property
    def requests(self) -> Requests:
        groups = self.groups()
        return Requests(
            cpus=sum(group.replicas * group.resources.requested("cpu") for group in groups),
            memory_bytes=max(int(group.resources.requested("memory")) for group in groups),
        )

    @property
    def metadata(self) -> dict[str, dict[str, str]]:
        """The user's labels and annotations for the job object."""
        return {"labels": by_key({}, self.labels), "annotations": by_key({}, self.annotations)}

    @property
    def files_bytes(self) -> int:
        """What ``files`` and ``requirements`` take of the job's Secret."""
        return sum(len(file.content) for file in self.files.values()) + sum(map(len, self.requirements))

    @property
    def has_large_code(self) -> bool:
        """Whether the job's Secret has no room for its local ``code``, which pods then get from a store."""
        if self.is_local or self.code is None or self.code.archive is None:
            return False
        compressed = self.code.archive.compressed
        return compressed is None or self.files_bytes + len(compressed) > MAX_FILES_BYTES

    @property
    def stored_code(self) -> str | None:
        """The URL of its large code in the store."""
        return self.code.url_in_store() if self.code and self.has_large_code else None

    @property
    def unmerged_scheduling(self) -> Scheduling | None:
        """``scheduling`` without what ``job_defaults`` add to the task's own."""
        return self._own_scheduling or self.scheduling

    def with_own_scheduling(self, own: Scheduling) -> Self:
        spec = self.model_copy()
        spec._own_scheduling = own
        return spec

    def digest(self) -> str:
        return digest.digest(self)

    def training_id(self, attempt: Attempt) -> str:
        """The program sees it as ``AIRFLOW_MPI_TRAINING_ID``."""
        return digest.sha256(f"{attempt.job_id} {training_digest(self)}".encode())[:32]

    def checkpoints_folder(self, attempt: Attempt) -> Folder | None:
        """The one that the job's task has chosen. A job without a task has a new one."""
        if self.checkpoints is None:
            return None
        return attempt.checkpoints or self.checkpoints.new_folder(attempt.task, attempt.job_id)

    def budget(self, attempt: Attempt) -> Budget:
        is_unset = "max_restarts" not in self.model_fields_set
        return Budget(self.max_restarts, is_unset, attempt.restarts, attempt.uncounted_restarts)

    def record(self, attempt: Attempt, pods: dict[str, int]) -> Record:
        return Record(
            job_id=attempt.job_id,
            task=attempt.task,
            spec_hash=self.digest(),
            digest_rule=digest.RULE,
            attempt=attempt.number,
            restarts=attempt.restarts,
            uncounted_restarts=attempt.uncounted_restarts,
            max_restarts=self.max_restarts,
            rewards_progress=self.budget(attempt).rewards_progress,
            unattended=not attempt.supervised,
            run_seconds=attempt.run_seconds,
            gpu_seconds=attempt.gpu_seconds,
            clean_pod_policy=self.clean_pod_policy,
            limits=self.limits,
            pods=pods,
            backoff_limit=self.backoff_limit,
            elastic=self.elastic,
            gang=self.scheduling.gang if self.scheduling else None,
            warnings=tuple(self.pipe_warnings(as_written=False)),
            restart_on=self.restart_on,
            avoid_nodes=attempt.avoid_nodes,
            log_ranks=self.log_ranks,
            metric_patterns=self.metric_patterns,
            metric_limits=self.metric_bounds,
            requests=self.requests,
            progress_pattern=self.progress_pattern,
            checkpoints=self.checkpoints_folder(attempt),
            stored_code=self.stored_code,
            try_number=attempt.context.get(TRY_NUMBER_VARIABLE),
            alternative=attempt.alternative,
            can_move=attempt.can_move,
            moves=attempt.moves,
        )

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

    def _on_templates(self, *groups: tuple[Group, Sequence[Role | None]]) -> list[Group]:
        """Each group, after the roles that reach it. With a manifest, those that it has pods for."""
        if self.manifest is None:
            return [group for group, _ in groups]
        return [
            on_template(group, source, self, list(filter(None, roles)))
            for group, roles in groups
            if group.replicas and (source := self.manifest.source(group))
        ]


class MpirunSpec(JobSpec):
    """A job whose ranks are started by mpirun."""

    command: Annotated[Command, AfterValidator(refuse_launcher)] | None = None
    mpirun_args: Annotated[
        tuple[Text, ...], BeforeValidator(_words, json_schema_input_type=list[Any] | str)
    ] = ()
    ssh: Ssh | None = None
    transport: Annotated[Literal["auto", "agent", "ssh"], any_case("auto", "agent", "ssh")] = "auto"

    @property
    def implementation(self) -> str:
        return "OpenMPI"

    @property
    def lead(self) -> ProgramRole | None:
        return cast(ProgramRole | None, getattr(self, self.roles[0]))

    @property
    def launch_line(self) -> tuple[str, ...]:
        """The lead's own command line, if the user wrote one. A manifest's travels in its template."""
        lead = None if self.manifest else self.lead
        return argv(lead.command, lead.args or (), self.shell) if lead else ()

    @property
    def slots(self) -> int:
        return sum(group.replicas * group.slots for group in self.groups())

    @property
    def processes(self) -> int:
        """One for each slot, unless ``mpirun_args`` holds an ``-np``."""
        return literal_ranks(("mpirun", *self.mpirun_args)) or self.slots

    def problems(self) -> Iterator[Problem]:
        if self.transport == "agent" and self.ssh:
            yield Problem("ssh", 'means nothing to transport="agent"; drop one', ("ssh", "transport"))
        if self.transport == "agent" and self.manifest:
            yield Problem("transport", "a manifest's workers are reached as it describes them; use auto")
        if self.manifest:
            yield from self._manifest_problems(self.manifest)
            return
        lead = self.roles[0]
        if self.launch_line:
            for name in ("command", "args", "mpirun_args"):
                if getattr(self, name):
                    yield Problem(
                        name, f"has no effect beside {lead}.command, which is the whole line; drop one"
                    )
        elif self.lead and self.lead.args:
            yield Problem(f"{lead}.args", f"needs {lead}.command; arguments for each rank go in args")
        elif self.command is None:
            yield Problem(
                "command", f"is required: what each rank runs (or give {lead}.command)", ("command", lead)
            )
        line = self.launch_line or ("mpirun", *self.mpirun_args)
        if (ranks := literal_ranks(line) or 0) > self.slots and not places_ranks_itself(line):
            yield Problem(
                f"{lead}.command" if self.launch_line else "mpirun_args",
                f"asks for {ranks} ranks, but the job has {self.slots} slot(s); add workers or lower -np",
                self.sizes,
            )

    def _manifest_problems(self, manifest: ParsedManifest) -> Iterator[Problem]:
        group = self.groups()[0]
        slots = self.slots
        lead = manifest.source(group)
        line = group.line
        if not slots:
            yield Problem(
                "workers", "must be at least 1: give the manifest's Worker some replicas", self.sizes
            )
        elif lead and (ranks := literal_ranks(line)) and ranks != slots:
            sizes = {name: value for name, value in manifest.parameters.items() if name in self.sizes}
            resized = slots != self.model_validate(sizes | {"manifest": manifest}).slots
            stale = resized and line == command_line(lead.main) and not self.elastic
            if stale or (ranks > slots and not places_ranks_itself(line)):
                yield Problem(
                    "workers" if resized else f"{lead.path}.template",
                    f"the {lead.name}'s command asks for {ranks} ranks, but the job has {slots} slot(s). "
                    "Make them agree, or remove -np so that every slot gets a rank",
                    self.sizes,
                )


class TaskOptions(Value):
    kubernetes_conn_id: Filled | None = None
    deferrable: bool = False
    wait: bool = True
    get_logs: bool = True
    delete_on_kill: bool = True
    alternatives: Annotated[
        tuple[Annotated[dict[str, Any], ParsedLiteral], ...], as_list, Field(max_length=20)
    ] = ()
    """As they were given. `Alternative` has each of them merged and checked."""
