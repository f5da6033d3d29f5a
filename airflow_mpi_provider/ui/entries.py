"""One try of a task as the pages show it: its job's stored status, brought up to the present."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_mpi_provider.agent.measures import Straggler, Training
from airflow_mpi_provider.job.stored.status import EarlierTry, State, Status, TaskError
from airflow_mpi_provider.job.stored.tracking import TaskKey


@dataclass(frozen=True, slots=True)
class Entry:
    task: TaskKey
    watched: bool
    """The try has not ended, so it keeps the status current."""
    status: Status | None
    """None if the try has no job, or if the XCom holds something that this release cannot read."""
    ended_at: float | None = None
    number: int = 1
    is_next_try_due: bool = False
    error: TaskError | None = None
    arguments: Mapping[str, str] = field(default_factory=dict)
    """Those of the task's function."""

    @classmethod
    def of_earlier(cls, task: TaskKey, earlier: EarlierTry) -> "Entry":
        return cls(task, False, earlier.status, earlier.ended_at, earlier.number, error=earlier.error)

    @property
    def state(self) -> str:
        return "Waiting" if self.is_next_try_due else self.state_of_try

    @property
    def state_of_try(self) -> str:
        """If the try ended before its job did, the stored state is out of date."""
        status = self.status
        if status is None:
            return "Failed" if self.error else "Unknown"
        if status.state.terminal:
            return status.state
        if self.watched:
            return _present_state(status)
        return "Unwatched" if status.outlives_task else "Stopped"

    @property
    def live(self) -> bool:
        status = self.status
        return self.watched and status is not None and (status.will_restart or not status.state.terminal)

    @property
    def was_observed(self) -> bool:
        """A task with ``wait=False`` ends before it has learnt anything of its job."""
        return self.status is not None and self.status.updated_at > 0

    @property
    def path(self) -> str:
        """The path of the job's tab, below Airflow's base URL."""
        return self.task.page_path

    def at(self, now: float) -> Status | None:
        """The status with its timers advanced to ``now``. A status is stored only when the job changes."""
        status = self.status
        if status is None or not self.was_observed:
            return status
        if self.state_of_try == "Stopped":
            pods = tuple(pod.model_copy(update={"state": "Stopped"}) for pod in status.pods)
            return _advanced(status.model_copy(update={"pods": pods}), self.ended_at or status.updated_at)
        return _advanced(status, now) if self.live else status

    @property
    def training(self) -> Training | None:
        overview = self.status.overview if self.status else None
        return overview.training if overview else None

    @property
    def is_training(self) -> bool:
        """Whether the ranks run, and have been measured since they last started."""
        status = self.status
        if status is None or status.overview is None or self.state != State.RUNNING:
            return False
        return not status.timeline or status.overview.at >= status.timeline[-1].at

    def seconds_left(self, now: float) -> float | None:
        """The estimate as of ``now``. There is none once it has run out, or while the ranks do not train."""
        overview = self.status.overview if self.status and self.is_training else None
        if overview is None or overview.training is None or overview.training.seconds_left is None:
            return None
        left = overview.training.seconds_left - max(0, now - overview.at)
        return left if left > 0 else None

    @property
    def present_stragglers(self) -> tuple[Straggler, ...]:
        overview = self.status.overview if self.status and self.is_training else None
        return overview.stragglers if overview else ()

    @property
    def marked_ranks(self) -> list[int]:
        """The stragglers of this moment, or all that were named once the ranks no longer train."""
        stragglers = self.present_stragglers if self.is_training else self.former_stragglers
        return sorted(each.rank for each in stragglers)

    @property
    def former_stragglers(self) -> tuple[Straggler, ...]:
        """Those that were named, and keep nobody waiting at present."""
        present = {each.rank for each in self.present_stragglers}
        named = self.status.stragglers if self.status else ()
        return tuple(each for each in named if each.rank not in present)


def _present_state(status: Status) -> State:
    """While its ranks wait for a restart in place, a job counts as running, and only its timeline differs."""
    if status.state is State.RUNNING and status.timeline:
        return status.timeline[-1].state
    return status.state


def _advanced(status: Status, now: float) -> Status:
    passed = now - status.updated_at
    if passed <= 0:
        return status
    timers = {"updated_at": now}
    if status.state is State.RUNNING:
        timers["run_seconds"] = status.run_seconds + passed
        timers["gpu_seconds"] = status.gpu_seconds + passed * status.gpus
    if status.state is State.PAUSED:
        return status.model_copy(update=timers)
    elapsed = now - status.started_at - status.paused_seconds if status.started_at is not None else 0
    if elapsed > 0:
        is_lost = _present_state(status) is not State.RUNNING
        timers["lost_seconds"] = status.lost_seconds + (passed if is_lost else 0)
        timers["goodput"] = max(0, 1 - timers["lost_seconds"] / elapsed)
    return status.model_copy(update=timers)
