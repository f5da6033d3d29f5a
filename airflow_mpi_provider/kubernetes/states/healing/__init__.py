"""A job whose agent restarts its ranks in place: which pods still count, and what is left for us to do."""

from airflow_mpi_provider.kubernetes.states.healing.current_pods import current
from airflow_mpi_provider.kubernetes.states.healing.idle_time import idle_seconds, silent_since
from airflow_mpi_provider.kubernetes.states.healing.new_attempt import is_restarted, verdict
from airflow_mpi_provider.kubernetes.states.healing.replacement import next_replacement, to_replace

__all__ = [
    "current",
    "idle_seconds",
    "is_restarted",
    "next_replacement",
    "silent_since",
    "to_replace",
    "verdict",
]
