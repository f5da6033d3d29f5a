"""The causes that we recognise, and what to try for each. Within a table the first match wins.

Patterns repeat nothing without a bound, so that no output can make them slow.
"""

from airflow_mpi_provider.runner.report.known_errors import data, gpu, host, network, program
from airflow_mpi_provider.runner.report.known_errors.advice import (
    ABORT_ON_EXCEPTION,
    CAUSE_ADVICE,
    CRASH,
    KILLED_WITHOUT_LIMIT,
    MORE_MEMORY,
    RENDEZVOUS,
    SAME_COLLECTIVES,
    SIGNAL_ADVICE,
    UNKNOWN,
)
from airflow_mpi_provider.runner.report.known_errors.cluster import CLUSTER
from airflow_mpi_provider.runner.report.known_errors.gpu import FAULTY_GPU
from airflow_mpi_provider.runner.report.known_errors.launch import LAUNCH
from airflow_mpi_provider.runner.report.known_errors.matching import KnownError, match_known

__all__ = [
    "ABORT_ON_EXCEPTION",
    "CAUSE_ADVICE",
    "CLUSTER",
    "CRASH",
    "FAULTY_GPU",
    "KILLED_WITHOUT_LIMIT",
    "LAUNCH",
    "MORE_MEMORY",
    "NATIVE",
    "PROGRAM",
    "RENDEZVOUS",
    "SAME_COLLECTIVES",
    "SIGNAL_ADVICE",
    "UNKNOWN",
    "KnownError",
    "match_known",
]

PROGRAM = (
    *gpu.HARDWARE,
    *program.START,
    *network.RDMA_MEMORY,
    *gpu.MEMORY,
    *gpu.SETUP,
    *gpu.KERNELS,
    *host.SHARED_MEMORY,
    *host.LIMITS,
    *data.LOADER,
    *program.TRAINING,
    *network.FABRIC,
    *network.CONNECTIONS,
    *network.WAITS,
    *network.GENERAL,
    *gpu.GENERAL,
    *host.MEMORY,
    *data.CHECKPOINTS,
    *host.DISKS,
    *host.SOFTWARE,
    *network.LAST,
)
"""Looked for in the last output of whatever failed.

Libraries wrap each other's errors, so a cause comes before the more general errors that it brings about.
"""

NATIVE = tuple(error for error in PROGRAM if error.explains_crash)
"""Looked for when a process has died of SIGSEGV, SIGBUS, SIGILL or SIGFPE."""
