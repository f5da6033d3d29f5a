"""How a job is recognised in the cluster: its name, labels and annotations.

These are stored on running jobs, so later releases must keep reading them. See docs/stored-forms.md.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlencode

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

TRY_NUMBER_VARIABLE = "AIRFLOW_CTX_TRY_NUMBER"

PREFIX = "airflow-mpi/"
# Labels on every object and pod of a job.
JOB = "airflow-mpi/job"  # the root object's name
JOB_ID = "airflow-mpi/job-id"
TASK = "airflow-mpi/task"  # a hash of DAG, task, run and map index; the same in all passes of a loop
# Labels on the root object only.
KIND = "airflow-mpi/kind"
SERIES = "airflow-mpi/series"  # a hash of DAG and task
EXPIRES = "airflow-mpi/expires"  # Unix time from which the ended job may be removed
STOPS_WITH_TASK = "airflow-mpi/stops-with-task"  # its task has neither wait=False nor delete_on_kill=False
# Label on the job's pods. A pod without it, such as TensorBoard's, is neither judged nor cleaned.
ROLE = "airflow-mpi/role"
# Labels on the job's pods for people and their cost reports. We never select by them.
DAG_ID = "airflow-mpi/dag-id"
TASK_ID = "airflow-mpi/task-id"
# Label on the objects that stand beside a manifest and are shared between runs.
SHARED = "airflow-mpi/shared"
# Label with a manifest's name, on the pods of all its runs, if a shared object selects them by that name.
MANIFEST = "airflow-mpi/manifest"
# Label with the root object's name, on the Jobs and pods that keep the job off a node.
BLOCKS = "airflow-mpi/blocks"

# Annotations on the root object.
RECORD = "airflow-mpi/record"
INCOMPLETE = "airflow-mpi/incomplete"  # present until all of the job's objects exist
OWNS_NO_DATA = "airflow-mpi/owns-no-data"  # absent on jobs of the first release, which may own a claim
PROGRESS = "airflow-mpi/progress"
OUTCOME = "airflow-mpi/outcome"
PAUSE = "airflow-mpi/pause"
POSITIONS = "airflow-mpi/positions"  # how far the logs of this and of other jobs have been shown
# Annotations on pods.
MAIN_CONTAINER = "kubectl.kubernetes.io/default-container"
WRAPPED = "airflow-mpi/wrapped"  # the pod's first line of output is start.sh's
# Annotation on a Job that renumbers its workers.
WORKERS = "airflow-mpi/workers"  # how many it is to have, whatever its parallelism is at the moment

ID_DIGITS = 10
NAME_PATTERN = re.compile(rf".*-[0-9a-f]{{{ID_DIGITS}}}-\d+(?=-|$)")
"""Matches the attempt's name at the start of the name of any of its objects."""
MAX_PREFIX = 20
"""With the id and attempt, this leaves 27 characters of a host name for role, worker set and index."""

CleanPodPolicy = Literal["All", "Running", "None"]


class Stored(BaseModel):
    """A value that outlives the process. Keys that a later release adds are ignored."""

    model_config = ConfigDict(frozen=True, extra="ignore")


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def stem(name: str) -> str:
    """What the names of all objects of an attempt start with; for someone else's job, its name.

    >>> stem("train-0123456789-2-launcher")
    'train-0123456789-2'
    """
    ours = NAME_PATTERN.match(name)
    return ours.group() if ours else name


def new_job_id() -> str:
    # Open MPI 4 reads the first number in a host name into 32 bits, so no name may have ten digits in a row.
    return secrets.choice("abcdef") + secrets.token_hex(16)[1:]


RegionId = Annotated[str, Field(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]


class Region(Stored):
    """How Airflow addresses a task instance in a task loop."""

    id: RegionId
    index: int


class LoopPass(Stored):
    """One pass of a task loop, from Airflow 3.4."""

    iteration: int
    """The first pass is 1."""
    region_id: RegionId
    """All tasks of the pass share it. A clear of the loop's gate repeats the later passes in a new region."""
    expansion_id: RegionId | None = None
    """The region of a mapped task's instances in this pass."""


class TaskKey(Stored):
    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1
    loop_pass: LoopPass | None = None

    @model_serializer(mode="wrap")
    def _omit_missing_pass(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields: dict[str, Any] = serialize(self)
        if self.loop_pass is None:
            fields.pop("loop_pass", None)
        return fields

    @property
    def label(self) -> str:
        return _hash(self.dag_id, self.task_id, self.run_id, self.map_index)

    @property
    def instance(self) -> str:
        """Like `label`, but different in each pass of a loop."""
        return _hash(self.label, self.loop_pass.iteration) if self.loop_pass else self.label

    @property
    def region(self) -> Region | None:
        """None outside a loop."""
        if self.loop_pass is None:
            return None
        if self.loop_pass.expansion_id:
            return Region(id=self.loop_pass.expansion_id, index=self.map_index)
        return Region(id=self.loop_pass.region_id, index=self.loop_pass.iteration)

    @property
    def page_path(self) -> str:
        """Of the job's tab, below Airflow's base URL."""
        dag, run, task = (quote(part, safe="") for part in (self.dag_id, self.run_id, self.task_id))
        mapped = f"/mapped/{self.map_index}" if self.map_index >= 0 else ""
        path = f"dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/mpi-job"
        if region := self.region:
            path += "?" + urlencode({"region_id": region.id, "region_index": region.index})
        return path

    @property
    def series(self) -> str:
        return _hash(self.dag_id, self.task_id)


class Folder(Stored):
    """A folder on a volume. Its fields are those of a mount."""

    pvc: str | None = None
    host_path: str | None = None
    sub_path: str

    @property
    def source(self) -> str:
        return f"claim {self.pvc}" if self.pvc else f"host path {self.host_path}"

    @property
    def parent(self) -> "Folder":
        return self.model_copy(update={"sub_path": str(PurePosixPath(self.sub_path).parent)})

    def as_mount(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)

    def __str__(self) -> str:
        return f"{self.sub_path} on {self.source}"


class Attempt(Stored):
    """One submission of a job: all that rendering needs beyond the user's spec."""

    job_id: str
    number: int = 0
    """Counts the objects made for this job id, whatever the reason for a new one."""
    restarts: int = 0
    """How often the ranks have started again; the program sees this as ``AIRFLOW_MPI_RESTART``."""
    uncounted_restarts: int = 0
    """How many of those have used none of ``max_restarts``."""
    run_seconds: float = 0
    """How much of ``time_limits.run`` the attempts before a restart have used."""
    gpu_seconds: float = 0
    """Those of the attempts before a restart."""
    supervised: bool = True
    """False when nobody will wait for the job, and so nobody will make it again."""
    stops_with_task: bool = False
    """The job must not run on once its task has ended."""
    avoid_nodes: tuple[str, ...] = ()
    alternative: int = 0
    """Which of the task's ``alternatives`` this is, from 1. The task's own parameters are 0."""
    can_move: bool = False
    """Another alternative follows it."""
    moves: tuple[str, ...] = ()
    """For each earlier alternative, a sentence on why the job is not there."""
    task: TaskKey | None = None
    context: dict[str, str] = {}
    """The ``AIRFLOW_CTX_*`` variables."""
    checkpoints: Folder | None = None
    """The folder that the task has chosen for ``/checkpoints``."""
    previous: Folder | None = None
    """The one for ``/previous``."""
    local_volumes: Path | None = None
    """The folder that stands in for a local job's claims, if it is not the usual one."""
    code_link: str = Field("", exclude=True, repr=False)
    """A signed URL from which pods get large code."""
    from_airflow: dict[str, str] = Field({}, exclude=True, repr=False)
    """The values of the connections' fields and the Variables that ``env_vars`` names."""
    is_secret: Callable[[str, str | None], bool] | None = Field(None, exclude=True)
    """Whether Airflow would mask any of a text, which may have a name."""

    def name(self, prefix: str | None) -> str:
        """The root object's name: a DNS-1035 label, whatever the prefix or the task is called."""
        wanted = prefix or (self.task.task_id if self.task else "")
        words = re.sub(r"[^a-z0-9]+", "-", wanted.lower()).strip("-")
        words = re.sub(r"(\d{8})(?=\d\d)", r"\1-", words)  # See new_job_id.
        stem = (words if words[:1].isalpha() else f"job-{words}")[:MAX_PREFIX].rstrip("-")
        return f"{stem}-{self.job_id[:ID_DIGITS]}-{self.number}"

    def labels(self, name: str) -> dict[str, str]:
        """The labels of every object and pod of the job called ``name``."""
        return {JOB: name, JOB_ID: self.job_id} | ({TASK: self.task.label} if self.task else {})

    def readable_labels(self) -> dict[str, str]:
        """For pods. Ids that differ only in what a label cannot hold get the same."""
        ids = {DAG_ID: self.task.dag_id, TASK_ID: self.task.task_id} if self.task else {}
        return {key: re.sub(r"(?a)[^\w.-]", "-", text)[:63].strip("-_.") for key, text in ids.items()}

    def root_labels(self, name: str, kind: str) -> dict[str, str]:
        labels = self.labels(name) | {KIND: kind}
        if self.task:
            labels[SERIES] = self.task.series
        if self.stops_with_task:
            labels[STOPS_WITH_TASK] = "true"
        return labels


class Limits(Stored):
    """Time limits in seconds; None is no limit."""

    queued: float | None = None
    capacity: float | None = None
    """It applies only to a job that can move to another alternative."""
    start: float | None = None
    run: float | None = None
    stall: float | None = None
    idle: float | None = None
    keep: float = 86400


class Requests(Stored):
    """What the job has asked the cluster to set aside for it."""

    cpus: float = 0
    """For all pods together."""
    memory_bytes: int = 0
    """For the largest pod."""


class Elasticity(Stored):
    """Of a job with ``min_workers``."""

    optional_workers: int
    """How many of its pods it can do without."""
    worker_gpus: int = 0


class Roles(Stored):
    """What the pods of each role mean for the job's verdict."""

    lead: str
    """The role of the pod that starts the program. Natively, its Job is the root of all other objects."""
    deciding: tuple[str, ...]
    """Every pod of these roles must exit with 0 for the job to succeed. Their output is the job's log."""
    hosting: tuple[str, ...] = ()
    """These roles only host ranks, and never end by themselves. The lead prints their ranks' output."""
    lead_hosts_ranks: bool = False


class Record(Stored):
    """What anyone needs to supervise the job without its spec. The defaults describe someone else's job."""

    version: Literal[1] = 1
    job_id: str = ""
    task: TaskKey | None = None
    spec_hash: str = ""
    digest_rule: int = 1
    """The rule that made ``spec_hash``. Only `spec.stored_digest` compares that with a task."""
    attempt: int = 0
    try_number: str | None = None
    """The ``AIRFLOW_CTX_TRY_NUMBER`` of its pods, also of those that a later try has had to create."""
    restarts: int = 0
    uncounted_restarts: int = 0
    max_restarts: int = 0
    rewards_progress: bool = False
    """``max_restarts`` was left unset, so a disruption after progress is not counted."""
    unattended: bool = False
    """Its task has ``wait=False``, so nobody makes the job again. The agent still restarts it in place."""
    run_seconds: float = 0
    gpu_seconds: float | None = None
    """Of the earlier attempts. It is None if an earlier release made the job, whose size never changed."""
    clean_pod_policy: CleanPodPolicy = "None"
    limits: Limits = Limits()
    pods: dict[str, int] = {}
    """How many pods each role has."""
    gpus: int | None = None
    """Of all its pods together, if pods come and go. With None, they are counted on the pods."""
    roles: Roles | None = None
    """None if 0.2.0 or an earlier release made the job."""
    backoff_limit: int | None = None
    """In-cluster retries of the lead; None leaves it to the controller to say when they are used up."""
    elastic: bool = False
    """The program survives losing a worker, so a worker's end does not decide anything."""
    elasticity: Elasticity | None = None
    """Set if the agent starts the ranks again for each new number of workers."""
    gang: str | None = None
    """The gang scheduler that the controller was asked to use."""
    tensorboard: str | None = None
    """A sentence on how to open TensorBoard."""
    warnings: tuple[str, ...] = ()
    """Why the job could succeed although its program failed."""
    agent: bool = False
    """Its lead runs the agent, if the image has Python."""
    replaces_workers: bool = False
    """A worker that is lost is replaced while the other pods stay."""
    renumbers_workers: bool = False
    """Its successor may have a new index."""
    replaces_lead: bool = False
    """A lead that is told to stop hands over to a successor, while the workers stay."""
    pod_group: str | None = None
    """The queue in which Kueue admits its pods as a group."""
    requeues: bool = False
    """Someone is there to submit it again when that queue has preempted it."""
    restart_on: tuple[str | int, ...] = ()
    avoid_nodes: tuple[str, ...] = ()
    log_ranks: tuple[int, ...] | None = None
    metric_patterns: dict[str, str] = {}
    metric_limits: dict[str, tuple[float | None, float | None]] = {}
    """The lowest and the highest value."""
    requests: Requests = Requests()
    progress_pattern: str | None = None
    checkpoints: Folder | None = None
    stored_code: str | None = None
    """The URL of large code in its store. It names a connection, and holds no secret."""
    alternative: int = 0
    can_move: bool = False
    moves: tuple[str, ...] = ()
    """These three are those of its `Attempt`."""
    quota_needs: dict[str, float] = {}
    """The least that a job which can move takes of a ResourceQuota, by the quota's names."""

    @property
    def needed_pods(self) -> int:
        """The fewest with which the job runs."""
        return sum(self.pods.values()) - (self.elasticity.optional_workers if self.elasticity else 0)
