"""What all of a run's workers share, and what the run reports as left out."""

import json
import os
import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from sandbox.system import locked


def pytest_configure(config):
    """Keep the developer's own Airflow and cluster out of reach, before anything imports Airflow."""
    home = Path(tempfile.mkdtemp(prefix="airflow-mpi-tests-"))
    config.add_cleanup(partial(shutil.rmtree, home, ignore_errors=True))
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "KUBERNETES_SERVICE_"))]:
        del os.environ[name]
    os.environ.update(
        AIRFLOW_HOME=str(home),
        AIRFLOW__CORE__LOAD_EXAMPLES="False",
        AIRFLOW__MPI__MIN_DEFERRAL="0",  # dag.test() has no scheduler to wait for.
        AIRFLOW__MPI__LOCAL_VOLUMES=str(home / "volumes"),
        AWS_EC2_METADATA_DISABLED="true",
        KUBECONFIG=str(home / "no-kubeconfig"),
    )


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that is the same for all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def once(run_folder):
    """``once(name, compute)`` has one worker compute a JSON value, and gives it to all."""

    def remembered(name, compute):
        record = run_folder / f"{name}.json"
        with locked(run_folder / f"{name}.lock"):
            if not record.exists():
                record.write_text(json.dumps(compute()))
            return json.loads(record.read_text())

    return remembered


def leave_out(reason):
    """Skip a test that this machine cannot run. CI must run everything, so there it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason} With CI=true, that is a failure.", pytrace=False)
    pytest.skip(reason)


def pytest_terminal_summary(terminalreporter):
    files_by_reason = {}
    for report in terminalreporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        files_by_reason.setdefault(reason, Counter())[report.nodeid.partition("::")[0]] += 1
    if files_by_reason:
        terminalreporter.section("left out")
    for reason, files in files_by_reason.items():
        terminalreporter.line(reason)
        for file, count in sorted(files.items()):
            terminalreporter.line(f"  {count:4} in {file}")
