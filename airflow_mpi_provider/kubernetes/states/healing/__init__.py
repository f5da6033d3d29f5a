"""A job whose agent restarts its ranks in place: which pods still count, and what is left for us to do."""

from airflow_mpi_provider.kubernetes.states.healing.budget import after_last_save, is_counted
from airflow_mpi_provider.kubernetes.states.healing.current_pods import current
from airflow_mpi_provider.kubernetes.states.healing.idle_time import idle_seconds, silent_since
from airflow_mpi_provider.kubernetes.states.healing.leads import handover_due
from airflow_mpi_provider.kubernetes.states.healing.new_attempt import (
    is_restarted,
    returning_to_avoided_nodes,
    verdict,
)
from airflow_mpi_provider.kubernetes.states.healing.parallelism import wanted_parallelism
from airflow_mpi_provider.kubernetes.states.healing.replacement import (
    next_replacement,
    to_replace,
    unscheduled,
)
from airflow_mpi_provider.kubernetes.states.healing.room_for_lead import room_due

__all__ = [
    "after_last_save",
    "current",
    "handover_due",
    "idle_seconds",
    "is_counted",
    "is_restarted",
    "next_replacement",
    "returning_to_avoided_nodes",
    "room_due",
    "silent_since",
    "to_replace",
    "unscheduled",
    "verdict",
    "wanted_parallelism",
]
