"""A job's figures as Airflow's own metrics, for StatsD or OpenTelemetry."""

from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING

from airflow_mpi_provider._airflow.compat import VERSION
from airflow_mpi_provider.job.stored.status import Outcome, State
from airflow_mpi_provider.job.stored.tracking import TaskKey

if TYPE_CHECKING or VERSION >= (3, 2):
    from airflow.sdk.observability.stats import Stats
else:
    from airflow.stats import Stats


def send_metrics(task: TaskKey, outcome: Outcome) -> None:
    tags = {
        "dag_id": task.dag_id,
        "task_id": task.task_id,
        "kind": outcome.job.kind,
        "state": outcome.state.value,
    }
    queued = 0.0
    for step, next_step in pairwise(outcome.timeline):
        if step.state in (State.QUEUED, State.STARTING):
            queued += next_step.at - step.at
    Stats.timing("mpi.queue_time", timedelta(seconds=queued), tags=tags)
    Stats.timing("mpi.run_time", timedelta(seconds=outcome.run_seconds), tags=tags)
    Stats.incr("mpi.restarts", outcome.restarts, tags=tags)
    Stats.incr("mpi.gpu_seconds", round(outcome.gpu_seconds), tags=tags)
    if outcome.goodput is not None:
        Stats.gauge("mpi.goodput", outcome.goodput, tags=tags)
    if usage := outcome.usage:
        Stats.incr("mpi.cpu_seconds", round(usage.cpu_seconds), tags=tags)
        Stats.gauge("mpi.stragglers", len(outcome.stragglers), tags=tags)
        gauges = {
            "mpi.peak_memory_bytes": usage.peak_memory_bytes,
            "mpi.gpu_utilization": usage.gpu_utilization,
            "mpi.peak_gpu_memory_bytes": usage.peak_gpu_memory_bytes,
        }
        for name, value in gauges.items():
            if value is not None:
                Stats.gauge(name, value, tags=tags)
