"""Asking Airflow what has become of a task, since a kill does not say why it came."""

from collections.abc import Sequence
from typing import Any, cast

from airflow_mpi_provider._airflow.compat import loops, needed_for
from airflow_mpi_provider.job.stored.tracking import LoopPass, TaskKey

FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_RUNS_PER_REQUEST = 40
"""Their ids are part of the request's URL."""
_WILL_RETRY: dict[str | None, tuple[bool | None, bool]] = {
    # The task's state: the answer for a killed worker, and for a cancelled trigger. None: it does not say.
    "deferred": (True, True),
    "up_for_retry": (True, True),
    # A worker that was given up for dead may hear of it only when the retry is under way, whereas a deferred
    # task gets here by a clear.
    "scheduled": (True, False),
    "queued": (True, False),
    "running": (None, False),
    "unknown": (None, True),
}


def will_retry(state: str | None, *, in_trigger: bool = False, otherwise: bool = False) -> bool:
    """Whether a later try, or another trigger, will look for the job of a task that was told to stop."""
    answer = _WILL_RETRY.get(state, (False, False))[in_trigger]
    return otherwise if answer is None else answer


def task_key(ti: Any) -> TaskKey:
    """Of a task instance, for which workers and triggerers have different classes in each version."""
    index = -1 if ti.map_index is None else ti.map_index
    return TaskKey(
        dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=index, loop_pass=loops.pass_of(ti)
    )


def task_state(task: TaskKey) -> str | None:
    """The task instance's state now: "removed" if it is gone, "unknown" if Airflow does not tell."""
    questions = _questions()
    try:
        if task.loop_pass:
            ended = loops.ended_instances(task.dag_id, task.run_id)
            if state := _final_state(task, ended):
                return state
            if _may_have_later_pass(task.loop_pass, ended):
                return "unknown"
        index = task.map_index if task.map_index >= 0 else None
        states = questions.get_task_states(task.dag_id, index, [task.task_id], run_ids=[task.run_id])
    except Exception:
        return "unknown"
    return cast(str | None, states.get(task.run_id, {}).get(_reported_name(task), "removed"))


def ended_for_good(tasks: Sequence[TaskKey]) -> list[TaskKey]:
    """Those of one task's instances that only a clear can start again. None of a deleted run is among them.

    :raises Exception: if Airflow does not answer.
    """
    plain = [task for task in tasks if task.loop_pass is None]
    looped = [task for task in tasks if task.loop_pass]
    return _reported_as_ended(plain) + _ended_in_loops(looped)


def _reported_as_ended(tasks: Sequence[TaskKey]) -> list[TaskKey]:
    """For a task in a loop, Airflow reports the latest pass."""
    run_ids = sorted({task.run_id for task in tasks})
    states: dict[str, dict[str, str | None]] = {}
    for start in range(0, len(run_ids), _RUNS_PER_REQUEST):
        some = run_ids[start : start + _RUNS_PER_REQUEST]
        states |= _questions().get_task_states(tasks[0].dag_id, task_ids=[tasks[0].task_id], run_ids=some)
    return [task for task in tasks if states.get(task.run_id, {}).get(_reported_name(task)) in FINISHED]


def _ended_in_loops(tasks: Sequence[TaskKey]) -> list[TaskKey]:
    found: list[TaskKey] = []
    for dag_id, run_id in sorted({(task.dag_id, task.run_id) for task in tasks}):
        of_run = [task for task in tasks if task.run_id == run_id]
        # A pass that a clear has replaced has no state. Once its run has ended, it is known to be over.
        if _questions().get_dr_count(dag_id, run_ids=[run_id], states=["success", "failed"]):
            found += of_run
        else:
            ended = loops.ended_instances(dag_id, run_id)
            found += [task for task in of_run if _final_state(task, ended)]
    return found


def last_pass(dag_id: str, run_id: str, gate_id: str) -> LoopPass | None:
    """The pass with which the loop of this gate has ended; None while it goes on."""
    if not _reported_as_ended([TaskKey(dag_id=dag_id, run_id=run_id, task_id=gate_id)]):
        return None
    regions = [each.region for each in loops.ended_instances(dag_id, run_id) if each.task_id == gate_id]
    last = max(regions, key=lambda region: region.index, default=None)
    return LoopPass(iteration=last.index, region_id=last.id) if last else None


def _final_state(task: TaskKey, ended: Sequence[loops.EndedInstance]) -> str | None:
    own = (each for each in ended if each.task_id == task.task_id and each.region == task.region)
    return next((each.state for each in own), None)


def _may_have_later_pass(own: LoopPass, ended: Sequence[loops.EndedInstance]) -> bool:
    gates = (each.region for each in ended if each.is_gate)
    return any(gate.id == own.region_id and gate.index >= own.iteration for gate in gates)


def _reported_name(task: TaskKey) -> str:
    return task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"


def _questions() -> Any:
    """The class whose static methods ask Airflow about tasks and runs."""
    with needed_for("telling what has become of a task"):
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        RuntimeTaskInstance.get_task_states  # noqa: B018
    return RuntimeTaskInstance
