"""A task's job as the pages see it."""

from dataclasses import dataclass
from urllib.parse import quote

from airflow_mpi_provider.lifecycle.outcome import Status
from airflow_mpi_provider.lifecycle.verdict import State
from airflow_mpi_provider.spec.tracking import TaskKey


@dataclass(frozen=True, slots=True)
class Entry:
    task: TaskKey
    watched: bool
    """The task has not ended, so it keeps the status current."""
    status: Status | None
    """None if the XCom holds something that this release cannot read."""

    @property
    def live(self) -> bool:
        return self.watched and self.status is not None and not self.status.state.terminal

    @property
    def path(self) -> str:
        """Of the job's tab, below Airflow's base URL."""
        dag, run, task = (
            quote(part, safe="") for part in (self.task.dag_id, self.task.run_id, self.task.task_id)
        )
        mapped = f"/mapped/{self.task.map_index}" if self.task.map_index >= 0 else ""
        return f"dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/mpi-job"

    def at(self, now: float) -> Status | None:
        """The status with its clocks moved on, since a quiet job is not written again."""
        status = self.status
        if status is None or not self.live or now <= status.updated_at:
            return status
        ran = now - status.updated_at if status.state is State.RUNNING else 0
        clocks = {
            "updated_at": now,
            "run_seconds": status.run_seconds + ran,
            "gpu_seconds": status.gpu_seconds + ran * status.gpus,
        }
        return status.model_copy(update=clocks)
