"""The types of the operators' parameters, for editors and type checkers. Nothing imports this at run time.

Generated from the specs by ``python -m tests.support.parameter_types``; do not edit.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from airflow_mpi_provider import Template


class _Resolved(Protocol):
    """An upstream task's output, a DAG's parameter, or ``literal(…)``."""

    def resolve(self, *args: Any, **kwargs: Any) -> Any: ...


class _ClientModel(Protocol):
    def to_dict(self) -> Any: ...


Later: TypeAlias = Template | _Resolved | _ClientModel | None
"""What any parameter accepts: a value that is resolved or converted when the task runs, or None."""
Text: TypeAlias = str | PathLike[str] | float | bool
"""What a text parameter accepts. A path, a number or a boolean is converted to text."""


class VariableKeys(TypedDict, total=False):
    value: Text | Later
    secret: Text | Later
    config_map: Text | Later
    key: Text | Later
    value_from: Mapping[Any, Any] | str | Later
    connection: Text | Later
    field: Text | Later
    variable: Text | Later


ResourcesKeys = TypedDict(
    "ResourcesKeys",
    {
        "requests": Mapping[Any, Text | Later] | str | Later,
        "limits": Mapping[Any, Text | Later] | str | Later,
        "cpu": str | PathLike[str] | float | Later,
        "memory": str | PathLike[str] | float | Later,
        "gpu": str | PathLike[str] | float | Later,
        "ephemeral-storage": str | PathLike[str] | float | Later,
        "nvidia.com/gpu": float | str | Later,
        "amd.com/gpu": float | str | Later,
        "rdma/hca": float | str | Later,
        "vpc.amazonaws.com/efa": float | str | Later,
        "hugepages-2Mi": float | str | Later,
    },
    total=False,
)


class MountKeys(TypedDict, total=False):
    pvc: Text | Later
    host_path: Text | Later
    secret: Text | Later
    config_map: Text | Later
    sub_path: Text | Later
    read_only: bool | str | Later


class FileKeys(TypedDict, total=False):
    text: Text | Later
    path: Text | Later


class CodeKeys(TypedDict, total=False):
    git: Text | Later
    ref: Text | Later
    secret: Text | Later
    rsync: Text | Later
    path: Text | Later
    exclude: Sequence[Text | Later] | Text | Later
    include: Sequence[Text | Later] | Text | Later
    store: str | PathLike[str] | Later
    image: Text | Later


class CheckpointsKeys(TypedDict, total=False):
    pvc: Text | Later
    host_path: Text | Later
    sub_path: Text | Later
    previous: bool | str | Later
    resume: Literal["unchanged", "always"] | Later


class PodOptionsKeys(TypedDict, total=False):
    node_name: Text | Later
    node_selector: Mapping[Any, Text | Later] | str | Later
    affinity: Mapping[Any, Any] | str | Later
    tolerations: (
        Sequence[Mapping[Any, Any] | str | PathLike[str] | Later]
        | str
        | Mapping[Any, Any]
        | PathLike[str]
        | Later
    )
    priority_class_name: Text | Later
    service_account_name: Text | Later
    security_context: Mapping[Any, Any] | str | Later
    container_security_context: Mapping[Any, Any] | str | Later
    termination_grace_period: float | str | PathLike[str] | timedelta | Later
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | Later
    image_pull_secrets: Sequence[Text | Later] | Text | Later
    env_from: Sequence[Mapping[Any, Any] | str | Later] | str | Mapping[Any, Any] | Later
    volumes: Sequence[Mapping[Any, Any] | str | Later] | str | Mapping[Any, Any] | Later
    volume_mounts: Sequence[Mapping[Any, Any] | str | Later] | str | Mapping[Any, Any] | Later
    use_entrypoint: bool | str | Later
    host_network: bool | str | Later
    shm_size: Text | Later
    rdma: bool | str | PathLike[str] | Later
    gpu_topology: bool | str | Later
    template: Mapping[Any, Any] | str | Later


class TimeLimitsKeys(TypedDict, total=False):
    queued: float | str | PathLike[str] | timedelta | Later
    capacity: float | str | PathLike[str] | timedelta | Later
    start: float | str | PathLike[str] | timedelta | Later
    run: float | str | PathLike[str] | timedelta | Later
    stall: float | str | PathLike[str] | timedelta | Later
    idle: float | str | PathLike[str] | timedelta | Later
    keep: float | str | PathLike[str] | timedelta | Later


class MetricLimitKeys(TypedDict, total=False):
    min: float | str | Later
    max: float | str | Later


class SchedulingKeys(TypedDict, total=False):
    kueue: Text | Later
    gang: Literal["volcano", "scheduler-plugins"] | Later
    volcano_queue: Text | Later
    priority_class: Text | Later
    min_available: int | str | Later


class TensorBoardKeys(TypedDict, total=False):
    log_dir: Text | Later
    image: Text | Later


class SshKeys(TypedDict, total=False):
    port: int | str | Later
    home: Text | Later
    command: str | PathLike[str] | Sequence[Text | Later] | Later


class RoleKeys(PodOptionsKeys, total=False):
    image: Text | Later
    env_vars: (
        Mapping[Any, VariableKeys | Text | Later] | str | Sequence[_ClientModel | Mapping[str, Any]] | Later
    )
    resources: ResourcesKeys | str | Later
    mounts: Mapping[Any, MountKeys | str | Later] | str | Later
    labels: Mapping[Any, Text | Later] | str | Later
    annotations: Mapping[Any, Text | Later] | str | Later


class ProgramRoleKeys(RoleKeys, total=False):
    command: str | PathLike[str] | Sequence[Text | Later] | Later
    args: Sequence[Text | Later] | Text | Later


class IndexedRoleKeys(ProgramRoleKeys, total=False):
    overrides: Mapping[Any, ProgramRoleKeys | str | Later] | str | Later


class MasterKeys(ProgramRoleKeys, total=False):
    slots: int | str | Later


class WorkerSetKeys(RoleKeys, total=False):
    replicas: int | str | Later
    slots: int | str | Later


Image: TypeAlias = Text | Later
Command: TypeAlias = str | PathLike[str] | Sequence[Text | Later] | Later
Args: TypeAlias = Sequence[Text | Later] | Text | Later
Shell: TypeAlias = Text | Later
Setup: TypeAlias = Text | Later
WorkingDir: TypeAlias = Text | Later
EnvVars: TypeAlias = (
    Mapping[Any, VariableKeys | Text | Later] | str | Sequence[_ClientModel | Mapping[str, Any]] | Later
)
ResourcesPerWorker: TypeAlias = ResourcesKeys | str | Later
Mounts: TypeAlias = Mapping[Any, MountKeys | str | Later] | str | Later
Files: TypeAlias = Mapping[Any, FileKeys | str | Later] | str | Later
Code: TypeAlias = CodeKeys | str | Later
Requirements: TypeAlias = Sequence[str | PathLike[str] | Later] | str | PathLike[str] | Later
Checkpoints: TypeAlias = CheckpointsKeys | str | Later
Pod: TypeAlias = PodOptionsKeys | str | Later
Name: TypeAlias = Text | Later
Namespace: TypeAlias = Text | Later
Labels: TypeAlias = Mapping[Any, Text | Later] | str | Later
Annotations: TypeAlias = Mapping[Any, Text | Later] | str | Later
CleanPodPolicy: TypeAlias = Literal["All", "Running", "None"] | Later
TimeLimits: TypeAlias = TimeLimitsKeys | str | Later
MaxRestarts: TypeAlias = int | str | Later
RestartOn: TypeAlias = Sequence[str | PathLike[str] | int | Later] | str | PathLike[str] | int | Later
BackoffLimit: TypeAlias = int | str | Later
LogRanks: TypeAlias = Sequence[int | str | Later] | str | int | Later
MetricPatterns: TypeAlias = Mapping[Any, Text | Later] | str | Later
MetricLimits: TypeAlias = Mapping[Any, MetricLimitKeys | str | Later] | str | Later
ProgressPattern: TypeAlias = Text | Later
InspectRanks: TypeAlias = bool | str | Later
Scheduling: TypeAlias = SchedulingKeys | str | Later
Tensorboard: TypeAlias = TensorBoardKeys | str | Later
NetworkPolicy: TypeAlias = bool | str | Later
Backend: TypeAlias = Literal["auto", "kubeflow", "native", "local"] | Later
MpirunArgs: TypeAlias = Sequence[Any] | str | PathLike[str] | Later
Ssh: TypeAlias = SshKeys | str | Later
Transport: TypeAlias = Literal["auto", "agent", "ssh"] | Later
Workers: TypeAlias = int | str | Later
MinWorkers: TypeAlias = int | str | Later
SlotsPerWorker: TypeAlias = int | str | Later
MpiImplementation: TypeAlias = Literal["OpenMPI", "MPICH", "Intel"] | Later
Launcher: TypeAlias = ProgramRoleKeys | str | Later
Worker: TypeAlias = RoleKeys | str | ProgramRoleKeys | IndexedRoleKeys | Later
KubernetesConnId: TypeAlias = Text | Later
Deferrable: TypeAlias = bool | str | Later
Wait: TypeAlias = bool | str | Later
GetLogs: TypeAlias = bool | str | Later
DeleteOnKill: TypeAlias = bool | str | Later
Alternatives: TypeAlias = Sequence[Mapping[Any, Any] | str | Later] | str | Mapping[Any, Any] | Later
JobDefaults: TypeAlias = Mapping[Any, Any] | str | Later
Launch: TypeAlias = Literal["auto", "per_rank", "per_pod"] | Later
IndependentRanks: TypeAlias = bool | str | Later
Master: TypeAlias = MasterKeys | str | Later
WorkerSets: TypeAlias = Mapping[Any, WorkerSetKeys | str | Later] | str | Later
Servers: TypeAlias = int | str | Later
Scheduler: TypeAlias = ProgramRoleKeys | str | Later
Server: TypeAlias = IndexedRoleKeys | str | Later


class Airflow(TypedDict, total=False):
    task_id: str
    owner: Any
    email: Any
    email_on_retry: Any
    email_on_failure: Any
    retries: Any
    retry_delay: Any
    retry_exponential_backoff: Any
    max_retry_delay: Any
    retry_policy: Any
    start_date: Any
    end_date: Any
    depends_on_past: Any
    ignore_first_depends_on_past: Any
    wait_for_past_depends_before_skipping: Any
    wait_for_downstream: Any
    dag: Any
    params: Any
    default_args: Any
    priority_weight: Any
    weight_rule: Any
    queue: Any
    pool: Any
    pool_slots: Any
    sla: Any
    execution_timeout: Any
    on_execute_callback: Any
    on_failure_callback: Any
    on_success_callback: Any
    on_retry_callback: Any
    on_skipped_callback: Any
    pre_execute: Any
    post_execute: Any
    trigger_rule: Any
    resources: Any
    run_as_user: Any
    map_index_template: Any
    max_active_tis_per_dag: Any
    max_active_tis_per_dagrun: Any
    executor: Any
    executor_config: Any
    do_xcom_push: Any
    inlets: Any
    outlets: Any
    task_group: Any
    doc: Any
    doc_md: Any
    doc_json: Any
    doc_yaml: Any
    doc_rst: Any
    task_display_name: Any
    logger_name: Any
    allow_nested_operators: Any
    render_template_as_native_obj: Any


class Base(Airflow, total=False):
    multiple_outputs: bool


class _Job(Airflow, total=False):
    image: Image
    command: Command
    args: Args
    shell: Shell
    setup: Setup
    working_dir: WorkingDir
    env_vars: EnvVars
    resources_per_worker: ResourcesPerWorker
    mounts: Mounts
    files: Files
    code: Code
    checkpoints: Checkpoints
    pod: Pod
    name: Name
    namespace: Namespace
    labels: Labels
    annotations: Annotations
    clean_pod_policy: CleanPodPolicy
    time_limits: TimeLimits
    max_restarts: MaxRestarts
    backoff_limit: BackoffLimit
    scheduling: Scheduling
    tensorboard: Tensorboard
    network_policy: NetworkPolicy
    requirements: Requirements
    restart_on: RestartOn
    log_ranks: LogRanks
    metric_patterns: MetricPatterns
    metric_limits: MetricLimits
    progress_pattern: ProgressPattern
    inspect_ranks: InspectRanks
    alternatives: Alternatives
    job_defaults: JobDefaults
    backend: Backend
    kubernetes_conn_id: KubernetesConnId
    deferrable: bool | None
    wait: Wait
    get_logs: GetLogs
    delete_on_kill: DeleteOnKill


class Shared(_Job, total=False):
    multiple_outputs: bool


class OfMPI(_Job, total=False):
    mpirun_args: MpirunArgs
    ssh: Ssh
    transport: Transport
    workers: Workers
    min_workers: MinWorkers
    slots_per_worker: SlotsPerWorker
    mpi_implementation: MpiImplementation
    launcher: Launcher
    worker: Worker


class OfPyTorch(_Job, total=False):
    workers: Workers
    min_workers: MinWorkers
    slots_per_worker: SlotsPerWorker
    worker: Worker
    launch: Launch
    independent_ranks: IndependentRanks
