"""What the log says of a job's usage."""

from airflow_mpi_provider.agent import units
from airflow_mpi_provider.agent.measures import Usage
from airflow_mpi_provider.job.stored.tracking import Requests

_SMALL_SHARE = 0.25
# Less than these is not worth changing a task for.
_UNUSED_CPUS = 0.5
_UNUSED_MEMORY_BYTES = 512 * 2**20


def unused_requests(usage: Usage | None, requests: Requests, gpus: int) -> str | None:
    """One line, if the job has used a small part of what it has asked for."""
    if usage is None or not usage.seconds:
        return None
    parts = []
    cpus = usage.cpu_seconds / usage.seconds
    if _is_small(cpus, requests.cpus, _UNUSED_CPUS):
        parts.append(f"{cpus:.2f} of its {requests.cpus:g} CPUs on average")
    memory = usage.peak_memory_bytes
    if memory and _is_small(memory, requests.memory_bytes, _UNUSED_MEMORY_BYTES):
        parts.append(f"at most {units.size(memory)} of a pod's {units.size(requests.memory_bytes)} of memory")
    utilization = usage.gpu_utilization
    if gpus and utilization is not None and utilization < 100 * _SMALL_SHARE:
        parts.append(f"{utilization:.0f}% of its GPUs' time")
    if not parts:
        return None
    return f"The job used a small part of what it asked for: {'; '.join(parts)}."


def _is_small(used: float, requested: float, least_unused: float) -> bool:
    return used < _SMALL_SHARE * requested and requested - used >= least_unused
