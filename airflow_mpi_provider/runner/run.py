"""A job from its start to its last outcome, for those who wait in the same process."""

from collections.abc import Callable

from airflow_mpi_provider.backends.base import Backend
from airflow_mpi_provider.lifecycle.outcome import Outcome
from airflow_mpi_provider.lifecycle.snapshot import JobRef
from airflow_mpi_provider.render.plan import Plan
from airflow_mpi_provider.runner.audience import Audience
from airflow_mpi_provider.runner.settle import settle
from airflow_mpi_provider.runner.start import start
from airflow_mpi_provider.runner.supervise import supervise
from airflow_mpi_provider.spec.jobs import JobSpec
from airflow_mpi_provider.spec.tracking import Attempt


async def run(
    backend: Backend,
    spec: JobSpec,
    attempt: Attempt,
    audience: Audience,
    *,
    deadline: float | None = None,
    started: Callable[[JobRef, Plan], None] = lambda *_: None,
    ended: Callable[[Outcome], None] = lambda _: None,
) -> Outcome:
    """Start, supervise and settle the job, and start it again after each disruption while restarts are left.

    :param ended: hears of each attempt's end before its clean-up begins.
    """
    outcome = None
    while outcome is None or outcome.will_restart:
        ref, plan = await start(backend, spec, attempt, audience, after=outcome)
        started(ref, plan)
        outcome = await supervise(backend, ref, audience, deadline=deadline)
        ended(outcome)
        outcome = await settle(backend, outcome)
    return outcome
