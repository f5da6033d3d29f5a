"""What ranks have left in the background, and whose hold on their output would keep the job from ending."""

from __future__ import annotations

from typing import Sequence

from .process_table import Process, ProcessTable
from .processes import RANK_VARIABLES
from .rank import WRAPPER_NAME

_NO_RANKS = ("ssh", "kubectl")


def idle_daemons(table: ProcessTable, processes: Sequence[Process]) -> list[Process]:
    """MPI's daemons among these processes, if none of them has a rank left."""
    daemons = [process for process in processes if process.is_mpi_daemon]
    children = (child for daemon in daemons for child in table.children(daemon.pid))
    has_rank = any(child not in daemons and child.name not in _NO_RANKS for child in children)
    return [] if has_rank else daemons


def holding_output(orphans: Sequence[Process], daemons: Sequence[Process]) -> list[Process]:
    """The orphans that have a rank's output open: a terminal, or a pipe that a daemon or a wrapper reads.

    A wrapper ends by itself, once it has passed the last line on. Hydra leaves its pipes on further
    descriptors, so it also waits for a process whose output is redirected.
    """
    wrappers = [process for process in orphans if process.name == WRAPPER_NAME]
    pipes = {
        name for reader in (*daemons, *wrappers) for name in reader.open_files() if name.startswith("pipe:")
    }
    return [
        process
        for process in orphans
        if process not in wrappers
        and process not in daemons
        and (not daemons or process.has_variable(*RANK_VARIABLES))
        and any(name in pipes or name.startswith("/dev/pts/") for name in process.open_files())
    ]
