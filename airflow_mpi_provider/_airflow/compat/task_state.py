"""Asking Airflow what has become of a task, since a kill does not say why it came."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from airflow_mpi_provider._airflow.compat import loops, needed_for
from airflow_mpi_provider.job.stored.tracking import LoopPass, TaskKey

FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
_RUNS_PER_REQUEST = 40
"""How many runs one request asks about. Their ids are part of its URL."""


def will_retry(state: str | None, *, in_trigger: bool = False, otherwise: bool = False) -> bool:
    """Whether a later try, or another trigger, will look for the job of a task that was told to stop.

    :param in_trigger: whether a cancelled trigger asks, and not a killed worker.
    :param otherwise: the answer for a worker, if the state does not tell.
    """
    if state in ("deferred", "up_for_retry"):
        return True
    if state in ("scheduled", "queued"):
        # A worker that Airflow has taken for dead may be killed only when the retry is under way.
        # A deferred task gets into these states by a clear.
        return not in_trigger
    if state == "running":
        return False if in_trigger else otherwise
    if state == "unknown":
        return True if in_trigger else otherwise
    return False


def task_key(ti: Any) -> TaskKey:
    """The key of a task instance, whose class differs between workers, triggerers and versions."""
    index = -1 if ti.map_index is None else ti.map_index
    return TaskKey(
        dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=index, loop_pass=loops.pass_of(ti)
    )


def task_state(task: TaskKey) -> str | None:
    """The task instance's state now: "removed" if it is gone, "unknown" if Airflow does not tell."""
    api = _task_api()
    try:
        if task.loop_pass:
            ended = loops.ended_instances(task.dag_id, task.run_id)
            if state := _final_state(task, ended):
                return state
            if _may_have_later_pass(task.loop_pass, ended):
                return "unknown"
        index = task.map_index if task.map_index >= 0 else None
        states = api.get_task_states(task.dag_id, index, [task.task_id], run_ids=[task.run_id])
    except Exception:
        return "unknown"
    return cast(str | None, states.get(task.run_id, {}).get(_reported_name(task), "removed"))


def ended_for_good(tasks: Sequence[TaskKey]) -> list[TaskKey]:
    """Those of one task's instances that only a clear can start again, without those of deleted runs.

    :raises Exception: if Airflow does not answer.
    """
    plain = [task for task in tasks if task.loop_pass is None]
    looped = [task for task in tasks if task.loop_pass]
    return _reported_as_ended(plain) + _ended_in_loops(looped)


def _reported_as_ended(tasks: Sequence[TaskKey]) -> list[TaskKey]:
    """The instances that Airflow reports as ended. For a task in a loop it reports the latest pass."""
    run_ids = sorted({task.run_id for task in tasks})
    states = dict(_states_in_runs(tasks[0], run_ids, map_index=None)) if tasks else {}
    return [task for task in tasks if states[task.run_id].get(_reported_name(task)) in FINISHED]


def successes(task: TaskKey, run_ids: Sequence[str]) -> Iterator[str]:
    """Those of the runs in which this task has succeeded, with the same map index, in their order.

    :raises Exception: if Airflow does not answer.
    """
    index = task.map_index if task.map_index >= 0 else None
    for run_id, states in _states_in_runs(task, run_ids, map_index=index):
        if states.get(_reported_name(task)) == "success":
            yield run_id


def _states_in_runs(
    task: TaskKey, run_ids: Sequence[str], *, map_index: int | None
) -> Iterator[tuple[str, dict[str, str | None]]]:
    """Each run with the states of this task's instances in it. Airflow is asked only as far as is needed."""
    for start in range(0, len(run_ids), _RUNS_PER_REQUEST):
        batch = run_ids[start : start + _RUNS_PER_REQUEST]
        states = _task_api().get_task_states(task.dag_id, map_index, [task.task_id], run_ids=batch)
        for run_id in batch:
            yield run_id, states.get(run_id, {})


def _ended_in_loops(tasks: Sequence[TaskKey]) -> list[TaskKey]:
    found: list[TaskKey] = []
    for dag_id, run_id in sorted({(task.dag_id, task.run_id) for task in tasks}):
        of_run = [task for task in tasks if task.run_id == run_id]
        # A pass that a clear has replaced has no state. Once its run has ended, it is known to be over.
        if _task_api().get_dr_count(dag_id, run_ids=[run_id], states=["success", "failed"]):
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


def _task_api() -> Any:
    """The class whose static methods ask Airflow about tasks and runs."""
    with needed_for("telling what has become of a task"):
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        RuntimeTaskInstance.get_task_states  # noqa: B018
    return RuntimeTaskInstance
