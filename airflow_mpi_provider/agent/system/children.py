"""Adopting child processes, and learning how they have ended."""

from __future__ import annotations

import contextlib
import os

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """A descendant that outlives its parent then becomes a child of this process.

    :raises ImportError: if this Python was built without ctypes.
    """
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_code_of(status: int) -> int:
    """The exit code that a shell would give for this status of ``waitpid``."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def reap() -> list[tuple[int, int]]:
    """The ids of the children that have ended since the last call, with their exit codes."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            ended.append((pid, exit_code_of(status)))
    return ended
