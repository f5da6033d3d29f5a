"""Fixtures that run jobs through the command line."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from tests.support.kube import wait_for

IMAGE = "airflow-mpi-demo:dev"


@dataclass(frozen=True)
class Finished:
    code: int
    out: str
    log: str
    """Standard error, which under ``--json`` has the job's output too."""

    @property
    def value(self):
        """What ``--json`` printed, or None if it printed nothing."""
        return json.loads(self.out) if self.out.strip() else None

    def __repr__(self):
        return f"<exit code {self.code}\n{self.log}\n{self.out}>"


class Running:
    """``airflow-mpi`` as a process of its own."""

    def __init__(self, arguments, kubeconfig, stem, **variables):
        self._out, self._log = stem.with_suffix(".out"), stem.with_suffix(".log")
        with self._out.open("wb") as out, self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [Path(sys.executable).with_name("airflow-mpi"), *arguments],
                env=os.environ | {"KUBECONFIG": str(kubeconfig)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.log, f"{text!r} in {self._log}")
        assert text in self.log, f"The command ended without printing {text!r}:\n{self.log}"

    def wait(self, timeout=300):
        return Finished(self.process.wait(timeout), self._out.read_text(), self.log)


@pytest.fixture
def job_file(tmp_path):
    """``job_file(params)`` writes a job file, by default of kind mpi with the demo image. A path is kept."""
    numbers = count()

    def write(job):
        if isinstance(job, Path):
            return job
        path = tmp_path / f"job-{next(numbers)}.json"
        path.write_text(json.dumps(job if "apiVersion" in job else {"kind": "mpi", "image": IMAGE} | job))
        return path

    return write


@pytest.fixture
def cli(route, monkeypatch):
    """``cli("ls", "--json")`` runs a command in this process, against the test's namespace."""
    from airflow_mpi_provider.cli.main import main

    monkeypatch.setenv("KUBECONFIG", str(route))

    def run(*arguments):
        out, log = io.StringIO(), io.StringIO()
        try:
            with redirect_stdout(out), redirect_stderr(log):
                code = main([str(each) for each in arguments])
        finally:
            # pytest shows this if the test fails or times out.
            print(log.getvalue()[-20_000:], out.getvalue()[-5_000:])
        return Finished(code, out.getvalue(), log.getvalue())

    return run


@pytest.fixture
def run_job(cli, job_file):
    def run(job, backend="native"):
        return cli("run", job_file(job), "--backend", backend, "--json")

    return run


@pytest.fixture
def start_job(route, job_file, tmp_path):
    """Like ``run_job``, but returns a ``Running`` at once. It is killed when the test ends."""
    started = []

    def start(job, backend="native"):
        arguments = ["run", job_file(job), "--backend", backend, "--json"]
        started.append(Running(arguments, route, tmp_path / f"run-{len(started)}"))
        return started[-1]

    yield start
    for running in started:
        running.process.kill()
        running.process.wait()
        print(running.log[-20_000:])
