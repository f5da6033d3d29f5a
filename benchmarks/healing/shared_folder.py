"""The folder through which the benchmark and a job's ranks talk."""

import asyncio
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

MOUNT = "/shared"
MARKS = f"{MOUNT}/marks"
COMMAND = ("python", f"{MOUNT}/program.py")
CRASH_CODE = 42

_PROGRAM = Path(__file__).with_name("program.py")


@dataclass(frozen=True)
class Mark:
    what: str
    at: float
    rank_started_at: float
    ranks: int

    @classmethod
    def parse(cls, line: str) -> "Mark":
        what, at, rank_started_at, ranks = line.split()
        return cls(what, float(at), float(rank_started_at), int(ranks))


class SharedFolder:
    def __init__(self, path: Path, program: Path = _PROGRAM) -> None:
        self.path = path
        shutil.copy(program, path / _PROGRAM.name)
        (path / "marks").touch()

    def ask_rank_to(self, fault: str) -> None:
        (self.path / fault).touch()

    def marks(self, what: str, *, of_ranks_after: float) -> list[Mark]:
        """Older ranks are left out, because those on a node that is cut off may go on stepping."""
        whole_lines = (self.path / "marks").read_text().split("\n")[:-1]
        marks = map(Mark.parse, whole_lines)
        return [mark for mark in marks if mark.what == what and mark.rank_started_at > of_ranks_after]

    async def first_step(self, *, of_ranks_after: float, deadline: float) -> Mark | None:
        while not (steps := self.marks("step", of_ranks_after=of_ranks_after)):
            if time.time() > deadline:
                return None
            await asyncio.sleep(0.25)
        return steps[0]
