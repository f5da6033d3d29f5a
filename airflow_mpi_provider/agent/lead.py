"""``lead JOB.json PROGRAM...``: waits for the workers, runs the program, and runs it again after a fault."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from typing import NamedTuple, Sequence

from . import patterns, ssh_lease
from .console import Console
from .job import Job
from .members import Member, Members
from .messages import Fields
from .pod import Pod
from .processes import Changes, Processes, background
from .run import Run

_SIGTERM_EXIT = 143
_AFTER_FAILURE = 10.0
"""Seconds that the other ranks get after SIGTERM, at most, when one has failed."""
_BEFORE_RESTART = 1.0
_MAX_RESTARTS_TOLD = 20


class _Fault(NamedTuple):
    cause: str
    """``disruption``, or what ``restart_on`` calls it."""
    reason: str
    words: str = ""
    """The termination message, if the job ends with this and the program is not at fault."""
    seconds: float = 0
    """How long it went unnoticed."""
    faulty: Member | None = None


class Lead:
    def __init__(self, job: Job, argv: Sequence[str], address: str) -> None:
        self._job, self._argv, self._address = job, argv, address
        self._changes, self._processes = Changes(), Processes(job)
        self._console = Console(job, self._processes)
        self._members = Members(job, address, self._changes, self._receive)
        self._run: Run | None = None
        self._interruption = ""
        self._state: Fields = {
            "restarts": job.restarts,
            "faults": [],
            "left": [],
            "replace": [],
            "lost_seconds": 0,
        }
        """As `state.ranks.RankState` reads it."""

    async def run(self) -> int:
        job, loop = self._job, asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._interrupt, "terminated", "this pod was told to stop")
        background(ssh_lease.hold(f"{job.folder}/bin/ssh"))
        pod = Pod(job, self._processes)
        await pod.listen()
        await self._members.listen(pod)
        self._publish("waiting")
        code, words = await self._run_until_done()
        words = words if code == 0 else self._interruption or words
        job.last_words(words, self._state["restarts"])
        self._publish("ended")
        code = _SIGTERM_EXIT if words else code
        await asyncio.gather(self._members.say_goodbye(code in (0, _SIGTERM_EXIT)), self._console.close(code))
        return code

    async def _run_until_done(self) -> tuple[int, str]:
        """The exit code and the termination message."""
        job = self._job
        if os.path.exists(f"{job.folder}/doomed"):
            await self._changes.until(lambda: not self._members.missing, 5)
            return await self._processes.start(self._argv)[1], ""
        while not (obstacle := await self._gather()):
            run = self._start()
            await run.watch(lambda: self._interruption or self._members.leaving, self._restarts_on)
            if run.code == 0 and not self._interruption and not self._members.leaving:
                return 0, ""
            noticed_at, silence = time.time(), time.monotonic() - self._console.alive_at
            await run.stop(self._grace(run))
            fault = self._fault(run, silence)
            if not (fault and self._can_restart(fault)):
                if fault and fault.words:
                    self._console.say(fault.reason)
                failed = [failure.code for failure in run.failures if not (job.own_line and run.code)]
                return next(iter(failed), run.code or 1), fault.words if fault else ""
            self._note(fault, noticed_at)
        return 1, obstacle

    def _interrupt(self, words: str, text: str) -> None:
        if not self._interruption and self._state["phase"] != "ended":
            self._interruption = words
            self._job.last_words(words, self._state["restarts"])
            self._console.say(text)
            self._changes.notify()

    def _receive(self, member: Member, fields: Fields, payload: bytes) -> None:
        if fields["kind"] == "data":
            self._console.output(payload, lambda: member.link.credit("output", len(payload)))
        elif self._run:
            self._run.receive(member, fields, payload)

    def _publish(self, phase: str) -> None:
        self._state["phase"] = phase
        self._console.state(self._state)

    async def _gather(self) -> str:
        """Wait until all workers are there. If they will not be, return the termination message."""
        members, job, began, pause = self._members, self._job, time.monotonic(), 10.0
        while True:
            await self._changes.until(
                lambda: self._interruption or len(members.workers) == members.count or members.leaving,
                min(pause, job.patience or pause),
            )
            if self._interruption:
                return self._interruption
            if members.leaving and not (job.replaces_workers and all(map(_is_replaced, members.leaving))):
                return _departure(job, members.leaving[0]).words
            if members.leaving:
                self._replace()
                self._publish(self._state["phase"])
            elif not (missing := members.missing):
                return ""
            elif job.patience and time.monotonic() - began >= job.patience:
                self._console.say(f"gave up on the workers after {job.patience} seconds")
                return f"worker-missing {job.name}-{missing[0]}"
            else:
                count = f"{len(missing)} of {members.count} workers"
                self._console.say(f"waiting for {count}; {job.name}-{missing[0]} has not called yet")
                pause = 30.0

    def _start(self) -> Run:
        state, now = self._state, time.time()
        if self._run:
            state["restarts"] += 1
            fault = state["faults"][-1]
            fault["resumed_at"] = now
            state["lost_seconds"] += now - fault["began_at"]
            self._job.last_words("", state["restarts"])
        else:
            state["started_at"] = now
            if self._job.run_limit:
                timeout = ("run-timeout", "time_limits.run has passed")
                asyncio.get_running_loop().call_later(self._job.run_limit, self._interrupt, *timeout)
        state["replace"] = []
        self._publish("running")
        self._run = Run(self._job, self._members, self._processes, self._console, self._changes)
        self._run.start(self._argv, state["restarts"], self._address)
        return self._run

    def _restarts_on(self, cause: str | int | None) -> bool:
        return cause in self._job.restart_on and self._state["restarts"] < self._job.max_restarts

    def _grace(self, run: Run) -> float:
        workers = self._members.workers.values()
        if workers and all(member.lost for member in workers):
            return 0  # It may be this pod that is cut off, and a new attempt that writes the checkpoints.
        if self._interruption or self._members.leaving:
            return self._job.grace
        if run.code is not None and not self._job.ranks:
            return 0
        restarts = run.hang or any(self._restarts_on(failure.code) for failure in run.failures)
        return min(self._job.grace, _BEFORE_RESTART if restarts else _AFTER_FAILURE)

    def _fault(self, run: Run, silence: float) -> _Fault | None:
        """What ended the run, unless it is an ordinary failure. Each of these can cause those after it."""
        if self._members.leaving:
            return _departure(self._job, self._members.leaving[0])
        for failure in run.failures:
            if line := failure.says(patterns.HARDWARE):
                reason = f"{failure.who} reported a hardware fault: {line.partition('] ')[2]:.200}"
                return _Fault("hardware", reason, faulty=failure.member)
        if run.stalled:
            return _Fault("stall", f"the job stalled for {silence:.0f} s: {run.hang}", "stall", silence)
        if run.hang:
            return _Fault("stall", f"a collective timed out: {run.hang}", seconds=silence)
        for failure in run.failures:
            if failure.code in self._job.restart_on:
                return _Fault("exit", f"{failure.who} exited with code {failure.code}")
        if run.code in self._job.restart_on:
            return _Fault("exit", f"the program exited with code {run.code}")
        return None

    def _can_restart(self, fault: _Fault) -> bool:
        job = self._job
        if self._interruption or self._state["restarts"] >= job.max_restarts:
            return False
        if fault.cause == "disruption":
            return job.replaces_workers and all(map(_is_replaced, self._members.leaving))
        if fault.cause == "hardware" and (fault.faulty is self._members.own or not job.replaces_workers):
            return False  # Only a new attempt can leave this node.
        return fault.cause == "exit" or fault.cause in job.restart_on

    def _note(self, fault: _Fault, at: float) -> None:
        state = self._state
        told = {"cause": fault.cause, "reason": fault.reason[:700], "at": at, "began_at": at - fault.seconds}
        state["faults"] = [*state["faults"], {**told, "restart": state["restarts"]}][-_MAX_RESTARTS_TOLD:]
        if fault.faulty:
            fault.faulty.lost = True
        self._replace()
        self._publish("restarting")

    def _replace(self) -> None:
        """A pod that was told to stop is replaced by its Job, and any other by whoever watches this log."""
        for member in self._members.leaving:
            self._state["left"] = [*self._state["left"][-255:], member.pod]
            self._state["replace"] += [] if member.terminating or member.succeeded else [member.pod]
            self._members.dismiss(member)


def _is_replaced(member: Member) -> bool:
    """One whose node closed its connection has crashed, which another pod would not mend."""
    return member.terminating or member.succeeded or member.link.is_connected


def _departure(job: Job, member: Member) -> _Fault:
    host = f"{job.name}-{member.name}"
    if member.terminating:
        return _Fault("disruption", f"pod {member.pod} was evicted or deleted", f"worker-terminated {host}")
    if member.link.is_connected:
        return _Fault(
            "disruption", f"pod {member.pod} stopped answering", f"worker-silent {host}", member.link.silence
        )
    return _Fault("disruption", f"lost worker {host}", f"worker-lost {host}", member.link.silence)


def main(path: str, *argv: str) -> int:
    async def run() -> int:
        return await Lead(Job.read(path), argv, os.environ["AIRFLOW_MPI_POD_ADDRESS"]).run()

    return asyncio.new_event_loop().run_until_complete(run())
