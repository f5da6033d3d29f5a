"""The agent of a job's first pod. It waits for the workers, runs the program, and restarts it after a fault.

docs/agent.md has its phases.
"""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING, Sequence

from . import events, judge, messages
from .budget import PROGRESS_SECONDS
from .console import Console
from .dismissals import Dismissals
from .events import Interruption, Saves, Verdict
from .gpu_checks import GpuChecks
from .host import LeadHost
from .isolation import Isolation
from .job import Job
from .judge import Evidence, Policy
from .members import Member, Members
from .messages import Bye, Message
from .monitor import Monitor
from .newcomers import Newcomers
from .output.lines import untagged
from .output.progress import Progress
from .pod import Pod
from .positions import Position
from .publisher import Publisher
from .readings import Reading, reading_from
from .run import Run
from .sizing import Growth, Sizing
from .succession import Succession
from .waiting import Changes, background, now

if TYPE_CHECKING:
    from .checkpoints.preparation import Preparation
    from .checkpoints.watch import Watch

_FIRST_NOTICE_SECONDS = 10.0
_NOTICE_SECONDS = 30.0
_AFTER_SETUP_FAILURE_SECONDS = 5.0
"""How long a lead whose ``setup`` has failed waits for the workers, so that it can release them."""
_MOST_FAILED_CHECKS = 3
"""How often pods are replaced for their GPUs before one start of the ranks. This uses no restart."""

_HANDOVER = Verdict(events.DISRUPTION, "another lead goes on with the job")
_NO_HISTORY = Verdict(
    events.DISRUPTION,
    "the last lead was lost together with all its workers",
    termination_message=events.NO_HISTORY,
)
_CUT_OFF = Interruption(events.CUT_OFF, "this pod's node was cut off from the cluster")
_RUN_TIMEOUT = Interruption(events.RUN_TIMEOUT, "time_limits.run has passed")


class Lead:
    def __init__(self, job: Job, host: LeadHost, positions: Sequence[Position]) -> None:
        self._job = job
        self._host = host
        self._changes = Changes()
        self._console = Console(host)
        self._progress = Progress(job, self._console.say)
        self._monitor = Monitor(job, host.unix_time)
        self._publisher = Publisher(job, host, self._console, self._progress, self._monitor)
        self._members = Members(job, positions, host, self._changes, self._receive, self._departed)
        self._isolation = Isolation(host, self._changes.notify)
        self._gpu_checks = GpuChecks(job, self._members, self._console)
        self._dismissals = Dismissals(job, self._members, self._publisher, self._console)
        self._succession = Succession(job, host.identity.pod_index, self._members, self._publisher)
        self._sizing = Sizing(job, self._members, self._publisher, host.unix_time)
        self._newcomers = Newcomers(self._members, self._gpu_checks, self._dismissals, self._changes)
        self._preparation = self._new_preparation() if job.tends_checkpoints else None
        self._watch: Watch | None = None
        """Looks for the checkpoints of the current run."""
        self._has_found_launcher = False
        self._has_run_limit = False
        self._must_leave_node = False
        """This pod has a faulty GPU."""
        self._run: Run | None = None
        """The run that has started and has not been stopped."""
        self._interruption: Interruption | None = None
        self._is_terminating = False
        self._was_cut_off = False
        """Workers have fallen silent for that reason. Another interruption may have come first."""
        self._may_be_replaced = False
        """Airflow may have started another attempt by now."""

    def _new_preparation(self) -> Preparation:
        from .checkpoints.preparation import Preparation

        return Preparation(self._job, self._members, self._publisher, self._console, self._host.new_id)

    async def run(self) -> int:
        """Returns the exit code."""
        self._host.on_sigterm(self._terminate)
        pod = Pod(self._job, self._host, self._console)
        await pod.listen()
        self._members.start(pod.link)
        await self._host.serve(self._members)
        self._publisher.start()
        if self._job.in_cluster:
            background(self._watch_isolation())
        began_at = now()
        verdict = await self._run_until_done()
        if self._watch:
            self._watch.stop()
        if verdict is _HANDOVER:
            return await self._hand_over()
        code = verdict.container_exit_code if verdict else self._host.setup_exit_code or 1
        self._set_termination_message(verdict.termination_message if verdict else "")
        self._publisher.end(verdict)
        await self._close(Bye(events.RELEASED, is_final=code in (0, events.SIGTERM_EXIT)))
        if code == 0 and pod.may_outlast_job:
            await asyncio.wait([background(pod.drain())], timeout=self._job.grace)
        if code == 0:
            await asyncio.sleep(began_at + self._job.shortest_run - now())
        # The program's own code must not be taken for a handover. The verdict keeps it.
        return 1 if code == events.SUCCESSOR_EXIT and self._job.replaces_lead else code

    async def _close(self, goodbye: Bye) -> None:
        closing = self._console.close(in_cluster=self._job.in_cluster)
        await asyncio.gather(self._members.say_goodbye(goodbye), closing)

    async def _run_until_done(self) -> Verdict | None:
        """Returns None if ``setup`` has failed."""
        if self._host.setup_exit_code:
            await self._changes.until(lambda: self._members.is_complete, _AFTER_SETUP_FAILURE_SECONDS)
            return None
        while True:
            if obstacle := await self._gather():
                return obstacle
            run = self._start_run()
            has_succeeded = await run.watch(self._policy(), self._publisher.note_hang, self._next_growth)
            self._newcomers.stop()
            if has_succeeded:
                return Verdict(events.SUCCESS, exit_code=0)
            noticed_at = now()
            stuck = await self._stop(run)
            verdict = run.verdict()
            if verdict.cause == events.LAUNCHER and not stuck:
                self._console.say(f'{verdict.reason}. Starting it again; launch="per_pod" would save that')
                self._use_launcher()
                continue
            faulty = self._faulty_pods(run, verdict, stuck)
            fault = self._publisher.fault(verdict, noticed_at)
            if not self._restarts_in_place(run, verdict, faulty, stuck, self._policy(fault.is_counted)):
                self._end_after(verdict, stuck)
                return self._as_lead_ends(verdict)
            self._leave_nodes(faulty, has_run=True)
            self._dismissals.dismiss_leaving()
            self._publisher.restart(fault, len(self._members.vacant))
            if self._must_leave_node:
                return _HANDOVER

    def _next_growth(self) -> Growth:
        return self._sizing.growth(self._newcomers.sound)

    async def _stop(self, run: Run) -> list[Member]:
        """End the ranks, and check the GPUs meanwhile. Returns the pods in which a process did not end."""
        self._tell_of_final_failure(run)
        stuck, _ = await asyncio.gather(run.stop(self._must_hurry), self._check_gpus_after(run))
        if self._watch:
            await self._watch.look_after_run(self._succession.spare_seconds)
        self._blame_own_node_if_cut_off()
        self._run = None
        return stuck

    async def _check_gpus_after(self, run: Run) -> None:
        if not judge.may_be_hardware(run.verdict()):
            return
        if faults := await self._gpu_checks.after_run(run.positions):
            run.add_gpu_faults(list(faults.values()))
            self._publisher.withdraw_failure()
            self._tell_of_final_failure(run)

    def _use_launcher(self) -> None:
        self._has_found_launcher = True
        self._job = self._job.with_launcher()

    def _policy(self, is_counted: bool = True) -> Policy:
        """:param is_counted: the next restart would use one of the budget's."""
        job = self._job
        return Policy(
            restart_on=job.restart_on,
            has_restart=self._publisher.budget.allows(is_counted=is_counted),
            stall_limit=job.stall_limit,
            replaces_evicted=job.replaces_workers,
            replaces_any=job.replaces_workers and (job.leaves_nodes or job.optional_workers > 0),
            replaces_lead=self._succession.can_hand_over() and not self._was_cut_off,
        )

    async def _hand_over(self) -> int:
        """The ranks have been stopped. Returns the exit code."""
        self._console.say("the workers stay, and wait for a pod in this one's place")
        self._set_termination_message(events.FAULTY_NODE if self._must_leave_node else events.HANDED_OVER)
        await self._close(self._succession.hand_over(has_found_launcher=self._has_found_launcher))
        return events.SUCCESSOR_EXIT

    def _take_over(self) -> None:
        if handover := self._succession.take_over():
            self._start_run_limit()
            if handover.has_found_launcher:
                self._use_launcher()

    async def _gather(self) -> Verdict | None:
        """Wait until enough positions have a worker with sound GPUs, and the checkpoints are ready.

        :return: the verdict if that fails.
        """
        began_at = now()
        while True:
            if obstacle := await self._wait_for_workers(began_at):
                return obstacle
            if self._succession.lacks_history:
                return _NO_HISTORY
            if self._gpu_checks.unchecked:
                obstacle = await self._check_gpus_before_run()
            elif self._preparation and not self._preparation.is_done:
                obstacle = await self._preparation.take_step(give_up=lambda: bool(self._interruption))
            else:
                return None
            if obstacle:
                return obstacle

    async def _check_gpus_before_run(self) -> Verdict | None:
        state = self._publisher.state
        faults = await self._gpu_checks.before_run(
            is_restart=state.started_at is not None or state.restarts > 0,
            give_up=lambda: bool(self._interruption or (self._members.leaving and not self._job.elastic)),
        )
        if not faults:
            return None
        if self._sizing.can_refuse(faults):
            self._dismissals.refuse(list(faults))
            return None
        evidence = Evidence(gpu_faults=list(faults.values()))
        verdict = judge.judge(evidence)
        policy = self._policy(is_counted=False)
        conditions = (
            state.failed_checks < _MOST_FAILED_CHECKS,
            all(member.node not in state.faulty_nodes for member in faults),
            self._members.own not in faults or self._succession.can_hand_over(faults),
            judge.restarts_in_place(verdict, evidence, policy, leaves_nodes=True),
        )
        if not all(conditions):
            return verdict
        self._leave_nodes(list(faults), has_run=False)
        self._publisher.publish()
        return _HANDOVER if self._must_leave_node else None

    async def _wait_for_workers(self, gathering_since: float) -> Verdict | None:
        members = self._members
        began_at = now()
        deadline = began_at + (self._job.start_timeout or float("inf"))
        notice_at = began_at + _FIRST_NOTICE_SECONDS
        while True:
            self._take_over()
            self._blame_own_node_if_cut_off()
            departures = [member.departure for member in members.leaving if member.departure]
            policy = self._policy() if departures or self._interruption else Policy()
            final = [each for each in departures if not judge.is_replaced(each, policy)]
            is_terminated = self._interruption is not None and self._interruption.word == events.TERMINATED
            if is_terminated and policy.replaces_lead and not final:
                self._dismissals.dismiss_leaving()
                return _HANDOVER
            if self._interruption or (final and not self._job.elastic):
                return judge.judge(Evidence(departures=final, interruption=self._interruption))
            if departures:
                self._dismissals.dismiss_leaving()
                self._publisher.publish()
            if members.is_complete or (self._job.elastic and members.workers):
                return None
            start_at = self._sizing.start_time(gathering_since, lacks_history=self._succession.lacks_history)
            if now() >= start_at:
                return None
            if now() >= deadline:
                self._console.say(f"gave up on the workers after {self._job.start_timeout} seconds")
                missing = f"{events.WORKER_MISSING} {self._job.name}-{members.vacant[0].name}"
                return Verdict(events.TIME_LIMIT, "a worker never called", termination_message=missing)
            if now() >= notice_at:
                self._explain_wait()
                notice_at = now() + _NOTICE_SECONDS
            await self._changes.next(min(deadline, notice_at, start_at))

    def _explain_wait(self) -> None:
        vacant = self._members.vacant
        count = f"{len(vacant)} of {len(self._members.positions)} workers"
        name = vacant[0].name
        self._console.say(f"waiting for {count}; {self._job.name}-{name}{self._host.why_missing(name)}")

    def _start_run(self) -> Run:
        held_back = self._sizing.held_back()
        vacant = self._members.vacant_without(held_back) if self._job.optional_workers else []
        if self._publisher.state.phase != events.RUNNING:
            saves = self._preparation.saves if self._preparation else Saves.UNWATCHED
            self._publisher.resume(saves, len(vacant))
        else:
            # The command has turned out to start a launcher, and workers may have come or gone meanwhile.
            self._publisher.resize(len(vacant))
        self._start_run_limit()
        self._set_termination_message("")
        self._gpu_checks.note_start()
        tally = self._publisher.state.tally
        run = Run(
            self._job.without([position.role for position in vacant]),
            self._host,
            self._members,
            self._console,
            self._progress,
            self._monitor,
            self._changes,
            tally,
        )
        self._run = run
        run.start(held_back)
        if vacant:
            self._newcomers.start(run.positions)
        if self._preparation:
            self._watch = self._preparation.watch_run(run.positions)
        return run

    def _start_run_limit(self) -> None:
        started_at = self._publisher.state.started_at
        if self._job.run_limit and started_at is not None and not self._has_run_limit:
            self._has_run_limit = True
            seconds = started_at + self._job.run_limit - self._host.unix_time()
            asyncio.get_running_loop().call_later(seconds, self._interrupt, _RUN_TIMEOUT)

    def _tell_of_final_failure(self, run: Run) -> None:
        """Airflow must not take an eviction or a pause while the ranks save for the cause of their end."""
        verdict = run.verdict()
        if verdict.cause in (events.LAUNCHER, events.DISRUPTION):
            return
        budget = self._publisher.budget
        # A checkpoint that the ranks save now may yet spare the budget.
        has_restart = budget.allows(is_counted=budget.counts(verdict.cause, PROGRESS_SECONDS))
        if not (has_restart and judge.is_restartable(verdict, self._job.restart_on)):
            self._publisher.fail(verdict, run.evidence().failed_at or now())

    def _must_hurry(self) -> bool:
        """Whether ranks that save now could write beside those of a new attempt."""
        if self._may_be_replaced:
            return True
        # If no other node hears us, their workers report the lead as lost, and Airflow deletes this pod.
        present = [member for member in self._members.workers.values() if not _has_ended_on_request(member)]
        elsewhere = [member for member in present if member.node != self._host.identity.node]
        is_unheard = bool(elsewhere) and all(member.is_out_of_touch for member in elsewhere)
        may_be_cut_off = self._isolation.is_cut_off or not self._isolation.is_known
        return is_unheard and (may_be_cut_off or self._is_terminating)

    def _blame_own_node_if_cut_off(self) -> None:
        """Workers that fell silent while this node was cut off are not at fault."""
        for member in self._members.leaving:
            departure = member.departure
            if departure is None or departure.has_successor:
                continue
            is_unheard = departure.word in (events.WORKER_SILENT, events.WORKER_LOST)
            if is_unheard and self._isolation.was_cut_off_since(departure.began_at):
                self._note_cut_off()

    async def _watch_isolation(self) -> None:
        await self._isolation.wait_until_replaced()
        self._may_be_replaced = True
        self._note_cut_off()
        self._changes.notify()

    def _note_cut_off(self) -> None:
        self._was_cut_off = True
        self._interrupt(_CUT_OFF)

    def _faulty_pods(self, run: Run, verdict: Verdict, stuck: list[Member]) -> list[Member]:
        """The pods in which no rank may start again. If a faulty GPU's pod is not known, any may have it."""
        if verdict.cause != events.HARDWARE or "hardware" not in self._job.restart_on:
            return stuck
        blamed = {fault.pod for fault in run.evidence().gpu_faults}
        if not blamed and verdict.culprit and verdict.culprit.host:
            blamed = {verdict.culprit.host}
        named = [member for member in run.positions if member.pod in blamed]
        return list(dict.fromkeys((*stuck, *(named or run.positions))))

    def _restarts_in_place(
        self, run: Run, verdict: Verdict, faulty: list[Member], stuck: list[Member], policy: Policy
    ) -> bool:
        own = self._members.own
        conditions = (
            own not in faulty or (own not in stuck and self._succession.can_hand_over(faulty)),
            not self._dismissals.has_vacancy,
            # Only a new attempt can end the ranks of a worker without the agent.
            all(member.has_agent for member in run.positions),
            judge.restarts_in_place(verdict, run.evidence(), policy, leaves_nodes=bool(faulty)),
        )
        return all(conditions)

    def _end_after(self, verdict: Verdict, stuck: list[Member]) -> None:
        if verdict.termination_message and not self._interruption:
            self._console.say(verdict.reason)
        for member in stuck:
            self._console.say(f"a process in pod {member.pod} did not end after SIGKILL")
        self._publisher.note_stuck([member.pod for member in stuck])
        if verdict.cause != events.DISRUPTION:
            # They left after the run had failed, so Airflow must not take them for the cause.
            for member in self._members.leaving:
                self._publisher.note_left(member.pod, needs_successor=False)

    def _as_lead_ends(self, verdict: Verdict) -> Verdict:
        """A pod that is being deleted leaves only its exit code behind, which must then allow a restart."""
        is_restartable = judge.is_restartable(verdict, self._job.restart_on)
        if self._is_terminating and is_restartable and not verdict.termination_message:
            return replace(verdict, termination_message=events.TERMINATED)
        return verdict

    def _leave_nodes(self, faulty: Sequence[Member], *, has_run: bool) -> None:
        self._dismissals.dismiss_faulty(faulty, has_run=has_run)
        self._must_leave_node = self._members.own in faulty

    def _departed(self, member: Member) -> None:
        self._monitor.note_departure(member.pod)
        if self._run is None:
            return
        self._blame_own_node_if_cut_off()
        if not self._was_cut_off:
            self._dismissals.dismiss_if_not_needed(member, self._run, self._policy())

    def _terminate(self) -> None:
        self._is_terminating = True
        self._succession.note_sigterm()
        self._interrupt(
            Interruption(events.TERMINATED, f"pod {self._members.own.pod} was evicted or deleted", now())
        )
        self._changes.notify()

    def _interrupt(self, interruption: Interruption) -> None:
        if self._interruption or self._publisher.state.phase == events.ENDED:
            return
        self._interruption = interruption
        if self._run:
            self._run.interrupt(interruption)
        self._set_termination_message(interruption.word)
        self._console.say(interruption.reason)
        self._changes.notify()

    def _set_termination_message(self, text: str) -> None:
        tally = self._publisher.state.tally
        self._host.set_termination_message(tally.added_if_news(text, self._job.budget.restarts))

    def _receive(self, member: Member, message: Message) -> None:
        if isinstance(message, messages.Data):
            self._receive_output(member, message)
        elif self._run and isinstance(message, messages.Measured):
            self._receive_reading(self._run, member, reading_from(message.reading))
        elif self._run:
            self._run.receive(member, message)

    def _receive_reading(self, run: Run, member: Member, reading: Reading) -> None:
        if member not in run.positions:
            return
        self._monitor.add(member.pod, reading)
        if reading.seconds_since_step is not None:
            self._progress.note_step(now() - reading.seconds_since_step)
        if reading.trainer:
            self._publisher.add_logged(reading.trainer.logged)
            run.check_metrics(member.pod, reading.trainer.rank)
        if reading.trainer and self._watch:
            self._watch.note_trainer()
        # Once for all pods is enough, since each of them has to be idle.
        if member is self._members.own:
            run.check_idle_limit()

    def _receive_output(self, member: Member, data: messages.Data) -> None:
        def credit() -> None:
            member.link.credit(data.stream, len(data.payload))

        is_rank = data.label.isdigit()
        self._progress.read(data.payload if is_rank else untagged(data.payload, data.label), now())
        if self._run:
            self._run.printed(member.pod, data.label, data.payload)
            self._run.check_metrics(member.pod, int(data.label) if is_rank else None)
        if self._job.prints_in_pods:
            credit()
        else:
            self._console.print(data.payload, credit)


def _has_ended_on_request(member: Member) -> bool:
    """Such a worker reports only that it was told to stop, and its silence says nothing about the lead."""
    is_gone = member.is_out_of_touch or not member.link.is_connected
    return is_gone and member.departure_word == events.WORKER_TERMINATED
