"""One job that moves, changes its size or is paused, with a fault during each of those changes."""

import subprocess
import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.chaos.deployment import Deployment
from benchmarks.chaos.judge import Evidence, Pause, Strike
from benchmarks.chaos.plan import (
    CAPACITY_SECONDS,
    EVICTIONS,
    MOVES,
    STARTS,
    TRIGGERER_FAULTS,
    WORKER_FAULTS,
    Change,
    Fault,
    Job,
    Phase,
    Place,
    Stage,
)
from benchmarks.chaos.sites import OTHER_CONNECTION, LivePod, Root, Site
from benchmarks.chaos.trial import Trial
from tests.support.scarcity import Pool

_STAGE_SECONDS = 420.0
"""How long a job may take over one change. It may have to wait for two killed schedulers to be missed."""
_TARGET_SECONDS = 60.0
"""How long a fault waits for a worker or a pod to hit."""
_PAUSED_SECONDS = 5
"""The shortest time for which a job stays paused."""
_BETWEEN_ATTEMPTS = 2
"""The exit code of a pause that may be tried again."""


class ScarceTrial(Trial):
    def __init__(self, deployment: Deployment, job: Job, pool: Pool) -> None:
        self._pool = pool
        self._gpus = 0
        self._resize(_first_gpus(job))
        self._job_id = ""
        """The id of the job that the task has at present."""
        self._pauses: list[Pause] = []
        self._stray_pods: list[str] = []
        super().__init__(deployment, job)

    def _conf(self) -> dict[str, object]:
        conf = super()._conf() | self._pool.one_each
        if self._job.place:
            conf["time_limits"] = {"capacity": CAPACITY_SECONDS}
            conf["alternatives"] = [self._alternative(self._job.place)]
        return dict(conf)

    def _alternative(self, place: Place) -> dict[str, object]:
        alternative: dict[str, object] = {
            "workers": self._job.alternative_workers,
            "min_workers": None,
            "resources_per_worker": None,
            "labels": {"alternative": "1"},
            "env_vars": {"ALTERNATIVE": "1"},
        }
        if place is Place.OTHER_NAMESPACE:
            alternative["namespace"] = self._deployment.sites[place].kube.namespace
        elif place is Place.OTHER_CONNECTION:
            alternative["kubernetes_conn_id"] = OTHER_CONNECTION
        return alternative

    def run(self) -> Evidence:
        stuck_at = self._go_through_stages()
        if self._job.place and not stuck_at:
            # Whatever the job has left in its first place could start now.
            self._resize(self._job.workers)
        time.sleep(self._job.linger_seconds)
        (self._folder / "go").touch()
        self._deadline = time.monotonic() + _STAGE_SECONDS
        self._until(lambda: False)
        return replace(
            self._evidence(),
            pauses=tuple(self._pauses),
            stuck_at=stuck_at,
            stray_pods=tuple(self._stray_pods),
        )

    def _go_through_stages(self) -> Change | None:
        """Return the change that the job did not get through, if there is one."""
        self._until(self._learn_job_id)
        for stage in self._job.stages:
            self._deadline = time.monotonic() + _STAGE_SECONDS
            if stage.change not in STARTS and not self._settle():
                return stage.change
            self._note(f"begins: {stage}")
            if stage.change is Change.PAUSE:
                self._pause(stage)
            elif self._is_on_alternative():
                # An outage has made it pass over its first place, so that pool no longer matters to it.
                continue
            elif stage.change in MOVES:
                self._move(stage)
            else:
                self._change_size(stage)
            if not self._settle():
                return stage.change
        return None

    def _learn_job_id(self) -> bool:
        roots = self._roots()
        if roots:
            self._job_id = roots[0].job_id
        return bool(roots)

    def _settle(self) -> bool:
        """Wait until the job runs as it should, and note its pods that belong to no such run."""
        if not self._until(self._runs_as_it_should):
            return False
        last = self._executions()[-1]
        self._note(f"settled: run {last.run}")
        self._job_id = last.job_id
        for pod in self._live_pods():
            if pod.job_id != last.job_id or pod.alternative != last.alternative:
                self._stray_pods.append(pod.name)
        return True

    def _runs_as_it_should(self) -> bool:
        runs = self._executions()
        if not runs or runs[-1].saved or self._is_disrupted(runs[-1]):
            return False
        return bool(runs[-1].alternative) or runs[-1].workers == self._gpus

    def _is_on_alternative(self) -> bool:
        runs = self._executions()
        return bool(runs and runs[-1].alternative)

    def _move(self, stage: Stage) -> None:
        if stage.change is Change.LOSE_POOL:
            self._take_gpus(stage.change, leave=0)
        else:
            self._strikes.append(Strike(stage.change))
        if stage.phase is Phase.EARLY:
            time.sleep(self._job.gap_seconds)
        elif stage.phase is Phase.MIDDLE:
            self._until(self._is_leaving)
        elif self._job.deferred and stage.fault in WORKER_FAULTS:
            # The worker that makes the next attempt is gone a moment after that exists.
            self._until(self._is_leaving)
        else:
            self._until(lambda: any(root.alternative for root in self._roots()))
        self._strike(stage.fault)

    def _is_leaving(self) -> bool:
        return all(root.has_outcome or root.alternative for root in self._roots())

    def _change_size(self, stage: Stage) -> None:
        runs_before = len(self._executions())
        if stage.change is Change.SHRINK:
            self._take_gpus(stage.change, leave=self._job.workers - 1)
        else:
            self._strikes.append(Strike(stage.change))
        if stage.change is Change.GROW:
            self._resize(self._job.workers)
        if stage.phase is Phase.EARLY:
            time.sleep(self._job.gap_seconds)
        elif stage.phase is Phase.MIDDLE:
            self._until(lambda: self._executions()[runs_before - 1].saved or self._runs_as_it_should())
        else:
            self._until(self._runs_as_it_should)
        self._strike(stage.fault)

    def _take_gpus(self, change: Change, leave: int) -> None:
        """A pod keeps the GPU that it holds, so that of the last rank is evicted too."""
        self._resize(leave)
        pods = self._executions()[-1].pods.split(",")
        victim = pods[-2] if self._job.kind == "mpi" else pods[-1]
        if self._deployment.evict_pod(victim):
            self._strikes.append(Strike(change, victim))

    def _resize(self, gpus: int) -> None:
        self._pool.resize(gpus)
        self._gpus = gpus

    def _pause(self, stage: Stage) -> None:
        root, command = self._begin_pause()
        if stage.phase is Phase.EARLY:
            self._strike(stage.fault)
        exit_code = self._exit_code(command)
        live_pods = self._live_pods()
        marks = self._count_marks()
        paused = [each for each in self._executions() if each.job_id == root.job_id][-1]
        self._strikes.append(Strike(Change.PAUSE, paused.run))
        self._note(f"pause exited with {exit_code}")
        if stage.phase is Phase.MIDDLE:
            self._strike(stage.fault)
        time.sleep(_PAUSED_SECONDS + self._job.gap_seconds)
        names = {pod.name for pod in live_pods + self._live_pods()}
        marks_while_paused = self._count_marks() - marks
        resume_exit_code = self._exit_code(self._deployment.command("resume", root))
        self._note(f"resume exited with {resume_exit_code}")
        # A clear ends the paused job, and starts one that is not paused.
        if Strike(Fault.CLEAR, root.job_id) not in self._strikes:
            self._pauses.append(Pause(exit_code, tuple(sorted(names)), marks_while_paused, resume_exit_code))
        if stage.phase is Phase.LATE:
            self._strike(stage.fault)

    def _begin_pause(self) -> tuple[Root, subprocess.Popen[bytes]]:
        """Return once the job is marked as paused, or the command has failed for good."""
        give_up_at = time.monotonic() + _TARGET_SECONDS
        while True:
            root = min(self._roots(), key=lambda each: each.has_outcome)
            command = self._deployment.command("pause", root)
            self._wait_for_mark(command)
            if command.poll() != _BETWEEN_ATTEMPTS or time.monotonic() > give_up_at:
                return root, command

    def _wait_for_mark(self, command: subprocess.Popen[bytes]) -> None:
        def is_marked() -> bool:
            return any(root.is_paused and not root.has_outcome for root in self._roots())

        self._until(lambda: command.poll() is not None or is_marked())

    def _exit_code(self, command: subprocess.Popen[bytes]) -> int:
        if not self._until(lambda: command.poll() is not None):
            command.kill()
        return command.wait()

    def _count_marks(self) -> int:
        return sum(len(execution.marks) for execution in self._executions())

    def _strike(self, fault: Fault) -> None:
        self._note(f"strikes: {fault}")
        if fault is Fault.CLEAR:
            self._clear()
        elif fault in TRIGGERER_FAULTS:
            with self._deployment.triggerer_down(fault):
                self._strikes.append(Strike(fault))
        elif fault in WORKER_FAULTS:
            self._try_for_a_while(lambda: self._signal_worker(fault))
        elif fault in EVICTIONS:
            self._try_for_a_while(lambda: self._evict(fault))
        else:
            self._deployment.break_service(fault, self._job.outage_seconds)
            self._strikes.append(Strike(fault))
        self._note(f"has struck: {self._strikes[-1:]}")

    def _clear(self) -> None:
        """Airflow makes a retry of the clear of a running task whose worker is dead. That is no strike."""
        max_tries = self._task.info()["max_tries"]
        self._task.clear()
        self._until(lambda: self._task.state() != "restarting")
        if self._task.info()["max_tries"] != max_tries:
            self._strikes.append(Strike(Fault.CLEAR, self._job_id))

    def _try_for_a_while(self, hit: Callable[[], bool]) -> None:
        give_up_at = time.monotonic() + _TARGET_SECONDS
        self._until(lambda: hit() or time.monotonic() > give_up_at)

    def _sites(self) -> list[Site]:
        places = {Place.SAME_NAMESPACE, self._job.place or Place.SAME_NAMESPACE}
        return [self._deployment.sites[place] for place in places]

    def _roots(self) -> list[Root]:
        return [root for site in self._sites() for root in site.roots(self._job)]

    def _live_pods(self) -> list[LivePod]:
        return [pod for site in self._deployment.sites.values() for pod in site.live_pods(self._job)]

    def _note(self, text: str) -> None:
        """Keep the time of each step beside the marks, for whoever looks into a failure."""
        with (self._folder / "steps").open("a") as file:
            print(time.strftime("%X"), text, file=file)


def _first_gpus(job: Job) -> int:
    if job.meets(Change.START_WITHOUT_POOL):
        return 0
    return job.workers - 1 if job.meets(Change.START_SMALL) else job.workers
