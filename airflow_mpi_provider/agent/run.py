"""One run of the program, from the start of its ranks to the end of the last of its processes."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace
from typing import Callable, Collection, Sequence

from . import culprits, events, hangs, judge, messages
from .console import Console
from .events import Breach, GpuFault, Hang, Interruption, Tally, Verdict
from .facts import Process
from .host import LeadHost
from .inspection import Inspection
from .job import FENCE_SILENCE, LOST_SILENCE, PER_POD, PER_RANK, Job
from .judge import Evidence, Policy
from .members import Member, Members
from .messages import Begin, Message, RankExited, RankStarted, Release
from .monitor import Monitor
from .output.progress import Progress
from .output.transcript import LAUNCHER, Transcript
from .positions import Position
from .sizing import Growth
from .waiting import Changes, background, now

_REACHABLE_SILENCE = 5.0
_EARLY_EXIT_SECONDS = 30.0
_LAST_OUTPUT_SECONDS = 1.0
_MEASURE_SECONDS = 1.0
_PAUSE_SILENCE = FENCE_SILENCE - 4
"""A worker can count its silence from a few seconds earlier than the lead does."""
_CATCH_UP_SECONDS = LOST_SILENCE + 5
"""This outlasts any cut that a worker survives."""
_SURVIVED_SECONDS = 60.0
"""A failure that the user's launcher has outlived for this long did not end the run."""
_AFTER_EXCEPTION_SECONDS = 10.0
"""How long a growth waits for the exit of a rank that has shown an exception."""
_LONGEST_GROWTH_DELAY = 60.0
"""A program that keeps printing the exceptions that it handles still grows."""
_ROLL_CALL_SECONDS = 1.0


class Run:
    def __init__(
        self,
        job: Job,
        host: LeadHost,
        members: Members,
        console: Console,
        progress: Progress,
        monitor: Monitor,
        changes: Changes,
        tally: Tally,
    ) -> None:
        self.positions: dict[Member, Position] = {}
        """The pods that take part."""
        self.transcript = Transcript()
        self._job = job
        self._host = host
        self._members = members
        self._console = console
        self._progress = progress
        self._monitor = monitor
        self._changes = changes
        self._tally = tally
        self._evidence = Evidence()
        self._port = 0 if job.has_launcher else job.ranks_port or host.free_port()
        self._started: dict[str, Member] = {}
        """The pod of each rank and program, by its label."""
        self._labels: dict[Member, set[str]] = {}
        self._succeeded: set[str] = set()
        self._finished: set[Member] = set()
        self._held: list[tuple[Member, int]] = []
        """The ranks whose launcher must not learn of their exit yet."""
        self._exited: set[str] = set()
        self._has_timed_out = False
        """A rank has waited for another in vain, and none has failed for a reason of its own."""
        self._inspection = Inspection(job, members, console, changes, self._running_ranks)
        self._launcher: asyncio.Future[None] | None = None
        self._is_launcher_paused = False
        self._is_taking_stacks = False
        self._is_stopping = False
        self._has_noted_early_exit = False
        self._exception_at = -math.inf
        """When a process last printed a traceback, or its probe reported an uncaught exception."""

    def start(self, held_back: Collection[Member] = ()) -> None:
        """:param held_back: the workers that do not take part."""
        self._progress.alive_at = now()
        self._progress.take_broken_limit()  # An earlier run's last lines may have arrived after its end.
        self._monitor.begin_run()
        self.add_members(held_back)
        if self._job.has_launcher:
            self._launcher = background(self._launch())

    def add_members(self, held_back: Collection[Member] = ()) -> None:
        """Tell each pod its position. Only an elastic job gains pods after its start."""
        dealt = self._members.deal(held_back)
        roles = self._job.roles
        size = sum(roles[position.role].ranks for position in dealt.values())
        renamed_hosts = self._members.renamed_hosts() if self._job.has_launcher else {}
        first_rank = 0
        for number, (member, position) in enumerate(dealt.items()):
            if member not in self.positions:
                self.positions[member] = position
                self._labels[member] = set()
                role = roles[position.role]
                self._monitor.add_pod(member.pod, member.node, number, role, has_agent=member.has_agent)
                begin = Begin(
                    tally=self._tally,
                    name=position.name,
                    role=position.role,
                    role_index=position.index,
                    pod=number,
                    pods=len(dealt),
                    first_rank=first_rank,
                    size=size,
                    address=self._host.identity.address,
                    port=self._port,
                    is_per_pod=role.start == PER_POD,
                    renamed_hosts=renamed_hosts,
                )
                member.link.send(begin)
            first_rank += roles[position.role].ranks

    def interrupt(self, interruption: Interruption) -> None:
        self._evidence = replace(self._evidence, interruption=interruption)

    def check_metrics(self, pod: str | None, rank: int | None) -> None:
        """To be called after this process has reported metrics."""
        if broken := self._progress.take_broken_limit():
            self._note_breach(Breach(events.METRIC, broken, rank, pod))

    def check_idle_limit(self) -> None:
        limit = self._job.idle_limit
        if limit and self._monitor.idle_seconds >= limit:
            reason = f"all its GPUs were idle for {limit:g} s (time_limits.idle)"
            self._note_breach(
                Breach(events.IDLE, "; ".join(filter(None, (reason, self._monitor.usual_place()))))
            )

    def _note_breach(self, breach: Breach) -> None:
        """Once the ranks are being stopped, their metrics and their GPUs say nothing of the training."""
        if not self._is_stopping and self._evidence.breach is None and self._evidence.stalled_at is None:
            self._evidence = replace(self._evidence, breach=breach)
            self._console.say(f"stopping the job, since {breach.reason}")
            self._changes.notify()

    def add_gpu_faults(self, faults: Sequence[GpuFault]) -> None:
        self._evidence = replace(self._evidence, gpu_faults=faults)

    def receive(self, member: Member, message: Message) -> None:
        if member not in self.positions:
            return
        if isinstance(message, RankStarted):
            self._started[message.label] = member
            self._labels[member].add(message.label)
            self._succeeded.discard(message.label)
            self._exited.discard(message.label)
            self.transcript.add_start(message.label, member.pod)
        elif isinstance(message, RankExited):
            self._rank_exited(member, message)
        elif isinstance(message, messages.Probed):
            self._probed(member, Process(*message.process))
        elif isinstance(message, messages.Finished):
            self._finished.add(member)
        elif isinstance(message, messages.LeftoversStopped):
            self._console.say(
                f"the ranks in {member.pod} have ended; stopping what they left in the background"
            )
        elif isinstance(message, messages.Fenced) and message.restarts == self._tally.restarts:
            self._members.note_departure(member, events.WORKER_FENCED, now() - message.silence)

    def _probed(self, member: Member, process: Process) -> None:
        if process.exception:
            self._exception_at = now()
        if not self._is_stopping:
            self.transcript.set_exception(member.pod, process.pid, process.rank, process.exception)
            self._inspection.add(member.pod, self._job.roles[self.positions[member].role], process)

    def printed(self, pod: str, label: str, text: bytes) -> None:
        if self._job.optional_workers and b"Traceback" in text:
            self._exception_at = now()
        # What ranks print on SIGTERM says nothing of why the run has ended.
        if not self._is_stopping:
            self.transcript.add_output(label, pod, text, now())

    def go_on_without(self, member: Member) -> bool:
        """Let a worker go whose ranks have all succeeded, and return whether that was possible."""
        if self._is_stopping or not self._has_succeeded(member):
            return False
        if self._job.has_launcher:
            # mpirun would kill the other ranks when it loses this worker's daemon.
            self._host.programs.pause_launcher()
            self._is_launcher_paused = True
        self._finished.add(member)
        return True

    def _has_succeeded(self, member: Member) -> bool:
        job = self._job
        labels = self._labels[member]
        role = job.roles[self.positions[member].role]
        if role.start == PER_POD:
            return self.positions[member].name in self._succeeded
        if role.start == PER_RANK:
            have_all_started = len(labels) >= role.ranks
        else:
            have_all_started = len(self._started) == job.launched_ranks
        return have_all_started and self._succeeded.issuperset(labels)

    def _rank_exited(self, member: Member, exited: RankExited) -> None:
        self._exited.add(exited.label)
        is_stalled = self._evidence.stalled_at is not None
        is_aborted = self._job.has_launcher and bool(self._evidence.program_code)
        is_failure = bool(exited.code) and not (self._is_stopping or is_stalled or is_aborted)
        if exited.code and is_failure:
            self._rank_failed(member, exited.label, exited.code)
        elif exited.code == 0 and not (self._is_stopping or member.departure):
            self._succeeded.add(exited.label)
            self.transcript.add_success(exited.label)
        # A launcher kills all ranks as soon as one has ended badly, also those that are still saving.
        ends_run = is_failure and not self._job.custom_launcher
        is_being_stopped = self._is_stopping or (member.departure is not None and not self._job.elastic)
        needs_stacks = self._is_taking_stacks or self._has_timed_out
        if needs_stacks or (self._has_launcher(member, exited.label) and (ends_run or is_being_stopped)):
            self._held.append((member, exited.pid))
        else:
            member.link.send(Release(exited.pid))

    def _rank_failed(self, member: Member, label: str, code: int) -> None:
        if self._job.custom_launcher:
            self.transcript.forget_failures_before(now() - _SURVIVED_SECONDS)
        self.transcript.add_failure(label, member.pod, code, now())
        self._has_timed_out = self._evidence.hang is None and bool(self._timed_out_ranks())
        may_go_on = self._job.custom_launcher and self._has_launcher(member, label)
        if self._evidence.failed_at is None and not may_go_on:
            self._evidence = replace(self._evidence, failed_at=now())

    def _has_launcher(self, member: Member, label: str) -> bool:
        """Whether a launcher has started the process of this label, and not the agent."""
        role = self._job.roles[self.positions[member].role]
        return self._job.has_launcher or (role.start == PER_POD and label.isdigit())

    def _timed_out_ranks(self) -> list[int]:
        return culprits.waited_in_vain(self.transcript.findings())

    def evidence(self) -> Evidence:
        evidence = self._evidence
        if not self._is_stopping:
            program_code = self._program_code()
            # A rank's own failure says more than that it was apart from the others.
            mistake = None if evidence.failed_at else self._inspection.mistake(has_ended=program_code == 0)
            evidence = replace(
                evidence,
                program_code=program_code,
                silent_since=self._progress.alive_at if self._are_all_reachable() else None,
                mistake=mistake,
                starts_launcher=self._inspection.starts_launcher,
            )
        if evidence.failed_at is not None and not self._is_stopping:
            evidence = replace(evidence, findings=self.transcript.findings())
        needed = (member for member in self.positions if member.id in self._members.workers)
        departures = [member.departure for member in needed if member.departure]
        return replace(evidence, departures=[] if self._job.elastic else departures)

    def _program_code(self) -> int | None:
        if self._job.has_launcher:
            have_all_succeeded = self._is_launcher_paused and len(self._succeeded) == len(self._started)
            return 0 if have_all_succeeded else self._evidence.program_code
        deciding = [member for member, each in self.positions.items() if self._job.roles[each.role].decides]
        if not self._finished.issuperset(deciding):
            return None
        have_succeeded = all(map(self._has_succeeded, deciding))
        return 0 if have_succeeded and self._evidence.failed_at is None else 1

    def _are_all_reachable(self) -> bool:
        return all(member.is_lost or member.link.silence < _REACHABLE_SILENCE for member in self.positions)

    async def watch(
        self,
        policy: Policy,
        note_hang: Callable[[Hang | None], None],
        next_growth: Callable[[], Growth],
    ) -> bool:
        """Return when the program has ended or has to be stopped, and say whether it has succeeded.

        :param note_hang: is told where the ranks are while some of them wait.
        """
        watching = background(self._inspection.watch_waits(self._busy_pods, self._ended_ranks, note_hang))
        try:
            return await self._watch(policy, next_growth)
        finally:
            watching.cancel()

    def _busy_pods(self) -> list[Member]:
        roles = self._job.roles
        needed = [member for member, each in self.positions.items() if roles[each.role].decides]
        pods = self.positions if self._job.has_launcher else needed
        return [member for member in pods if member not in self._finished]

    async def _watch(self, policy: Policy, next_growth: Callable[[], Growth]) -> bool:
        has_heard_all = False
        while True:
            if self._job.elastic:
                self.add_members()
                present = (each.name for member, each in self.positions.items() if not member.departure)
                self._host.list_workers(list(present))
            if self._has_timed_out:
                await self._take_stacks()
                self._release_held()
            if not self._are_all_reachable():
                self._evidence = replace(self._evidence, unreachable_at=now())
            evidence = self.evidence()
            if now() >= judge.stall_time(evidence, policy):
                await self._ask_for_steps()
                evidence = self.evidence()
            stop_time = judge.stop_time(evidence, policy)
            proof_time = math.inf if evidence.failed_at else self._inspection.tell_of_proof()
            if now() >= stop_time or (evidence.hang and evidence.failed_at is not None):
                break
            growth = self._after_exceptions(next_growth()) if self._may_grow(evidence) else Growth()
            if now() < growth.at:
                has_heard_all = False
                await self._changes.next(min(stop_time, proof_time, growth.at, self._note_early_exit()))
            elif has_heard_all:
                evidence = replace(evidence, newcomers=growth.newcomers)
                break
            else:
                has_heard_all = await self._hear_all(policy)
        self._evidence = evidence
        if judge.lacks_culprit(evidence):
            await self._catch_up()
            if self._has_timed_out:
                await self._take_stacks()
        elif judge.stall_time(evidence, policy) == stop_time and not evidence.newcomers:
            self._evidence = replace(evidence, stalled_at=now())
            await self._take_stacks()
        elif self._job.has_launcher and evidence.program_code and evidence.failed_at is None:
            # After MPI_Abort, the launcher can end before the exception of the rank that called it arrives.
            await self._changes.until(lambda: not self._running_ranks(), _LAST_OUTPUT_SECONDS)
        has_succeeded = judge.judge(self._evidence).cause == events.SUCCESS
        if not has_succeeded:
            self._is_stopping = True
            self._evidence = replace(self._evidence, findings=self.transcript.findings(fresh=True))
        return has_succeeded

    def _may_grow(self, evidence: Evidence) -> bool:
        """Once a rank has ended, the program is finishing or failing, and is left to do so."""
        is_sound = evidence.failed_at is None and not self._exited
        if not (self._job.optional_workers and is_sound):
            return False
        # Only a new attempt can end the ranks of a worker without the agent.
        return self._are_all_reachable() and all(member.has_agent for member in self.positions)

    def _after_exceptions(self, growth: Growth) -> Growth:
        """The exit of a rank that is being stopped does not count as its failure."""
        quiet_at = min(self._exception_at + _AFTER_EXCEPTION_SECONDS, growth.at + _LONGEST_GROWTH_DELAY)
        return growth._replace(at=max(growth.at, quiet_at))

    async def _hear_all(self, policy: Policy) -> bool:
        """Return whether every pod has answered, so that no report of a rank's end is held up."""

        def must_stop() -> bool:
            return now() >= judge.stop_time(self.evidence(), policy)

        pods = list(self.positions)
        answers = await self._members.ask(pods, messages.CATCH_UP, _ROLL_CALL_SECONDS, must_stop)
        return len(answers) == len(pods)

    async def _ask_for_steps(self) -> None:
        """A pod's last reading may be older than its last optimizer step."""
        if self._job.inspects_ranks:
            pods = [member for member in self.positions if member.has_agent]
            await self._members.ask(pods, messages.MEASURE, _MEASURE_SECONDS)

    async def _catch_up(self) -> None:
        """Wait for the reports that a broken connection has held up."""

        def has_news() -> bool:
            return not judge.lacks_culprit(self.evidence())

        await self._members.ask(list(self.positions), messages.CATCH_UP, _CATCH_UP_SECONDS, has_news)
        self._evidence = replace(self.evidence(), caught_up_at=now())

    def _note_early_exit(self) -> float:
        """Say once that some ranks have ended long before the others. Returns when to look again."""
        ended = self._ended_ranks()
        ranks = sum(label.isdigit() for label in self._started) if ended else 0
        if self._has_noted_early_exit or len(ended) == ranks:
            return math.inf
        due = self._progress.alive_at + _EARLY_EXIT_SECONDS
        if now() < due:
            return due
        self._has_noted_early_exit = True
        self._console.say(
            f"{hangs.spans(ended)} ended, and the others have been silent for {_EARLY_EXIT_SECONDS:.0f} s. "
            "If they wait in MPI_Init or a collective, they will wait until a time limit stops the job"
        )
        return math.inf

    def _ended_ranks(self) -> list[int]:
        return [int(label) for label in self._succeeded if label.isdigit()]

    def _running_ranks(self) -> dict[int, Member]:
        running = ((label, member) for label, member in self._started.items() if label not in self._exited)
        return {int(label): member for label, member in running if label.isdigit()}

    async def _take_stacks(self) -> None:
        self._is_taking_stacks = True
        is_stall = self._evidence.stalled_at is not None
        timed_out = list if is_stall else self._timed_out_ranks
        examining = background(
            self._inspection.examine_hang(list(self.positions), self._ended_ranks, timed_out)
        )
        examining.add_done_callback(lambda _: self._changes.notify())
        # A lead that is cut off has to kill its ranks at once, since a new attempt may be about to start.
        await self._changes.until(lambda: examining.done() or self._is_cut_off())
        is_abandoned = examining.cancel()
        self._is_taking_stacks = False
        has_timed_out = self._has_timed_out
        self._has_timed_out = False
        if is_abandoned or not (is_stall or has_timed_out) or not self._are_all_reachable():
            return
        hang = examining.result()
        if hang.pod is None and (member := self._started.get(str(hang.rank))):
            hang = replace(hang, pod=member.pod)
        self._evidence = replace(self._evidence, hang=hang)
        for line in hang.stacks:
            self._console.say(line)

    def _is_cut_off(self) -> bool:
        interruption = self._evidence.interruption
        return interruption is not None and interruption.word == events.CUT_OFF

    def _release_held(self) -> None:
        """Let a launcher go on that was kept waiting only for the stacks."""
        if self._job.has_launcher and not self._job.custom_launcher:
            return
        while self._held:
            member, pid = self._held.pop()
            member.link.send(Release(pid))

    async def stop(self, must_hurry: Callable[[], bool]) -> list[Member]:
        """Give the ranks and then the launcher the grace period, and kill what is left.

        :param must_hurry: says whether the grace period has to be cut short.
        :return: the pods in which a process did not end.
        """
        deadline = now() + self._job.grace
        pods = list(self.positions)
        if not must_hurry():
            await self._members.ask(pods, messages.DRAIN, self._job.grace, must_hurry)
        if self._launcher and not self._launcher.done() and self._job.custom_launcher:
            terminating = background(self._host.programs.terminate_launcher())
            terminating.add_done_callback(lambda _: self._changes.notify())
            await self._changes.until(lambda: terminating.done() or must_hurry(), deadline - now())
            terminating.cancel()
        answers = await self._members.ask(pods, messages.KILL)
        if self._launcher:
            await asyncio.wait([self._launcher], timeout=1)
            self._launcher.cancel()
        return [member for member, has_ended in answers.items() if not has_ended]

    def verdict(self) -> Verdict:
        verdict = judge.judge(self.evidence())
        blamed = {part.pod for part in (verdict.hang, verdict.mistake, *verdict.gpu_faults) if part}
        if verdict.culprit:
            blamed.add(verdict.culprit.host)
        if verdict.culprit and verdict.culprit.rank is not None:
            memory_bytes = self._monitor.memory_of(verdict.culprit.rank)
            verdict = replace(verdict, culprit=replace(verdict.culprit, memory_bytes=memory_bytes))
        nodes = {member.pod: member.node for member in self.positions if member.pod in blamed}
        return replace(verdict, output=self.transcript.last_lines(verdict), nodes=nodes)

    async def _guard_launcher(self) -> None:
        """Pause mpirun while a worker may have killed its daemon, or it would kill all ranks at once."""
        pods = list(self.positions)
        if self._job.launched_ranks is None or not all(member.has_agent for member in pods):
            return
        while True:
            await self._changes.until(
                lambda: any(each.seconds_out_of_touch > _PAUSE_SILENCE for each in pods)
            )
            self._host.programs.pause_launcher()
            await self._members.ask(pods, messages.CATCH_UP)
            if self._is_launcher_paused or any(member.departure for member in pods):
                return
            self._host.programs.resume_launcher()
            await asyncio.sleep(1)

    async def _launch(self) -> None:
        guarding = background(self._guard_launcher())
        try:
            code = await self._host.programs.run_launcher(self._launcher_printed)
        finally:
            guarding.cancel()
        await self._print_launcher_lines(self.transcript.end_of_launcher())
        if not self._is_stopping:
            self._evidence = replace(self._evidence, program_code=code)
        self._changes.notify()

    async def _launcher_printed(self, text: bytes) -> None:
        has_plain_ranks = not all(member.has_agent for member in self.positions)
        text = self.transcript.from_launcher(text, trusts_reports=has_plain_ranks and not self._is_stopping)
        await self._print_launcher_lines(text)

    async def _print_launcher_lines(self, text: bytes) -> None:
        self._progress.read(text, now())
        self.check_metrics(None, None)
        self.printed("", LAUNCHER, text)
        self._console.print(text)
        await self._console.flush()
