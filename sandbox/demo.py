"""``python -m sandbox.demo``: run ``dags/mpi_train.py`` under a real Airflow, and show its output."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sandbox.__main__ import main as sandbox
from sandbox.airflow import Airflow
from sandbox.airflow_api import FINISHED, Run, message
from sandbox.errors import SandboxError
from sandbox.layout import CHECKOUT, KUBECONFIG
from sandbox.requirements import OWN_CLUSTER_ADVICE, unavailable_reason

_DAG = "mpi_train"
_TASKS = ("train", "report")
_EPOCHS = 8
"""Each prints a line, and the whole output is to fit on one screen."""

Record = dict[str, Any]


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 if the DAG run succeeded."""
    options = _parser().parse_args(argv)
    try:
        kubeconfig = None if options.local else options.kubeconfig or _sandbox_kubeconfig()
        with ExitStack() as stack:
            print("Starting Airflow's API server, scheduler, DAG processor and triggerer.", flush=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="airflow-mpi-demo-"))
            airflow = stack.enter_context(_airflow(Path(folder), kubeconfig))
            print(f"Running dags/{_DAG}.py.\n", flush=True)
            run = airflow.api.trigger(_DAG, {"epochs": _EPOCHS})
            state = follow(airflow, run)
            print(f"\nThe DAG run ended: {state}.")
            if options.stay:
                print(f"See {airflow.url}/dags/{_DAG}/runs/{run.run_id}/tasks/{_TASKS[0]}")
                print(f"Log in as admin with {airflow.passwords['admin']}. Ctrl-C stops Airflow.", flush=True)
                signal.pause()
            return 0 if state == "success" else 1
    except SandboxError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def follow(airflow: Airflow, run: Run) -> str:
    """Print what the run's tasks log, as they log it, and return the run's last state."""
    shown: set[tuple[str, str]] = set()
    while True:
        airflow.check()
        state = run.state()
        for task_id in _TASKS:
            for record in outside_groups(run.task(task_id).records()):
                entry = (record["timestamp"], message(record))
                if entry not in shown:
                    shown.add(entry)
                    print(f"[{task_id}] {message(record)}", flush=True)
        if state in FINISHED:
            return state
        time.sleep(0.5)


def outside_groups(records: Iterable[Record]) -> Iterator[Record]:
    """Without the groups that Airflow's log view shows folded, such as the job's manifests."""
    folded = False
    for record in filter(_tells_of_the_job, records):
        if message(record).startswith("::group::"):
            folded = True
        elif message(record).startswith("::endgroup::"):
            folded = False
        elif not folded or "error_detail" in record:
            yield record


def _tells_of_the_job(record: Record) -> bool:
    logger = record.get("logger", "")
    return "airflow_mpi_provider" in logger or logger == "task.stdout" or "error_detail" in record


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sandbox.demo", description=f"Run dags/{_DAG}.py.")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--kubeconfig", type=Path, help="use this cluster, which must have the demo image")
    place.add_argument("--local", action="store_true", help="use processes on this machine, and no cluster")
    parser.add_argument("--stay", action="store_true", help="leave Airflow running, to look at its pages")
    return parser


def _sandbox_kubeconfig() -> Path | None:
    if reason := unavailable_reason():
        print(f"The sandbox cannot run here: {reason}.\n\n{OWN_CLUSTER_ADVICE}")
        print("Then run `.venv/bin/python -m sandbox.demo --kubeconfig ~/.kube/config`.\n")
        print("This time the ranks run as processes on this machine, with `[mpi] backend = local`.\n")
        return None
    if sandbox(["up"]):
        raise SandboxError("`.venv/bin/python -m sandbox.demo --local` runs the demo without a cluster.")
    return KUBECONFIG


def _airflow(folder: Path, kubeconfig: Path | None) -> Airflow:
    if kubeconfig is None:
        airflow = Airflow(folder, settings={"mpi.backend": "local"})
    else:
        extra = {"kube_config_path": str(kubeconfig.expanduser().resolve())}
        airflow = Airflow(
            folder, connections={"kubernetes_default": extra}, settings={"mpi.min_deferral": 10}
        )
    # Only this DAG, so that none of the time goes into parsing the other examples.
    shutil.copytree(CHECKOUT / "dags/programs", airflow.dags / "programs")
    for name in (".airflowignore", f"{_DAG}.py"):
        shutil.copy(CHECKOUT / "dags" / name, airflow.dags)
    return airflow


if __name__ == "__main__":
    sys.exit(main())
