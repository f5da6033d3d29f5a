"""An operator's task as the `moves.Owner` of its job. Only the main thread may call Airflow."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from airflow_mpi_provider._airflow.compat import xcom
from airflow_mpi_provider._airflow.tasks.checkpoint_folders import Choice
from airflow_mpi_provider._airflow.tasks.loop_thread import LoopThread
from airflow_mpi_provider.job.backend_values import JobPlan, Log
from airflow_mpi_provider.job.spec.alternatives import Alternative
from airflow_mpi_provider.job.stored.status import Outcome, Whereabouts
from airflow_mpi_provider.job.stored.tracking import Attempt
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.connect import Backends


@dataclass(frozen=True)
class TaskOwner:
    loop: LoopThread
    info: Log
    backends: Backends
    had_job: bool
    """The task has had a job before, so its cluster exists, and an outage of that is waited out."""
    save_whereabouts: Callable[[Whereabouts], None]
    choose_folders: Callable[[Alternative, bool], Choice]
    show_manifest: Callable[[Alternative, str], None]
    note_end: Callable[[Outcome], None]

    async def backend(self, alternative: Alternative, *, may_have_job: bool) -> Backend:
        return await self.backends.of(alternative, retry_outages=self.had_job and may_have_job)

    async def store(self, whereabouts: Whereabouts) -> None:
        await self.loop.ask_main_thread(partial(self.save_whereabouts, whereabouts))

    async def with_folders(self, attempt: Attempt, alternative: Alternative, *, is_restart: bool) -> Attempt:
        if alternative.spec.checkpoints is None:
            return attempt
        choice = await self.loop.ask_main_thread(partial(self.choose_folders, alternative, is_restart))
        return attempt.model_copy(update={"checkpoints": choice.folder, "previous": choice.previous})

    def started(self, alternative: Alternative, plan: JobPlan) -> None:
        text = xcom.manifest_text(plan)
        for record in ("::group::Manifests", text, "::endgroup::"):
            self.info(record)
        self.loop.call_on_main_thread(partial(self.show_manifest, alternative, text))

    def ended(self, outcome: Outcome) -> None:
        self.loop.call_on_main_thread(partial(self.note_end, outcome))
