"""Removing what killed ranks have left in ``/dev/shm``, which would fill it after a few restarts."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator, Sequence

from .process_table import Process

_FOLDER = "/dev/shm"
_OF_A_LIBRARY = re.compile(
    r"torch_|nccl-|vader_segment|sm_segment|psm\d?_|ucx_|mpich_|Intel_MPI_|sem\.(mp|loky)-"
)


class SharedMemory:
    """What the folder holds when this is made stays."""

    def __init__(self) -> None:
        self._earlier = set(_entries())

    def clean(self, others: Sequence[Process]) -> None:
        """:param others: the processes that are no part of the program, and may have made files too."""
        in_use = {path for each in others for path in (*each.open_files(), *each.mapped_files())}
        for path in _entries():
            # Beside another process, only a name shows that a file was a rank's.
            is_of_a_rank = not others or _OF_A_LIBRARY.match(os.path.basename(path))
            if is_of_a_rank and path not in self._earlier and path not in in_use:
                remove = os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink
                with contextlib.suppress(OSError):
                    remove(path)


def _entries() -> Iterator[str]:
    """A folder comes after its contents. A volume that is mounted inside is not entered."""
    found = []
    for folder, folders, files in os.walk(_FOLDER):
        folders[:] = [name for name in folders if not os.path.ismount(os.path.join(folder, name))]
        found += [os.path.join(folder, name) for name in (*folders, *files)]
    return reversed(found)
