"""Exactly the promised pods remain, and nothing runs on for a job that nobody will come back for."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from airflow_mpi_provider.job.stored import tracking
from tests.support.kube import wait_for
from tests.support.matrix import usually


def remaining(kube):
    return sorted((pod["metadata"]["labels"][tracking.ROLE], pod["status"]["phase"]) for pod in kube.pods())


@pytest.mark.parametrize(
    ("policy", "code"),
    usually([("All", 3), ("Running", 3), ("None", 0)], list(product(("All", "Running", "None"), (0, 3)))),
)
def test_exactly_the_promised_pods_remain_and_the_log_was_read_first(run_job, kube, backend, policy, code):
    finished = run_job({"command": f"echo last words; exit {code}", "clean_pod_policy": policy}, backend)
    assert finished.code == (1 if code else 0), finished
    assert "last words" in finished.log
    assert ("exit code 3" in finished.log) == bool(code)
    launcher = ("launcher", "Failed" if code else "Succeeded")
    promised = {"All": [], "Running": [launcher], "None": [launcher, ("worker", "Running")]}[policy]
    # A pod's phase lags behind its exit, and after a short program it may still be Pending.
    for phase in ("Pending", "Running"):
        kube.wait_for_no_pods("launcher", phase)
    assert remaining(kube) == promised


@pytest.mark.parametrize("code", usually([1], [0, 1]))
def test_workers_stop_when_the_launcher_ends_while_nobody_watches(run_job, kube, backend, code):
    submitted = run_job({"command": f"exit {code}", "wait": False}, backend)
    assert (submitted.code, submitted.value["state"]) == (0, "Starting")
    kube.wait_for_pods(role="launcher", phase="Failed" if code else "Succeeded")
    kube.wait_for_no_pods("worker", "Running")
    assert len(kube.pods("launcher")) == 1


def test_ctrl_c_stops_the_job_and_a_terminal_shows_progress(job_file, kube, kubeconfig):
    path = job_file({"command": """echo '::metric::{"loss": 0.25}'; sleep 600""", "backend": "native"})
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows(pattern):
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return re.search(pattern, shown)

    with subprocess.Popen(
        [Path(sys.executable).with_name("airflow-mpi"), "run", path],
        env=os.environ | {"KUBECONFIG": str(kubeconfig), "TERM": "xterm", "COLUMNS": "120"},
        stdout=terminal,
        stderr=terminal,
    ) as process:
        try:
            wait_for(lambda: shows(rb"Running +2/2 pods +loss 0\.25"), "the line of progress")
            process.send_signal(signal.SIGINT)
            wait_for(lambda: shows(rb"Stopped the job"), "the job to be stopped")
            assert process.wait(60) == 130
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)
    kube.wait_for_no_pods()
    wait_for(lambda: not any(kube.list(plural, tracking.JOB) for plural in ("jobs", "secrets", "services")))


def test_the_cluster_removes_a_native_job_once_keep_is_over(run_job, kube):
    assert run_job({"command": "true", "time_limits": {"keep": 0}}).value["state"] == "Succeeded"
    wait_for(lambda: not any(kube.list(plural, tracking.JOB) for plural in ("jobs", "secrets", "configmaps")))
