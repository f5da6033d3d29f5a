"""``airflow-mpi`` with its output in a pipe whose reader leaves, as in ``airflow-mpi … | head``."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.jobs import Finished


def read_until(text, arguments, kubeconfig, *, with_stderr=False):
    """Close the pipe after the first line with this text, and wait for the command to end."""
    with subprocess.Popen(
        [Path(sys.executable).with_name("airflow-mpi"), *arguments],
        env=os.environ | {"KUBECONFIG": str(kubeconfig)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if with_stderr else subprocess.PIPE,
        text=True,
    ) as process:
        try:
            line = next((line for line in process.stdout if text in line), "")
            process.stdout.close()
            log = "" if with_stderr else process.stderr.read()
            return Finished(process.wait(), line, log)
        finally:
            process.kill()
