"""Which job belongs to this task instance. It is stored in Airflow before anything is created."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from airflow.sdk import Context

from airflow_mpi_provider._airflow.compat import store, try_records
from airflow_mpi_provider._airflow.compat.task_state import task_key
from airflow_mpi_provider.job.spec import digest
from airflow_mpi_provider.job.spec.alternatives import DEFAULT_CONNECTION, Alternative, ParsedTask
from airflow_mpi_provider.job.spec.job import TaskOptions
from airflow_mpi_provider.job.spec.stored_digest import is_unchanged
from airflow_mpi_provider.job.stored.status import EarlierTry, Outcome, Whereabouts
from airflow_mpi_provider.job.stored.tracking import Stored, TaskKey, new_job_id
from airflow_mpi_provider.runner.moves import first_whereabouts

log = logging.getLogger(__name__)


class JobLocation(Stored):
    """Where the attempts of a job are."""

    job_id: str
    kubernetes_conn_id: str | None = None
    namespace: str | None = None

    @classmethod
    def of(cls, job_id: str, alternative: Alternative) -> "JobLocation":
        conn_id = alternative.kubernetes_conn_id
        return cls(job_id=job_id, kubernetes_conn_id=conn_id, namespace=alternative.spec.namespace)

    def is_that_of(self, alternative: Alternative) -> bool:
        conn_ids = {
            each or DEFAULT_CONNECTION for each in (self.kubernetes_conn_id, alternative.kubernetes_conn_id)
        }
        return len(conn_ids) == 1 and self.namespace == alternative.spec.namespace


class Try(Stored):
    """One try of the task, through all of its deferrals."""

    id: str
    number: int
    started_at: float
    """Before Airflow 3.2.2, a task's ``start_date`` is that of its last resumption."""
    clear_number: int = 0
    """The DAG run's clear number, which goes up when any of its tasks is cleared."""

    @classmethod
    def of(cls, context: Context) -> "Try":
        ti = context["ti"]
        return cls(
            id=str(ti.id),
            number=ti.try_number,
            started_at=ti.start_date.timestamp(),
            clear_number=context["dag_run"].clear_number,
        )


class Identity(Stored):
    version: Literal[1] = 1
    max_tries: int
    """The task instance's ``max_tries``. A retry leaves it as it is, and a clear sets it again."""
    last_try: Try | None = None
    place: JobLocation
    whereabouts: Whereabouts = Whereabouts()
    """``place`` and ``spec_hash`` are those of its alternative."""
    has_alternatives: bool = False
    abandoned: tuple[JobLocation, ...] = ()
    """Jobs from before a clear or an edit of the task, until they are known to be stopped."""
    stops_with_task: bool = False
    """The last try had neither ``wait=False`` nor ``delete_on_kill=False``. False also means "not known"."""
    is_copy: bool = False
    """It is the Variable's short copy of the identity in the task state store."""
    spec_hash: str | None = None
    digest_rule: int = 1
    success: Outcome | None = None
    """Proof that outlasts the job object, in case the task fails after its job has succeeded."""
    secret_sources: tuple[str, ...] = ()
    """The connections and Variables whose secrets the job may have reported, by their names."""
    tries: tuple[EarlierTry, ...] = ()
    """The records of earlier tries, for the page, before Airflow 3.3 or from 0.2.0."""

    @classmethod
    def load(cls, context: Context) -> "Identity | None":
        if stored := store.read_state(context):
            return cls.model_validate_json(stored)
        return cls.from_variable(task_key(context["ti"]))

    @classmethod
    def from_variable(cls, task: TaskKey) -> "Identity | None":
        stored = store.read_variable(task)
        return cls.model_validate_json(stored) if stored else None

    @classmethod
    def claim(
        cls,
        context: Context,
        earlier: "Identity | None",
        task: ParsedTask,
        secret_sources: Sequence[str] = (),
    ) -> "Identity":
        """The identity of this try: the last one's, unless the task was cleared since."""
        if earlier and not earlier._was_cleared(context):
            job_id = earlier.place.job_id
            success = earlier._success_of(task)
            whereabouts = earlier._whereabouts_in(task)
        else:
            job_id = new_job_id()
            success = None
            whereabouts = first_whereabouts(task.alternatives)
        alternative = task.alternatives[whereabouts.alternative]
        # A first try finds an identity only if a deleted DAG run of the same id has left it.
        tries = earlier.tries if earlier and context["ti"].try_number > 1 else ()
        identity = cls(
            max_tries=context["ti"].max_tries,
            last_try=Try.of(context),
            place=JobLocation.of(job_id, alternative),
            whereabouts=whereabouts,
            has_alternatives=len(task.alternatives) > 1,
            abandoned=earlier._left_by(job_id, alternative) if earlier else (),
            stops_with_task=_stops_with_task(task.options),
            spec_hash=alternative.spec.digest(),
            digest_rule=digest.RULE,
            success=success,
            secret_sources=tuple(secret_sources),
            tries=tries,
        )
        return identity.saved(context)

    def _is_unchanged(self, alternative: Alternative) -> bool:
        return is_unchanged(alternative.spec, self.spec_hash, self.digest_rule)

    def _success_of(self, task: ParsedTask) -> Outcome | None:
        return self.success if self.success and any(map(self._is_unchanged, task.alternatives)) else None

    def _whereabouts_in(self, task: ParsedTask) -> Whereabouts:
        """The job's whereabouts among the task's alternatives, which may have been edited."""
        candidates = [each for each in task.alternatives if self.place.is_that_of(each)]
        if not candidates or len(task.alternatives) == 1:
            return first_whereabouts(task.alternatives)
        number = self.whereabouts.alternative
        alternative = max(candidates, key=lambda each: (self._is_unchanged(each), each.number == number))
        return self.whereabouts.model_copy(update={"alternative": alternative.number})

    def _left_by(self, job_id: str, alternative: Alternative) -> tuple[JobLocation, ...]:
        """The places in which something may run, other than that of this job and alternative."""
        places = (*self.abandoned, self.place) if self.whereabouts.may_exist else self.abandoned
        return tuple(each for each in places if each.job_id != job_id or not each.is_that_of(alternative))

    def for_restart(self, context: Context, task: ParsedTask, secret_sources: Sequence[str]) -> "Identity":
        """A restart runs the task as it is now, which may have been edited while it was deferred."""
        whereabouts = self._whereabouts_in(task)
        change = {
            "abandoned": self._left_by(self.place.job_id, task.alternatives[whereabouts.alternative]),
            "stops_with_task": _stops_with_task(task.options),
            "secret_sources": tuple(dict.fromkeys((*self.secret_sources, *secret_sources))),
        }
        return self.model_copy(update=change).moved(context, task, whereabouts)

    def moved(self, context: Context, task: ParsedTask, whereabouts: Whereabouts) -> "Identity":
        alternative = task.alternatives[whereabouts.alternative]
        if whereabouts.move:
            whereabouts = whereabouts.model_copy(update={"move": try_records.shortened(whereabouts.move)})
        return self.saved(
            context,
            place=JobLocation.of(self.place.job_id, alternative),
            whereabouts=whereabouts,
            spec_hash=alternative.spec.digest(),
            digest_rule=digest.RULE,
        )

    def holds(self, job_id: str) -> bool:
        return any(each.job_id == job_id for each in (self.place, *self.abandoned))

    def _was_cleared(self, context: Context) -> bool:
        if self.is_copy:
            return True  # Airflow has emptied the state store, or has replaced the task instance.
        now = Try.of(context)
        last = self.last_try
        if last and last.id != now.id and last.number >= now.number:
            return True  # The Variable has outlived a deleted DAG run of the same id.
        if context["ti"].max_tries != self.max_tries:
            return True
        # A clear sets max_tries to the tries so far plus retries. If retries was lowered, that can be the
        # same number as before.
        tries_so_far = last.number if last else now.number - 1
        last_clear_number = last.clear_number if last else 0
        run_was_cleared = now.clear_number > last_clear_number
        retries = context["task"].retries or 0
        return run_was_cleared and self.max_tries >= tries_so_far + retries

    def saved(self, context: Context, **change: Any) -> "Identity":
        identity = self.model_copy(update=change | {"is_copy": False})
        task = task_key(context["ti"])
        if store.HAS_STATE_STORE:
            store.write_state(context, identity.model_dump_json())
            identity._copy_to_variable(task)
        else:
            store.write_variable(task, identity.model_dump_json())
        return identity

    def _copy_to_variable(self, task: TaskKey) -> None:
        """The task's other runs and the try after a clear read the copy. This try does not need it."""
        whereabouts = Whereabouts(may_exist=self.whereabouts.may_exist)
        copy = self.model_copy(
            update={"is_copy": True, "success": None, "tries": (), "whereabouts": whereabouts}
        )
        try:
            store.write_variable(task, copy.model_dump_json())
        except Exception as error:
            log.warning("A later run of this task may be unable to stop its job. %s", error)


def _stops_with_task(options: TaskOptions) -> bool:
    return options.wait and options.delete_on_kill
