"""The records of a task instance's tries, for its page."""

from airflow.sdk import Context

from airflow_mpi_provider._airflow.compat import store, try_records
from airflow_mpi_provider._airflow.compat.task_state import task_key
from airflow_mpi_provider._airflow.compat.xcom import MAX_TRIES
from airflow_mpi_provider._airflow.tasks.identity import Identity
from airflow_mpi_provider.job.stored.status import EarlierTry


def keep(context: Context, identity: Identity | None, record: EarlierTry) -> Identity | None:
    """Store a try's record for the later tries. Returns the identity, which holds it before Airflow 3.3."""
    if not try_records.ARE_NEEDED:
        return identity
    if store.HAS_STATE_STORE:
        try_records.write_state(context, record)
        return identity
    if identity is None:
        return None
    others = [each for each in identity.tries if each.number != record.number]
    return identity.saved(context, tries=(*others, record)[-MAX_TRIES:])


def keep_stopped(context: Context, identity: Identity | None) -> Identity | None:
    """Like `keep`, for the records that tries which were stopped from outside have left."""
    if try_records.ARE_NEEDED:
        for record in try_records.take_stopped(task_key(context["ti"])):
            if record.number < context["ti"].try_number:
                identity = keep(context, identity, record)
    return identity


def earlier(context: Context, identity: Identity | None) -> list[EarlierTry]:
    """The records of the last tries before this one."""
    this_try = context["ti"].try_number
    numbers = range(max(1, this_try - MAX_TRIES), this_try)
    in_identity = {each.number: each for each in identity.tries} if identity else {}
    records = (try_records.read_state(context, number) or in_identity.get(number) for number in numbers)
    return [record for record in records if record]
