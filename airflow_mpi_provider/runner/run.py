"""A job from its start to its last outcome. Tasks and the terminal make every start and restart here."""

from collections.abc import Awaitable, Callable

from airflow_mpi_provider.job.backend_values import JobPlan
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.status import Outcome, Status
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.finalize import finalize
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.runner.supervise import supervise


async def run(
    backend: Backend,
    spec: JobSpec,
    attempt: Attempt,
    reporter: Reporter,
    *,
    after: Outcome | None = None,
    wait: bool = True,
    deadline: float | None = None,
    started: Callable[[JobPlan], Awaitable[None]] | None = None,
    ended: Callable[[Outcome], None] = lambda _: None,
) -> Status:
    """Start, supervise and finalize the job, and restart it after each disruption while restarts are left.

    An attempt that moves on to another alternative is returned as it is, without being finalized.

    :param after: the outcome of an attempt that another process has waited for.
    :param wait: if False, return once an attempt has started, with a status that is not an `Outcome`.
    :param started: called when an attempt has been created or adopted.
    :param ended: called when an attempt has ended, before its clean-up begins.
    """
    outcome = after
    while outcome is None or outcome.will_restart:
        ref, plan = await start(backend, spec, attempt, reporter, after=outcome)
        if started:
            await started(plan)
        if not wait:
            return Status.submitted(ref, plan.record)
        outcome = await supervise(backend, ref, reporter, deadline=deadline)
        ended(outcome)
        if not outcome.moves_on:
            outcome = await finalize(backend, outcome)
        if outcome.moves_on:
            break
    return outcome
