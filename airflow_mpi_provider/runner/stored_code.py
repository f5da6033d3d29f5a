"""Large code. It goes to a store before a job is created, and pods get it by a signed link, which expires."""

import asyncio
import time

from airflow_mpi_provider import _python
from airflow_mpi_provider.exceptions import ClusterError, InvalidJobError, TrainingJobError
from airflow_mpi_provider.job.spec.job import JobSpec
from airflow_mpi_provider.job.stored.status import Cause, State
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.kubernetes.render import code
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.reporter import Reporter

_OUTAGE_SECONDS = 120.0
_RETRY_SECONDS = 10.0
_USUAL_SECONDS = 600.0
"""Between renewals. A link ends with the credentials that have signed it, which may have 15 minutes left."""
_WHILE_NEEDED_SECONDS = 30.0
"""Between renewals while a pod has yet to get its code."""
_STORE_SECONDS = 15.0
"""The job is not judged while the store is asked."""
_STUCK_SECONDS = 150.0
"""A pod that has tried to get its code for this long will not get it without a new link."""


async def with_code_link(spec: JobSpec, attempt: Attempt, reporter: Reporter) -> Attempt:
    """Store the job's code if it is large, and return the attempt with a new link to that."""
    url = spec.stored_code
    if url is None:
        return attempt
    # A job that has run is worth more than a quick answer.
    deadline = time.monotonic() + (_OUTAGE_SECONDS if attempt.number else 0)
    while True:
        try:
            return attempt.model_copy(update={"code_link": await _stored(spec, url, reporter)})
        except ClusterError as error:
            if time.monotonic() >= deadline:
                raise
            reporter.warn(f"{error} Trying again.")
            await asyncio.sleep(_RETRY_SECONDS)


async def _stored(spec: JobSpec, url: str, reporter: Reporter) -> str:
    store = reporter.code_store
    if store is None:
        raise InvalidJobError("code.store: only a task or `airflow-mpi run` can reach object storage.")
    assert spec.code and spec.code.archive
    was_uploaded = await asyncio.to_thread(store.put, url, spec.code.archive)
    reporter.info(f"Uploaded the code to {url}." if was_uploaded else f"The code is in {url} already.")
    return await asyncio.to_thread(store.link, url)


class LinkRenewal:
    """Keeps the job's link valid, since a new pod may need it days after the job's start."""

    def __init__(self, backend: Backend, reporter: Reporter) -> None:
        self.due_at: float | None = None
        self.verdict: Verdict | None = None
        """Set if only a new attempt can give a pod its code."""
        self._backend = backend
        self._reporter = reporter
        self._tried_at = 0.0
        self._has_warned = False

    async def carry_out(self, snapshot: Snapshot) -> None:
        self.due_at = None
        url = snapshot.record.stored_code
        if url is None or snapshot.root is None:
            return
        waiting = [pod for pod in snapshot.pods if _lacks_code(pod)]
        pause = _WHILE_NEEDED_SECONDS if waiting else _USUAL_SECONDS
        self._tried_at = max(self._tried_at, snapshot.root.created_at)
        now = self._backend.now()
        if now >= self._tried_at + pause:
            self._tried_at = now
            try:
                await self._renew(snapshot, url)
            except (TrainingJobError, asyncio.TimeoutError) as error:
                self._note_failure(snapshot, waiting, str(error) or "The store did not answer.")
        self.due_at = now if self.verdict else self._tried_at + pause

    async def _renew(self, snapshot: Snapshot, url: str) -> None:
        if store := self._reporter.code_store:
            async with _python.timeout(_STORE_SECONDS):
                link = await asyncio.to_thread(store.link, url)
            await self._backend.set_code_link(snapshot.ref, link)

    def _note_failure(self, snapshot: Snapshot, waiting: list[Pod], reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._reporter.warn(f"Could not renew the link by which new pods get the code. {reason}")
        is_stuck = any(_seconds_fetching(pod, self._backend.now()) > _STUCK_SECONDS for pod in waiting)
        if is_stuck and not snapshot.record.unattended:
            self.verdict = Verdict(State.DISRUPTED, "a new pod cannot get the code", Cause.DISRUPTION)


def _lacks_code(pod: Pod) -> bool:
    has_code = any(each.name == code.CONTAINER and each.state == "terminated" for each in pod.init)
    return not (has_code or pod.gone or pod.finished or pod.deleted_at or pod.gated)


def _seconds_fetching(pod: Pod, now: float) -> float:
    started_at = next((each.started_at for each in pod.init if each.name == code.CONTAINER), None)
    return now - started_at if started_at else 0
