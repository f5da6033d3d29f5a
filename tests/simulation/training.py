"""The job's program: ranks that take steps together, and that wait or fail when one of them is missing."""

import asyncio
import enum
import json
import math

from airflow_mpi_provider.agent.output.lines import tag_of
from tests.simulation.schedules import STEP_SECONDS
from tests.simulation.world import Node, World

_LOST_PEER = "RuntimeError: Connection closed by peer"
_TIMED_OUT = "RuntimeError: Timed out waiting 40000ms for recv operation to complete"
_FEWEST_STEPS = 2
"""The steps that ranks take even if the last checkpoint was made at the end."""


class Activity(enum.Enum):
    TRAINING = enum.auto()
    UPLOADING = enum.auto()
    SAVING = enum.auto()
    EXITING = enum.auto()
    HANGING = enum.auto()
    FROZEN = enum.auto()
    ENDED = enum.auto()


def result_of(restarts: int) -> dict[str, int]:
    return {"generation": restarts}


class Rank:
    def __init__(self, generation: "Generation", number: int, size: int, pod: str, node: Node) -> None:
        self.generation = generation
        self.number = number
        self.size = size
        """How many ranks it has been told that there are."""
        self.pod = pod
        self.node = node
        self.activity = Activity.TRAINING
        self.reports: asyncio.Queue[bytes | int | None] = asyncio.Queue()
        """Its lines, and then its exit code as its wrapper gives that."""
        self.has_hung = False
        self.is_stuck = False
        """SIGKILL does not end it."""
        self.has_finished = False
        """It has done all its work, and exited with 0."""
        self.started_at = generation.world.now
        self.stopped_at = math.inf
        """From when it could write nothing more."""
        self.shown_failure_at = math.inf
        """When it printed an exception, or exited with another code than 0."""
        self.warned_at: float | None = None
        """When it got SIGTERM."""
        self.killed_by = ""
        """Who has killed it while it could still have saved its state."""
        self._world = generation.world
        self._note(f"starts in {pod} on {node.name}")

    def __str__(self) -> str:
        return f"rank {self.number} of generation {self.generation.restarts}"

    @property
    def is_running(self) -> bool:
        return self.activity is not Activity.ENDED

    @property
    def is_working(self) -> bool:
        return self.activity in (Activity.TRAINING, Activity.UPLOADING)

    def print(self, *lines: str) -> None:
        tag = tag_of(str(self.number))
        self.reports.put_nowait(b"".join(tag + line.encode() + b"\n" for line in lines))

    def finish(self) -> None:
        self.has_finished = True
        self._exit(0)

    def fail(self, exception: str, code: int = 1, exit_seconds: float = 0, print_seconds: float = 0) -> None:
        if not self.is_working:
            return
        self._note(f"raises {exception}")
        self.activity = Activity.EXITING
        self.generation.lose(self)
        self._world.loop.after(print_seconds, self._print_traceback, exception)
        self._world.loop.after(exit_seconds, self._exit_from, Activity.EXITING, code)

    def _print_traceback(self, exception: str) -> None:
        if self.activity is Activity.EXITING:
            self.shown_failure_at = self._world.now
            self.print("Traceback (most recent call last):", '  File "train.py", line 9, in step', exception)

    def hang(self, *, survives_sigkill: bool) -> None:
        self.activity = Activity.HANGING
        self.has_hung = True
        self.is_stuck = survives_sigkill
        if survives_sigkill:
            self.stopped_at = self._world.now

    def freeze(self) -> None:
        if self.is_running:
            self.activity = Activity.FROZEN

    def sigterm(self) -> None:
        schedule = self._world.schedule
        if not self.is_running or self.is_stuck or self.activity is Activity.FROZEN:
            return
        if not schedule.save_seconds:
            self._exit(143)
        elif self.is_working:
            self._note("saves")
            self.warned_at = self._world.now
            self.activity = Activity.SAVING
            code = schedule.code_after_save
            self._world.loop.after(schedule.save_seconds, self._exit_from, Activity.SAVING, code)

    def sigkill(self, sender: str, code: int | None = 137) -> None:
        if not self.is_running or self.is_stuck:
            return
        if self.is_working or self.activity is Activity.SAVING:
            self.killed_by = sender
        self._note(f"is killed by {sender}")
        self._exit(code)

    def _exit_from(self, activity: Activity, code: int) -> None:
        if self.activity is activity:
            self._exit(code)

    def _exit(self, code: int | None) -> None:
        self._note(f"exits with {code}")
        self.activity = Activity.ENDED
        self.stopped_at = self._world.now
        if code:
            self.shown_failure_at = min(self.shown_failure_at, self._world.now)
        self.reports.put_nowait(code)
        if not self.has_finished:
            self.generation.lose(self)

    def _note(self, text: str) -> None:
        self._world.note(str(self), text)


class Generation:
    """The ranks of one start."""

    def __init__(self, training: "Training", restarts: int) -> None:
        self.world = training.world
        self.restarts = restarts
        self.ranks: list[Rank] = []
        self.steps = 0
        self.began_at = self.world.now
        self.stepped_at = self.world.now
        """When the ranks last took a step, or else began."""
        self._training = training
        self._uploaded_steps = 0
        self._lost: list[Rank] = []
        self.world.loop.after(STEP_SECONDS, self._step)

    @property
    def size(self) -> int:
        return self.ranks[0].size

    def start_rank(self, number: int, size: int, pod: str, node: Node) -> Rank:
        rank = Rank(self, number, size, pod, node)
        self.ranks.append(rank)
        return rank

    def lose(self, gone: Rank) -> None:
        """Its connections close."""
        if self.world.schedule.victims_fail and gone not in self._lost:
            self._lost.append(gone)
            for rank in self._training_ranks():
                self.world.loop.after(self.world.chance.uniform(0.01, 0.5), self._notice_loss, rank, gone)

    def _notice_loss(self, rank: Rank, gone: Rank) -> None:
        if rank.activity is not Activity.TRAINING:
            return
        if gone.node.delivers_to(rank.node):
            rank.fail(_LOST_PEER)
        else:
            self.world.loop.after(1, self._notice_loss, rank, gone)

    def _training_ranks(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.activity is Activity.TRAINING]

    def _step(self) -> None:
        self.world.loop.after(STEP_SECONDS, self._step)
        for rank in self.ranks:
            if rank.activity is Activity.UPLOADING:
                self._upload(rank)
        ranks = self._training_ranks()
        are_all_here = len(ranks) == self.size
        timeout = self.world.schedule.collective_timeout
        if are_all_here and all(rank.node.talks_to(ranks[0].node) for rank in ranks):
            self._train(ranks)
        elif timeout and self.world.now >= self.stepped_at + timeout:
            for rank in ranks:
                rank.fail(_TIMED_OUT)

    def _train(self, ranks: list[Rank]) -> None:
        first, *others = sorted(ranks, key=lambda rank: rank.number)
        self.steps += 1
        self.stepped_at = self.world.now
        self._training.saved_steps += 1
        first.print(f"step {self._training.saved_steps}")
        if self._training.saved_steps < self.world.schedule.steps or self.steps < _FEWEST_STEPS:
            return
        for rank in others:
            rank.finish()
        first.activity = Activity.UPLOADING
        self._upload(first)

    def _upload(self, rank: Rank) -> None:
        if self._uploaded_steps < self.world.schedule.upload_steps:
            self._uploaded_steps += 1
            rank.print("uploading")
        else:
            rank.print(f"::result::{json.dumps(result_of(self.restarts))}")
            rank.finish()


class Training:
    def __init__(self, world: World) -> None:
        self.world = world
        self.generations: dict[int, Generation] = {}
        """By the number of restarts before each."""
        self.saved_steps = 0
        self.marks: set[str] = set()
        self.set_aside_at: list[float] = []
        """When a pod has moved incomplete saves."""

    @property
    def ranks(self) -> list[Rank]:
        return [rank for generation in self.generations.values() for rank in generation.ranks]

    def generation(self, restarts: int) -> Generation:
        if restarts not in self.generations:
            self.generations[restarts] = Generation(self, restarts)
        return self.generations[restarts]
