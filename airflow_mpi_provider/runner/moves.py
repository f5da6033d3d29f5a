"""A job through its task's alternatives.

The job is in one place at a time. That place is stored before anything is created there, and is given up
only when nothing of the job runs there any more. So whoever finds the stored `Whereabouts` after a crash
has one cluster to look at, and a cluster that never had the job need not be reachable.
"""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from airflow_mpi_provider import _python
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError
from airflow_mpi_provider.job.backend_values import JobPlan
from airflow_mpi_provider.job.spec.alternatives import Alternative
from airflow_mpi_provider.job.spec.problems import Problem, below, invalid
from airflow_mpi_provider.job.stored.status import Outcome, State, Status, Whereabouts
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.finalize import finalize
from airflow_mpi_provider.runner.reporter import Reporter
from airflow_mpi_provider.runner.run import run
from airflow_mpi_provider.runner.start import earlier_outcome, stop_replaced

_CHECK_SECONDS = 15.0
"""How long a cluster that has nothing of the job may take to answer, before it is passed over."""
_MAX_REASON = 500


class Owner(Protocol):
    """The task, or the command, whose job this is."""

    async def backend(self, alternative: Alternative, *, may_have_job: bool) -> Backend: ...

    async def store(self, whereabouts: Whereabouts) -> None:
        """Return once a later try, and whatever stops the job, would find this."""

    async def with_folders(self, attempt: Attempt, alternative: Alternative, *, is_restart: bool) -> Attempt:
        """The attempt with the folders of this alternative's ``checkpoints``."""

    def started(self, alternative: Alternative, plan: JobPlan) -> None:
        """An attempt has been created or adopted."""

    def ended(self, outcome: Outcome) -> None:
        """An attempt has ended, and its clean-up is about to begin."""


def first_whereabouts(alternatives: Sequence[Alternative]) -> Whereabouts:
    """Of a new job. With one alternative, nothing is gained by storing that it does not exist yet."""
    return Whereabouts(may_exist=len(alternatives) == 1 and not alternatives[0].spec.is_local)


class Moves:
    def __init__(
        self,
        alternatives: Sequence[Alternative],
        whereabouts: Whereabouts,
        attempt: Attempt,
        owner: Owner,
        reporter: Reporter,
    ) -> None:
        """:param attempt: what the attempts of all alternatives have in common."""
        self._alternatives = alternatives
        self._whereabouts = whereabouts
        self._attempt = attempt
        self._owner = owner
        self._reporter = reporter

    async def run(self, *, after: Outcome | None = None, wait: bool, deadline: float | None = None) -> Status:
        """Like `run.run`, and tries the next alternative whenever one has no capacity."""
        if len(self._alternatives) == 1:
            return await self._run_here(after, wait=wait, deadline=deadline)
        after = after or await self._pick_up()
        while True:
            if after and after.moves_on and after.alternative == self._current.number and self._can_move:
                await self._leave(after)
            if not self._whereabouts.may_exist:
                await self._enter()
            status = await self._run_here(self._whereabouts.move or after, wait=wait, deadline=deadline)
            if not (isinstance(status, Outcome) and status.moves_on):
                return status
            # The task may have been edited since the attempt was made.
            after = status.model_copy(update={"alternative": self._current.number})

    @property
    def _current(self) -> Alternative:
        return self._alternatives[self._whereabouts.alternative]

    @property
    def _can_move(self) -> bool:
        return self._current is not self._alternatives[-1]

    async def _store(self, **change: object) -> None:
        await self._replace(self._whereabouts.model_copy(update=change))

    async def _replace(self, whereabouts: Whereabouts) -> None:
        if whereabouts != self._whereabouts:
            await self._owner.store(whereabouts)
            self._whereabouts = whereabouts

    def _attempt_of(self, alternative: Alternative) -> Attempt:
        known = self._attempt.from_airflow
        own = {
            "alternative": alternative.number,
            "can_move": alternative is not self._alternatives[-1],
            "moves": self._whereabouts.moves,
            "from_airflow": {name: known[name] for name in alternative.spec.from_airflow if name in known},
        }
        return self._attempt.model_copy(update=own)

    async def _run_here(self, after: Outcome | None, *, wait: bool, deadline: float | None) -> Status:
        alternative = self._current
        backend = await self._owner.backend(alternative, may_have_job=self._whereabouts.may_exist)
        attempt = self._attempt_of(alternative)
        # An attempt without checkpoints has not chosen a folder that this one would have to keep.
        is_restart = after is not None and not (after.moves_on and after.checkpoints is None)
        attempt = await self._owner.with_folders(attempt, alternative, is_restart=is_restart)

        async def started(plan: JobPlan) -> None:
            self._owner.started(alternative, plan)
            await self._store(move=None)

        return await run(
            backend,
            alternative.spec,
            attempt,
            self._reporter,
            after=after,
            # A local job ends with this process.
            wait=wait or alternative.spec.is_local,
            deadline=deadline,
            started=started,
            ended=self._owner.ended,
        )

    async def _pick_up(self) -> Outcome | None:
        """Find out how far an earlier try has got. Returns the outcome that the next attempt follows."""
        if self._whereabouts.move:
            return self._whereabouts.move
        if self._whereabouts.may_exist:
            alternative = self._current
            backend = await self._owner.backend(alternative, may_have_job=True)
            found = await backend.find(self._attempt.job_id, alternative.spec.namespace)
            snapshot = await backend.read(found[-1]) if found else None
            if snapshot and snapshot.root and not snapshot.root.deleting:
                outcome = await earlier_outcome(backend, snapshot, self._reporter)
                if outcome is None or outcome.state is State.SUCCEEDED:
                    return None
                if outcome.will_restart:
                    return outcome.model_copy(update={"alternative": alternative.number})
            await self._vacate(backend)
        # No attempt is left to go on with, so a new one begins with the task's own parameters.
        await self._replace(Whereabouts(may_exist=False))
        await self._check_the_others()
        return None

    async def _vacate(self, backend: Backend, lost_nodes: Sequence[str] = ()) -> None:
        spec = self._current.spec
        await stop_replaced(
            backend, spec, self._attempt.job_id, spec.namespace, self._reporter.info, lost_nodes
        )

    async def _leave(self, outcome: Outcome) -> None:
        left = self._current
        await self._store(move=outcome)
        backend = await self._owner.backend(left, may_have_job=True)
        await finalize(backend, outcome)
        await self._vacate(backend, outcome.nodes_not_to_wait_for)
        await self._move_on(f"With {left.title}, {outcome.reason.rstrip('.')}.")

    async def _move_on(self, reason: str) -> None:
        left = self._current
        following = self._alternatives[left.number + 1]
        move = self._whereabouts.move
        if move and following.kubernetes_conn_id != left.kubernetes_conn_id:
            # Another cluster may have a sound node of the same name.
            move = move.model_copy(update={"avoid_nodes": (), "lost_nodes": ()})
        moves = (*self._whereabouts.moves, reason[:_MAX_REASON])
        await self._store(alternative=following.number, may_exist=False, move=move, moves=moves)
        self._reporter.info(f"Moving on to {following.title}. {reason}")

    async def _enter(self) -> None:
        """Go to the first alternative, from the current one on, whose cluster would take the job."""
        while True:
            try:
                await self._check(self._current, _CHECK_SECONDS if self._can_move else None)
            except ClusterError as error:
                if self._can_move:
                    await self._move_on(f"With {self._current.title}, the cluster cannot be used. {error}")
                    continue
                reasons = " ".join(self._whereabouts.moves)
                await self._replace(Whereabouts(may_exist=False))
                raise ClusterError(f"The last alternative cannot be used. {error} {reasons}") from None
            await self._store(may_exist=not self._current.spec.is_local)
            return

    async def _check(self, alternative: Alternative, seconds: float | None) -> None:
        backend = await self._owner.backend(alternative, may_have_job=False)
        try:
            async with _python.timeout(seconds):
                await backend.try_out(
                    await backend.plan(alternative.spec, self._attempt_of(alternative), Reporter().info)
                )
        except asyncio.TimeoutError:
            raise ClusterError(f"It has not answered in {seconds:.0f} s.") from None

    async def _check_the_others(self) -> None:
        """A mistake in any alternative fails the task now. A cluster's state may change before its turn."""

        async def problems_of(alternative: Alternative) -> list[Problem]:
            try:
                await self._check(alternative, _CHECK_SECONDS)
            except InvalidJobError as error:
                return below(f"alternatives[{alternative.number - 1}]", error)
            except ClusterError as error:
                self._reporter.warn(f"At present the cluster of {alternative.title} cannot be used. {error}")
            return []

        results = await asyncio.gather(*map(problems_of, self._alternatives[1:]))
        if found := [problem for problems in results for problem in problems]:
            raise invalid(found)
