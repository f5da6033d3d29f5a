"""Recognises a program that manages its W&B runs itself. A run id from us could make that fail."""

import os
import re
from typing import Optional

_SOURCES = (".py", ".sh", ".yaml", ".yml")
_MAX_BYTES = 1024 * 1024
_OWN_RUNS = re.compile(
    rb"\bfork_from\b|\breinit\b|\bwandb[. ](?:agent|sweep)\b"
    rb"|(?<![\w.-])resume_from\\?[\"']?\s{0,9}[=:]|\?_step="
    rb"|\bresume\W{1,9}never\b"
)


def manages_runs(content: bytes) -> bool:
    """Whether this source forks or rewinds a run, starts several, or forbids resuming one.

    >>> manages_runs(b"wandb.init(fork_from=parent)"), manages_runs(b"wandb.init(); load(args.resume_from)")
    (True, False)
    """
    return b"wandb" in content.lower() and _OWN_RUNS.search(content) is not None


def first_file_in(folder: str) -> Optional[str]:
    """The path of one source file that manages its runs."""
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            if name.endswith(_SOURCES) and manages_runs(_start_of(path)):
                return path
    return None


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES)
    except OSError:
        return b""
