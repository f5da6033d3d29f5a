"""What a back end saw of one job at one moment, and a verdict on it. Times are Unix seconds on its clock.

A triggerer keeps these for thousands of jobs, so they hold only what a verdict or a report needs.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from airflow_mpi_provider.agent.budget import Budget
from airflow_mpi_provider.agent.events import AgentState, Tally
from airflow_mpi_provider.job.stored.status import Cause, JobRef, Outcome, Pause, State
from airflow_mpi_provider.job.stored.tracking import Record, Roles
from airflow_mpi_provider.kubernetes.controllers import controller_of
from airflow_mpi_provider.kubernetes.controllers.base import Controller
from airflow_mpi_provider.kubernetes.states.roles import roles_of

_STAMP_DELAY = 2.0
"""Seconds by which a controller may record a resumption later than it creates the new pods."""
_NO_RESTARTS = Tally()


@dataclass(frozen=True, slots=True)
class Condition:
    type: str
    holds: bool
    at: float
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    state: Literal["waiting", "running", "terminated"] = "waiting"
    reason: str = ""
    message: str = ""
    """Why it waits, or its termination message."""
    exit_code: int | None = None
    started_at: float | None = None
    finished_at: float | None = None
    restarts: int = 0
    tally: Tally = _NO_RESTARTS
    """How often the whole job has restarted, according to the agent's termination message."""


def exceeds_own_limit(reason: str, message: str) -> bool:
    """Whether a pod was evicted for using more storage than it may, which it would only do again."""
    return reason == "Evicted" and " exceed" in message and "low on resource" not in message


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    uid: str
    role: str
    created_at: float
    main: Container
    index: int = 0
    hostname: str = ""
    """What MPI calls this pod in its messages."""
    node: str = ""
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    init: tuple[Container, ...] = ()
    """Init containers that must end before the main one starts."""
    sidecars: tuple[Container, ...] = ()
    events: Container | None = None
    """The container whose log holds the agent's events. It is not among the sidecars."""
    unscheduled: Condition | None = None
    disruption: Condition | None = None
    """Set when the cluster is taking the pod away: eviction, preemption, node shutdown."""
    node_lost_at: float | None = None
    """When the cluster marked the pod, because its node had stopped answering."""
    unreported_since: float | None = None
    """When it was given to its node, if the kubelet has yet to say anything about it."""
    node_fault: str = ""
    """Why its node could not run it. No Job makes another pod in its place."""
    deleted_at: float | None = None
    """When its deletion was asked for."""
    grace_seconds: float = 0
    """The grace period of its deletion, or the one that a deletion would have."""
    gone: bool = False
    """The pod no longer exists; this is the last that was seen of it."""
    restartable: bool = False
    """The kubelet restarts its containers when they fail."""
    wrapped: bool = False
    in_gang: bool = False
    gated: bool = False
    """It waits for Kueue to admit its group."""
    queued: bool = False
    """Kueue manages it."""
    owner: str = ""
    """The name of its batch Job."""
    gpus: int = 0
    memory_limit: str = ""
    claims: tuple[str, ...] = ()
    """The PersistentVolumeClaims that it mounts."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def as_deleted(self, now: float) -> "Pod":
        return replace(self, gone=True, deleted_at=self.deleted_at or now)

    def updated_from(self, earlier: "Pod | None") -> "Pod":
        """Keep the time of the first deletion. A kubelet deletes an ended pod again, with a later time."""
        if earlier is None or not earlier.deleted_at:
            return self
        return replace(self, deleted_at=min(earlier.deleted_at, self.deleted_at or earlier.deleted_at))


@dataclass(frozen=True, slots=True)
class JobObject:
    """A batch Job or a Kubeflow job."""

    name: str
    uid: str
    created_at: float
    record: Record | None = None
    """Our record. A child Job and someone else's job have none."""
    conditions: tuple[Condition, ...] = ()
    suspended: bool = False
    incomplete: bool = False
    deleting: bool = False
    queue: str = ""
    restarts_containers: bool = False
    """It is a batch Job whose pods restart their containers in place."""
    hostname: str = ""
    """The host name of its pod, if it is a batch Job with a single one."""
    failed_indexes: tuple[int, ...] = ()
    """The indexes for which an Indexed Job makes no further pod."""
    parallelism: int = 1
    completions: int = 1
    workers: int | None = None
    """How many pods it is to have, if it is a Job that renumbers its workers."""
    pause: Pause | None = None
    positions: str | None = None
    progress: str | None = None
    outcome: str | None = None
    """The annotation's JSON. Like ``progress`` it is large and rarely needed, so it stays undecoded."""

    def true_condition(self, *types: str) -> Condition | None:
        """The first condition of one of these types that is true, wherever it stands in the list."""
        for wanted in types:
            for condition in self.conditions:
                if condition.type == wanted and condition.holds:
                    return condition
        return None

    @property
    def succeeded(self) -> Condition | None:
        return self.true_condition("Succeeded", "Complete")

    @property
    def failed(self) -> Condition | None:
        """A Job says "Failed" only once it has deleted its other pods, which would then seem the cause."""
        return self.true_condition("FailureTarget", "Failed")

    @property
    def finished(self) -> bool:
        return bool(self.succeeded or self.failed)

    @property
    def is_held(self) -> bool:
        """Suspended, or resumed so lately that its controller has yet to notice."""
        return self.suspended or self.true_condition("Suspended") is not None

    @property
    def uses_quota(self) -> bool:
        """Whether Kueue admits it, or its pods as a group."""
        return bool(self.queue or (self.record and self.record.pod_group))

    @property
    def resumed_at(self) -> float | None:
        for condition in self.conditions:
            if condition.type == "Suspended" and not condition.holds:
                return condition.at
        return None

    def predates_resumption(self, pod: Pod) -> bool:
        """Whether the pod was created before the job was last resumed."""
        return pod.created_at + _STAMP_DELAY < (self.resumed_at or 0)

    def as_deleted(self, now: float) -> "JobObject":
        return replace(self, deleting=True)

    def updated_from(self, earlier: "JobObject | None") -> "JobObject":
        return self


@dataclass(frozen=True, slots=True)
class Event:
    """A warning about one of the job's objects."""

    kind: str
    name: str
    reason: str
    message: str
    at: float

    def as_deleted(self, now: float) -> "Event":
        return self

    def updated_from(self, earlier: "Event | None") -> "Event":
        return self


@dataclass(frozen=True)
class Snapshot:
    ref: JobRef
    root: JobObject | None
    """None when the job no longer exists."""
    children: tuple[JobObject, ...] = ()
    pods: tuple[Pod, ...] = ()
    events: tuple[Event, ...] = ()
    controller_seen_at: float = 0
    """When a controller was last seen writing the status of any job of this kind."""
    lost_pod: str | None = None
    """The pod that failed the job and is gone, if events show that it was removed before it ended."""
    agent: AgentState | None = None
    """The agent's state. It is None unless the caller reads the lead's log."""
    starting: str = "pulling images and starting containers"
    """What the back end does between placing a pod and running it."""

    @property
    def roles(self) -> Roles:
        return roles_of(self.ref.kind, self.record)

    @property
    def controller(self) -> Controller:
        return controller_of(self.ref)

    @cached_property
    def outcome(self) -> Outcome | None:
        """The outcome that stands for good, if someone has recorded one."""
        if self.root is None or not self.root.outcome:
            return None
        return Outcome.model_validate_json(self.root.outcome)

    @property
    def record(self) -> Record:
        if self.root is None or self.root.record is None:
            return _UNTRACKED
        return self.root.record

    @property
    def pause(self) -> Pause | None:
        return self.root.pause if self.root else None

    @property
    def tally(self) -> Tally:
        """How often the job has restarted, both in earlier attempts and in place."""
        tallies = [Tally(self.record.restarts, self.record.uncounted_restarts)]
        if self.agent:
            tallies.append(self.agent.tally)
        if self.record.agent:
            tallies.extend(pod.main.tally for pod in self.pods)
        latest = max(tallies)
        saves = max(tally.saves for tally in tallies if tally.restarts == latest.restarts)
        return latest._replace(saves=saves)

    @property
    def restarts(self) -> int:
        return self.tally.restarts

    @property
    def budget(self) -> Budget:
        tally = self.tally
        return Budget(self.record.max_restarts, self.record.rewards_progress, tally.restarts, tally.uncounted)

    def with_role(self, *roles: str) -> list[Pod]:
        return [pod for pod in self.pods if pod.role in roles]

    @property
    def lead(self) -> Pod | None:
        """The newest pod of the leading role; in-cluster retries leave older ones."""
        return max(self.with_role(self.roles.lead), key=lambda pod: (pod.created_at, pod.index), default=None)

    def with_deleted_from(self, earlier: "Snapshot", now: float) -> "Snapshot":
        """This snapshot, with the last that was seen of whatever has vanished since ``earlier``."""
        known = {pod.uid: pod for pod in earlier.pods}
        present = tuple(pod.updated_from(known.pop(pod.uid, None)) for pod in self.pods)
        lost = tuple(pod.as_deleted(now) for pod in known.values())
        root = self.root
        if root is None and earlier.root is not None:
            root = earlier.root.as_deleted(now)
        seen_at = max(self.controller_seen_at, earlier.controller_seen_at)
        return replace(self, root=root, pods=present + lost, controller_seen_at=seen_at)


_UNTRACKED = Record(elastic=True)


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    reason: str = ""
    """Why the job waits, or what the cluster says ended it: a clause without the job's name."""
    cause: Cause | None = None
    pod: Pod | None = None
    """The pod that failed or was taken away first."""
    container: str | None = None
    """The container of ``pod`` that failed, if it is not the main one."""
    started_at: float | None = None
    """When the program began to run."""
    finished_at: float | None = None
    recheck_at: float | None = None
    """When time alone will change this verdict."""
    lost_node: str | None = None
    """A node that has stopped answering, so that nothing can be read from it or waited for there."""
    needs_avoided_nodes: bool = False
    idle_seconds: float = 0
    """For how long the job had not been training when it ended."""
