"""``python -m benchmarks.chaos --jobs N --seed S``: exits with 0 only if it finds nothing wrong."""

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
from benchmarks.chaos.judge import (
    Evidence,
    second_runs,
    wrong_changes,
    wrong_culprit,
    wrong_summary,
    wrong_verdict,
)
from benchmarks.chaos.plan import MOVES, PAIRS, RESIZES, Change, Fault, Job, Place, plan
from benchmarks.chaos.scarce_trial import ScarceTrial
from benchmarks.chaos.trial import Trial
from sandbox.namespaces import running_nodes
from tests.support.scarcity import gpu_pool

_TERMINATION = 90.0
"""Seconds that deleted pods get to go, after the last task has ended."""
_NEVER_ALONE = (Fault.CRASH, Fault.FLOOD, Fault.CLEAR, Fault.CUT_OTHER_API)


def _say(text: str) -> None:
    print(text, flush=True)


def _try_all(
    deployment: Deployment, jobs: list[Job], pool: ThreadPoolExecutor, last_start: float
) -> list[Evidence]:
    def attempt(job: Job) -> Evidence | None:
        with deployment.further_nodes() if job.node_loss else nullcontext():
            if time.monotonic() >= last_start:
                return None
            if not job.stages:
                return Trial(deployment, job).run()
            with gpu_pool(deployment.kube, job.name) as pool:
                return ScarceTrial(deployment, job, pool).run()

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
        if wrong := wrong_summary(each):
            _say(f"  WRONG RESULT: {wrong}")
        for wrong in wrong_changes(each):
            _say(f"  WRONG MOVE, SIZE OR PAUSE: {wrong}")
        for again in second_runs(each):
            _say(f"  SECOND RUN: {again}")
    return done


def _leftovers(deployment: Deployment) -> int:
    def find() -> list[str]:
        return [leftover for site in deployment.sites.values() for leftover in site.leftovers()]

    deadline = time.monotonic() + _TERMINATION
    while (leftovers := find()) and time.monotonic() < deadline:
        time.sleep(1)
    for leftover in leftovers:
        _say(f"  LEFTOVER: {leftover}")
    return len(leftovers)


def _scarcity_rows(done: list[Evidence]) -> dict[str, int]:
    scarce = [each for each in done if each.job.stages]
    strikes = Counter(strike.fault for each in scarce for strike in each.strikes)
    moved = Counter(each.job.place for each in scarce if any(run.alternative for run in each.executions))
    return {
        "Jobs with an alternative": sum(each.job.meets(*MOVES) for each in scarce),
        "Jobs with min_workers": sum(each.job.meets(*RESIZES) for each in scarce),
        "Jobs with a pause": sum(each.job.meets(Change.PAUSE) for each in scarce),
        **{f"Ran after a move: {place}": moved[place] for place in Place},
        **{f"Change: {change}": strikes[change] for change in Change},
        **{f"During a change: {fault}": strikes[fault] for fault in Fault if strikes[fault]},
    }


def _summarise(done: list[Evidence], leftovers: int) -> bool:
    struck = Counter(each.job.faults for each in done if not (each.missed or each.job.stages))
    singles = [fault for fault in Fault if fault not in _NEVER_ALONE]
    counts = {
        "Wrong verdicts": sum(wrong_verdict(each) is not None for each in done),
        "Wrong culprits": sum(wrong_culprit(each) is not None for each in done),
        "Wrong results": sum(wrong_summary(each) is not None for each in done),
        "Wrong moves, sizes and pauses": sum(1 for each in done for _ in wrong_changes(each)),
        "Unrequested second runs": sum(1 for each in done for _ in second_runs(each)),
        "Leftover pods and objects": leftovers,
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
        **_scarcity_rows(done),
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
        "--scarce-every",
        type=int,
        default=4,
        help="one job in this many moves, changes its size or is paused; with 0 none does",
    )
    parser.add_argument("--only", nargs="+", metavar="JOB", help="run only these of the jobs, such as job7")
    parser.add_argument("--keep", action="store_true", help="keep the marks and logs even if all is well")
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
    if options.scarce_every < 0:
        parser.error("--scarce-every must not be negative")
    if not sandbox.is_running():
        parser.error("the sandbox is not running; start it with `make sandbox`")

    jobs = plan(options.jobs, options.seed, options.backends, options.pair_every, options.scarce_every)
    if options.only:
        if unknown := set(options.only) - {job.name for job in jobs}:
            parser.error(f"--only names jobs that the run does not have: {', '.join(sorted(unknown))}")
        jobs = [job for job in jobs if job.name in options.only]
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
        all_well = _summarise(done, _leftovers(deployment))
    _say(f"It took {(time.monotonic() - began) / 60:.0f} min on {os.cpu_count()} cores.")
    if all_well and not options.keep:
        shutil.rmtree(folder)
    return int(not all_well)


if __name__ == "__main__":
    sys.exit(main())
