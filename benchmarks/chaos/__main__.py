"""``python -m benchmarks.chaos --jobs N --seed S``: exits with 0 only if all four counts are 0."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from pathlib import Path

import sandbox
from benchmarks.chaos.deployment import Deployment, open_deployment
from benchmarks.chaos.judge import Evidence, second_runs, wrong_culprit, wrong_verdict
from benchmarks.chaos.plan import PAIRS, Fault, Job, plan
from benchmarks.chaos.trial import Trial
from sandbox.namespaces import running_nodes

_TERMINATION = 90.0
"""Seconds that deleted pods get to go, after the last task has ended."""


def _say(text: str) -> None:
    print(text, flush=True)


def _try_all(
    deployment: Deployment, jobs: list[Job], pool: ThreadPoolExecutor, last_start: float
) -> list[Evidence]:
    def attempt(job: Job) -> Evidence | None:
        with deployment.further_nodes if job.node_loss else nullcontext():
            return Trial(deployment, job).run() if time.monotonic() < last_start else None

    done: list[Evidence] = []
    for future in as_completed([pool.submit(attempt, job) for job in jobs]):
        if (each := future.result()) is None:
            continue
        done.append(each)
        _say(
            f"{time.strftime('%X')} {len(done)}/{len(jobs)} {each.job}: {each.state}, "
            f"tries {each.tries}, runs {len(each.executions)}{', missed' if each.missed else ''}"
        )
        if wrong := wrong_verdict(each):
            _say(f"  WRONG VERDICT: {wrong}")
        if wrong := wrong_culprit(each):
            _say(f"  WRONG CULPRIT: {wrong}")
        for again in second_runs(each):
            _say(f"  SECOND RUN: {again}")
    return done


def _leftover_pods(deployment: Deployment) -> int:
    deadline = time.monotonic() + _TERMINATION
    while (pods := deployment.kube.pods()) and time.monotonic() < deadline:
        time.sleep(1)
    for pod in pods:
        _say(f"  LEFTOVER POD: {pod['metadata']['name']} is {pod['status']['phase']}")
    return len(pods)


def _summarise(done: list[Evidence], leftovers: int) -> bool:
    struck = Counter(each.job.faults for each in done if not each.missed)
    singles = [fault for fault in Fault if fault not in (Fault.CRASH, Fault.FLOOD)]
    counts = {
        "Wrong verdicts": sum(wrong_verdict(each) is not None for each in done),
        "Wrong culprits": sum(wrong_culprit(each) is not None for each in done),
        "Unrequested second runs": sum(1 for each in done for _ in second_runs(each)),
        "Leftover pods": leftovers,
    }
    rows = {
        "Jobs": len(done),
        "PyTorch jobs": sum(each.job.kind == "pytorch" for each in done),
        "Jobs that were deferred": sum(each.job.deferred for each in done),
        "Jobs on a Kubeflow controller": sum(each.job.backend == "kubeflow" for each in done),
        "Jobs whose program fails": sum(each.job.exit_code != 0 for each in done),
        "Jobs with two faults": sum(each.job.is_pair for each in done),
        **{f"Fault: {fault}": struck[(fault,)] for fault in singles},
        **{f"Pair: {first}, then {second}": struck[first, second] for first, second in PAIRS},
        "Faults that came too late": sum(each.missed for each in done),
        "Airflow retries": sum(each.tries - 1 for each in done),
        "Program runs": sum(len(each.executions) for each in done),
        **counts,
    }
    _say("\n| | Count |\n|---|---|\n" + "".join(f"| {name} | {count} |\n" for name, count in rows.items()))
    return bool(done) and not any(counts.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=180, help="start no job after this long")
    parser.add_argument("--at-once", type=int, default=8, help="how many jobs are in flight")
    parser.add_argument("--pair-every", type=int, default=3, help="one job in this many gets two faults")
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=("native", "kubeflow"),
        default=["native"],
        help="drawn at random for each job; kubeflow needs the controllers of MPIJob and PyTorchJob",
    )
    options = parser.parse_args()
    if min(options.jobs, options.at_once, options.pair_every) < 1:
        parser.error("--jobs, --at-once and --pair-every must be at least 1")
    if not sandbox.is_running():
        parser.error("the sandbox is not running; start it with `make sandbox`")

    jobs = plan(options.jobs, options.seed, options.backends, options.pair_every)
    if any(job.node_loss for job in jobs) and len(running_nodes()) < 3:
        parser.error("some jobs lose a node; add nodes with `python -m sandbox up --nodes 3 --taint`")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="airflow-mpi-chaos-"))
    began = time.monotonic()
    _say(f"Seed {options.seed}. Marks and Airflow's logs are in {folder}, which stays unless all is well.")
    pool = ThreadPoolExecutor(options.at_once)
    with open_deployment(folder, options.at_once) as deployment:
        try:
            done = _try_all(deployment, jobs, pool, began + options.minutes * 60)
        finally:
            # A trial that is still running could start a component after Airflow has been stopped.
            deployment.closing.set()
            pool.shutdown(cancel_futures=True)
        all_well = _summarise(done, _leftover_pods(deployment))
    _say(f"It took {(time.monotonic() - began) / 60:.0f} min on {os.cpu_count()} cores.")
    if all_well:
        shutil.rmtree(folder)
    return int(not all_well)


if __name__ == "__main__":
    sys.exit(main())
