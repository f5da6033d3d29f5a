"""Work on the cluster that must outlast the task's process.

Airflow follows SIGTERM with SIGKILL to the task's process group five seconds later, and logging in to a slow
cluster can take longer than that. So the work is done by a new process, outside that group.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.client.credentials import ClusterConfig
from airflow_mpi_provider.runner.backend import Cluster
from airflow_mpi_provider.runner.connect import with_cluster

_MAX_SECONDS = 50
"""How long the process may run. It inherits the task's output, for which Airflow waits a minute."""


def run_detached(
    config: ClusterConfig, work: Callable[[Cluster], Awaitable[None]], meanwhile: Callable[[], None]
) -> bool:
    """Whether the work succeeded. It must be picklable, and must not call Airflow.

    :param meanwhile: is called in this process, as soon as the other one no longer depends on it.
    """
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
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(pickle.dumps((config, work)))
    meanwhile()
    return process.wait() == 0


if __name__ == "__main__":
    signal.alarm(_MAX_SECONDS)
    given_config, given_work = pickle.load(sys.stdin.buffer)
    try:
        asyncio.run(with_cluster(given_config, given_work))
    except ClusterError:
        sys.exit(1)
