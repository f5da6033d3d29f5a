"""Telling a retry from a resumption.

Airflow 3.0 keeps the event that a task has resumed with, and resumes each retry with it again. Airflow 3.1
has stopped that by 3.1.8. Such a retry also keeps the XComs, so one of them names the try that deferred.
"""

from airflow.sdk import Context
from airflow.sdk.bases.xcom import BaseXCom

from airflow_mpi_provider._airflow.compat import VERSION
from airflow_mpi_provider._airflow.compat.task_state import task_key

_KEY = "mpi_deferred_try"
_RESUMES_RETRIES = VERSION < (3, 2)


def note_deferral(context: Context) -> None:
    if _RESUMES_RETRIES:
        ti = context["ti"]
        BaseXCom.set(_KEY, ti.try_number, **task_key(ti).model_dump())


def deferred_by_earlier_try(context: Context) -> bool:
    if not _RESUMES_RETRIES:
        return False
    ti = context["ti"]
    return BaseXCom.get_one(key=_KEY, **task_key(ti).model_dump()) not in (None, ti.try_number)
