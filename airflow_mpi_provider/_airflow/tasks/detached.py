"""Work on the cluster that must outlast the task's process.

Airflow follows SIGTERM with SIGKILL to the task's process group five seconds later, and logging in to a slow
cluster can take longer than that. So the work is done by a new process, outside that group.
"""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.backend.backend import KubernetesBackend, connected
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig

_SECONDS = 50
"""The process's whole life. It inherits the task's output, for which Airflow's supervisor waits a minute."""


def run_detached(config: ClusterConfig, work: Callable[[KubernetesBackend], Awaitable[None]]) -> bool:
    """Whether the work succeeded. It must be picklable, and must not call Airflow."""
    try:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
    except OSError:
        return False
    # The configuration may hold credentials, so it is not among the arguments.
    process.communicate(pickle.dumps((config, work)))
    return process.returncode == 0


if __name__ == "__main__":
    signal.alarm(_SECONDS)
    try:
        asyncio.run(connected(*pickle.load(sys.stdin.buffer)))
    except ClusterError:
        sys.exit(1)
