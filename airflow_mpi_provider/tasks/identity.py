"""Which job is this task instance's. Kept in Airflow's task state store before anything is created."""

from typing import Any, Literal

from airflow.sdk.execution_time.context import NEVER_EXPIRE

from airflow_mpi_provider.lifecycle.outcome import Outcome
from airflow_mpi_provider.spec.tracking import Stored, new_job_id

KEY = "airflow-mpi"


class JobLocation(Stored):
    """Where the attempts of a job are."""

    job_id: str
    kubernetes_conn_id: str | None = None
    namespace: str | None = None


class Identity(Stored):
    version: Literal[1] = 1
    max_tries: int
    """A retry leaves this as it is, and a clear raises it."""
    place: JobLocation
    abandoned: tuple[JobLocation, ...] = ()
    """Jobs from before a clear or a move, until they are known to be stopped."""
    spec_hash: str | None = None
    success: Outcome | None = None
    """Proof that outlasts the job object, in case the task fails after its job has succeeded."""

    @classmethod
    def load(cls, context: Any) -> "Identity | None":
        stored = context["task_state_store"].get(KEY)
        return cls.model_validate_json(stored) if stored else None

    @classmethod
    def claim(cls, context: Any, conn_id: str | None, namespace: str | None, spec_hash: str) -> "Identity":
        """The identity of this try: the last one's, unless the task was cleared since."""
        earlier, max_tries = cls.load(context), context["ti"].max_tries
        kept = earlier if earlier and earlier.max_tries == max_tries else None
        job_id = kept.place.job_id if kept else new_job_id()
        place = JobLocation(job_id=job_id, kubernetes_conn_id=conn_id, namespace=namespace)
        left = (*earlier.abandoned, earlier.place) if earlier else ()
        identity = cls(
            max_tries=max_tries,
            place=place,
            abandoned=tuple(each for each in left if each != place),
            spec_hash=spec_hash,
            success=kept.success if kept and kept.spec_hash == spec_hash else None,
        )
        return identity if identity == earlier else identity.saved(context)

    def saved(self, context: Any, **change: Any) -> "Identity":
        identity = self.model_copy(update=change)
        context["task_state_store"].set(KEY, identity.model_dump_json(), retention=NEVER_EXPIRE)
        return identity
