"""One job: start it, inject the fault at the planned moment, let it end, and collect the evidence."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.chaos.deployment import Deployment
from benchmarks.chaos.judge import Evidence, Execution, executions
from benchmarks.chaos.plan import EVICTIONS, NODE_LOSSES, WORKER_FAULTS, Fault, Job, Moment
from sandbox.airflow_api import FINISHED

PATIENCE = 900.0
"""Seconds after which a task that has not ended counts as a wrong verdict."""
_ASK_AIRFLOW_EVERY = 6.0


class Trial:
    def __init__(self, deployment: Deployment, job: Job) -> None:
        self._deployment, self._job = deployment, job
        self._folder = deployment.folder / "marks" / job.name
        self._folder.mkdir(parents=True)
        (self._folder / "marks").touch()
        shutil.copy(Path(__file__).with_name("program.py"), self._folder)
        placed = "launcher" if job.victim == "launcher" else "worker"
        conf = {
            "folder": str(self._folder),
            "backend": job.backend,
            "workers": job.workers,
            "slots_per_worker": job.slots,
            "CODE": job.exit_code,
            "ON_SIGTERM": job.exit_code_on_sigterm,
            "CULPRIT": job.culprit,
            "max_restarts": job.max_restarts,
            "time_limits": {"stall": 25} if job.fault is Fault.HANG else {},
            "launcher": {},
            "worker": {},
            **({placed: deployment.nodes.anywhere} if job.fault in NODE_LOSSES else {}),
        }
        dag_id = f"chaos_{job.kind}_{'deferred' if job.deferred else 'blocking'}"
        self._task = deployment.airflow.api.trigger(dag_id, conf, job.name).task("train")
        self._asked_at = time.monotonic()
        self._deadline = self._asked_at + PATIENCE
        self._finished = self._struck = False
        self._victim: str | None = None

    def run(self) -> Evidence:
        moment = self._job.moment
        if moment is Moment.SUBMITTED and self._until(self._submitted):
            self._inject_fault()
        if self._until(self._executions) and moment is Moment.RUNNING:
            self._inject_fault()
        # An evicted run must not get to its end, so only its successor is let go.
        if self._until(self._spared):
            time.sleep(self._job.linger_seconds)
        if self._job.fault in NODE_LOSSES:
            self._deployment.nodes.restore()
        (self._folder / "go").touch()
        if moment is Moment.ENDED and self._until(lambda: self._executions()[-1].ended):
            self._inject_fault()
        self._until(lambda: False)
        return self._evidence()

    def _until(self, condition: Callable[[], object]) -> bool:
        """Wait for the condition. False means that the task ended, or patience ran out, first."""
        while not self._finished and (now := time.monotonic()) < self._deadline:
            if condition():
                return True
            if now > self._asked_at + _ASK_AIRFLOW_EVERY:
                self._asked_at, self._finished = now, self._task.state() in FINISHED
            if self._deployment.closing.wait(0.4):
                break
        return False

    def _submitted(self) -> object:
        plural = "jobs" if self._job.backend == "native" else f"{self._job.kind}jobs"
        return self._deployment.kube.names(plural, f"chaos={self._job.name}")

    def _executions(self) -> list[Execution]:
        return executions((self._folder / "marks").read_text())

    def _spared(self) -> bool:
        return any(not each.involves(self._victim) for each in self._executions())

    def _inject_fault(self) -> None:
        job = self._job
        if job.fault in EVICTIONS or job.fault in WORKER_FAULTS:
            self._until(lambda: self._hit() or self._too_late())
            return
        self._struck = True
        if job.fault is Fault.HANG:
            self._victim = self._executions()[-1].run
            (self._folder / "hang").touch()
        elif job.fault in NODE_LOSSES:
            self._victim = self._deployment.cut_node(job)
        else:
            self._deployment.break_service(job)

    def _hit(self) -> bool:
        if self._job.fault in EVICTIONS:
            self._victim = self._deployment.evict(self._job)
            self._struck = self._victim is not None
        else:
            self._struck = self._deployment.signal_worker(self._job, self._task)
            time.sleep(0 if self._struck else 1)
        return self._struck

    def _too_late(self) -> bool:
        """Whether the target will not come by waiting."""
        if self._job.fault in EVICTIONS:
            return self._job.moment is Moment.ENDED
        return self._job.moment is Moment.SUBMITTED and self._task.state() == "deferred"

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
            struck=self._struck,
            victim=self._victim,
            log=self._task.log(),
            result=value and value["result"],
            error=f"{errors[-1]['exc_type']}: {errors[-1]['exc_value']}".splitlines()[0] if errors else "",
        )
