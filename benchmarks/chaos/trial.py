"""One job: start it, inject its faults at the planned moments, let it end, and collect the evidence."""

import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.chaos.deployment import Deployment
from benchmarks.chaos.judge import (
    READ_SECONDS,
    Evidence,
    Execution,
    Strike,
    Summary,
    executions,
    is_disrupted,
)
from benchmarks.chaos.plan import (
    CRASH_CODE,
    EVICTIONS,
    NODE_LOSSES,
    TRIGGERER_FAULTS,
    WORKER_FAULTS,
    Fault,
    Job,
    Moment,
)
from sandbox.airflow_api import FINISHED

PATIENCE = 900.0
"""Seconds after which a task that has not ended counts as a wrong verdict."""
_ASK_AIRFLOW_EVERY = 6.0
_POLL_SECONDS = 0.4
_CRASH_SECONDS = 10.0
"""A rank that has not crashed this long after the order had exited before it."""
_EXIT_SECONDS = 5.0
"""The time that a job's pods get to end after its program, before a triggerer comes back."""


class Trial:
    def __init__(self, deployment: Deployment, job: Job) -> None:
        self._deployment = deployment
        self._job = job
        self._folder = deployment.folder / "marks" / job.name
        self._folder.mkdir(parents=True)
        (self._folder / "marks").touch()
        shutil.copy(Path(__file__).with_name("program.py"), self._folder)
        dag_id = f"chaos_{job.kind}_{'deferred' if job.deferred else 'blocking'}"
        self._task = deployment.airflow.api.trigger(dag_id, self._conf(), job.name).task("train")
        self._asked_at = time.monotonic()
        self._deadline = self._asked_at + PATIENCE
        self._finished = False
        self._strikes: list[Strike] = []
        self._lead_lasted_seconds = math.inf

    def _conf(self) -> dict[str, object]:
        job = self._job
        conf: dict[str, object] = {
            "folder": str(self._folder),
            "backend": job.backend,
            "workers": job.workers,
            "slots_per_worker": job.slots,
            "CODE": job.exit_code,
            "CRASH_CODE": CRASH_CODE,
            "ON_SIGTERM": job.exit_code_on_sigterm,
            "SAVE_SECONDS": job.save_seconds,
            "CULPRIT": job.culprit,
            "max_restarts": job.max_restarts,
            "time_limits": {"stall": 25} if Fault.HANG in job.faults else {},
            "launcher": {},
            "worker": {},
            "min_workers": job.min_workers,
            "resources_per_worker": None,
            "alternatives": None,
        }
        if job.node_loss:
            # A PyTorch job's master takes the options of its workers.
            placed = "launcher" if job.role_hit_by(job.node_loss) == "launcher" else "worker"
            conf[placed] = self._deployment.nodes.anywhere
        return conf

    def run(self) -> Evidence:
        moment = self._job.moment
        if moment is Moment.SUBMITTED and self._until(self._submitted):
            self._inject_faults()
        if self._until(self._executions) and moment is Moment.RUNNING:
            self._inject_faults()
        # A disrupted run must not get to its end, so only its successor is let go.
        if self._until(self._has_undisrupted_run):
            time.sleep(self._job.linger_seconds)
        if self._job.node_loss:
            self._deployment.nodes.restore()
        (self._folder / "go").touch()
        if moment is Moment.ENDED and self._until(self._has_ended):
            self._inject_faults()
        self._until(lambda: False)
        return self._evidence()

    def _until(self, condition: Callable[[], object]) -> bool:
        """Wait for the condition. False means that the task ended, or patience ran out, first."""
        while not self._finished and (now := time.monotonic()) < self._deadline:
            if condition():
                return True
            if now > self._asked_at + _ASK_AIRFLOW_EVERY:
                self._asked_at = now
                self._finished = self._task.state() in FINISHED
            if self._deployment.closing.wait(_POLL_SECONDS):
                break
        return False

    def _submitted(self) -> object:
        plural = "jobs" if self._job.backend == "native" else f"{self._job.kind}jobs"
        return self._deployment.kube.names(plural, f"chaos={self._job.name}")

    def _executions(self) -> list[Execution]:
        return executions((self._folder / "marks").read_text())

    def _has_ended(self) -> bool:
        return self._executions()[-1].ended

    def _has_undisrupted_run(self) -> bool:
        return any(not self._is_disrupted(execution) for execution in self._executions())

    def _is_disrupted(self, execution: Execution) -> bool:
        return any(is_disrupted(execution, strike) for strike in self._strikes)

    def _inject_faults(self) -> None:
        first = self._job.faults[0]
        # A second fault is meant for the run that met the first, even if another has started meanwhile.
        run = self._executions()[-1].run if self._job.moment is Moment.RUNNING else ""
        if first in TRIGGERER_FAULTS:
            with self._deployment.triggerer_down(first):
                self._strikes.append(Strike(first))
                self._inject_second_fault(run)
        else:
            self._inject(first, run)
            self._inject_second_fault(run)
        self._time_evicted_lead()

    def _inject_second_fault(self, run: str) -> None:
        if self._job.is_pair:
            time.sleep(self._job.gap_seconds)
            self._inject(self._job.faults[1], run)

    def _inject(self, fault: Fault, run: str) -> None:
        if fault in EVICTIONS:
            self._until(lambda: self._evict(fault) or self._job.moment is not Moment.SUBMITTED)
        elif fault in WORKER_FAULTS:
            self._until(lambda: self._signal_worker(fault) or self._has_missed_worker())
        elif fault in NODE_LOSSES:
            self._cut_node(fault)
        elif fault is Fault.HANG:
            (self._folder / f"hang.{run}").touch()
            self._strikes.append(Strike(fault, run))
        elif fault is Fault.CRASH:
            self._crash(run)
        elif fault is Fault.FLOOD:
            self._flood()
        else:
            self._deployment.break_service(fault, self._job.outage_seconds)
            self._strikes.append(Strike(fault))

    def _evict(self, fault: Fault) -> bool:
        pod = self._deployment.evict(self._job, fault)
        if pod:
            self._strikes.append(Strike(fault, pod))
        return pod is not None

    def _cut_node(self, fault: Fault) -> None:
        if pod := self._deployment.cut_node(self._job, fault):
            self._strikes.append(Strike(fault, pod))

    def _signal_worker(self, fault: Fault) -> bool:
        if self._deployment.signal_worker(fault, self._task):
            self._strikes.append(Strike(fault))
            return True
        time.sleep(1)
        return False

    def _has_missed_worker(self) -> bool:
        return self._job.moment is Moment.SUBMITTED and self._task.state() == "deferred"

    def _crash(self, run: str) -> None:
        """Return once the rank has crashed, so that the gap to a second fault is at least the planned one."""
        crashed = self._folder / f"crashed.{run}"
        give_up_at = time.monotonic() + _CRASH_SECONDS
        (self._folder / f"crash.{run}").touch()
        self._until(lambda: crashed.exists() or time.monotonic() > give_up_at)
        if crashed.exists():
            self._strikes.append(Strike(Fault.CRASH, run))

    def _flood(self) -> None:
        (self._folder / "flood").touch()
        (self._folder / "go").touch()
        if self._until(self._has_ended):
            self._strikes.append(Strike(Fault.FLOOD))
            time.sleep(_EXIT_SECONDS)

    def _time_evicted_lead(self) -> None:
        """Note how long Airflow could still have read an evicted lead's pod, if that was too short."""
        lead = next((each.victim for each in self._strikes if each.fault is Fault.EVICT_LAUNCHER), None)
        if lead is None:
            return
        seconds = 0.0
        while self._deployment.kube.get("pods", lead):
            # Only the pauses are counted, so a slow answer of the cluster is not held against Airflow.
            if self._deployment.closing.wait(_POLL_SECONDS) or seconds >= READ_SECONDS:
                return
            if self._deployment.can_read():
                seconds += _POLL_SECONDS
        self._lead_lasted_seconds = seconds

    def _evidence(self) -> Evidence:
        info = self._task.info()
        value = self._task.xcom() if info["state"] == "success" else None
        records = self._task.records(info["try_number"]) if info["state"] == "failed" else []
        errors = [record["error_detail"][0] for record in records if record.get("error_detail")]
        return Evidence(
            job=self._job,
            executions=self._executions(),
            state=info["state"],
            tries=info["try_number"],
            strikes=tuple(self._strikes),
            lead_lasted_seconds=self._lead_lasted_seconds,
            log=self._task.log(),
            result=value and value["result"],
            summary=_summary(value) if value else None,
            error=f"{errors[-1]['exc_type']}: {errors[-1]['exc_value']}".splitlines()[0] if errors else "",
        )


def _summary(value: dict[str, Any]) -> Summary:
    return Summary(value["job_id"], value["alternative"], value["restarts"], value["workers"])
