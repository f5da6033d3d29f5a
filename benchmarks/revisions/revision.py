"""A tree of this project's files, and the processes that run its code."""

import asyncio
import os
import subprocess
import sys
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from sandbox.layout import CHECKOUT, HOME, KUBECONFIG

_LONGEST_LINE = 2**20


class Reading(NamedTuple):
    measure: str
    """What was measured, with its unit."""
    value: float


Meter = Callable[[], Awaitable[list[Reading]]]
"""Each call measures one round of one row for one revision."""


@dataclass(frozen=True)
class Revision:
    name: str
    tree: Path

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {"PYTHONPATH": str(self.tree), "KUBECONFIG": str(KUBECONFIG)}

    async def python(self, *arguments: str | Path, errors: IO[bytes] | None = None) -> Process:
        """Start a Python that imports this revision, with pipes for its input and output."""
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", *arguments),
            cwd=self.tree,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            limit=_LONGEST_LINE,
        )

    def compile(self) -> None:
        """Write the bytecode now, so that the first round does not include that."""
        command = [sys.executable, "-m", "compileall", "-q", "airflow_mpi_provider"]
        subprocess.run(command, cwd=self.tree, check=True)


def exists(name: str) -> bool:
    command = ["git", "rev-parse", "--quiet", "--verify", "--end-of-options", f"{name}^{{commit}}"]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, check=False).returncode == 0


def export(name: str, folder: Path) -> Revision:
    """Put a commit's files into an empty folder. They share the checkout's sandbox."""
    archive = subprocess.run(["git", "archive", name], cwd=CHECKOUT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    (folder / ".sandbox").unlink(missing_ok=True)
    (folder / ".sandbox").symlink_to(HOME)
    return Revision(name, folder)
