"""Task loops, which Airflow has from 3.4. Before that no task is in one.

Airflow reports the state of a looped task's latest pass only. Its "breadcrumbs", the task instances of a run
that have ended, cover every pass, but only a worker may ask for them.
"""

from dataclasses import dataclass
from typing import Any

from airflow_mpi_provider._airflow.compat import VERSION, needed_for
from airflow_mpi_provider.job.stored.tracking import LoopPass, Region

_GATE_OPERATOR = "LoopGateOperator"


@dataclass(frozen=True, slots=True)
class EndedInstance:
    """A task instance that has ended, in a loop or of a mapped task."""

    task_id: str
    region: Region
    state: str
    is_gate: bool


def pass_of(ti: Any) -> LoopPass | None:
    """The pass in which a task instance runs. Only a worker's task instance knows that, not a triggerer's."""
    loop = getattr(ti, "loop", None)
    if loop is None:
        return None
    expansion_id = None if ti.region_id == loop.region_id else str(ti.region_id)
    return LoopPass(iteration=loop.index, region_id=str(loop.region_id), expansion_id=expansion_id)


def gate_of(dag: Any, task_id: str) -> str | None:
    """The id of the task that ends each pass of this task's loop. None if the task is in no loop."""
    if VERSION < (3, 4) or not dag.has_task(task_id):
        return None
    with needed_for("task loops"):
        from airflow.sdk.definitions._internal.loop import get_enclosing_loop  # type: ignore[import-not-found]
    loop = get_enclosing_loop(dag.get_task(task_id))
    return loop.gate_task_id if loop else None


def ended_instances(dag_id: str, run_id: str) -> list[EndedInstance]:
    """A run's ended task instances that have a region, without the passes that a clear has replaced."""
    with needed_for("task loops"):
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        get_task_breadcrumbs = RuntimeTaskInstance.get_task_breadcrumbs
    return [
        EndedInstance(
            task_id=each["task_id"],
            region=Region(id=str(each["region_id"]), index=each["region_index"]),
            state=each["state"],
            is_gate=each["operator"] == _GATE_OPERATOR,
        )
        for each in get_task_breadcrumbs(dag_id, run_id)
        if each.get("region_id")
    ]
