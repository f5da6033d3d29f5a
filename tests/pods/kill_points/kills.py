"""Kills a forked training at a chosen point of its saves. This folder's programs run in a pod."""

import itertools
import os
import resource
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

_FILE_OPERATIONS = {
    *("open", "write", "close", "flush", "__exit__", "sendfile", "copy_file_range", "fsync"),
    *("mkdir", "rename", "replace", "remove", "unlink", "rmdir", "symlink"),
    *("write_record", "write_end_of_file", "serialize_file"),
}


class KillPoint(NamedTuple):
    change: int
    """How many changes of the folder come first."""
    size: int | None
    """If this is set, the process lives on until it writes past this offset of any file."""
    rank: int = 0


def entries(folder):
    """The size of each file, or the target of each link, by its path within the folder."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            try:
                size = None if path.is_dir() else path.lstat().st_size
                found[str(path.relative_to(folder))] = str(path.readlink()) if path.is_symlink() else size
            except FileNotFoundError:
                continue  # Another rank has just removed it.
    return found


def arm(folder, point):
    """Look at the folder before and after each file operation, and die at the point."""
    seen = entries(folder)
    changes = itertools.count(1)

    def look(frame, event, function):
        nonlocal seen
        if not event.startswith("c_") or function.__name__ not in _FILE_OPERATIONS:
            return
        earlier = seen
        seen = entries(folder)
        if seen != earlier and next(changes) == point.change:
            _die(point)

    if point.change:
        sys.setprofile(look)
    else:
        _die(point)


def _die(point):
    sys.setprofile(None)
    if point.size is None:
        os.kill(os.getpid(), signal.SIGKILL)
    # The kernel writes up to the limit, and then ends the process without running any of its code.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (point.size, point.size))


class Ended(NamedTuple):
    was_killed: bool
    told: list[str]
    """The lines that the ranks have given to ``tell``, and their exceptions."""

    def last(self, word, default=None):
        values = [line.partition(" ")[2] for line in self.told if line.startswith(f"{word} ")]
        return values[-1] if values else default


def run_forked(train, ranks):
    """Run ``train(rank, tell)`` in a child for each rank."""
    reader, writer = os.pipe()
    children = [os.fork() or _as_child(train, rank, writer) for rank in range(ranks)]
    os.close(writer)
    with os.fdopen(reader) as pipe:
        told = pipe.read().splitlines()
    statuses = [os.waitpid(child, 0)[1] for child in children]
    return Ended(any(map(os.WIFSIGNALED, statuses)), told)


def _as_child(train, rank, writer):
    def tell(line):
        os.write(writer, f"{line}\n".encode())

    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        train(rank, tell)
    except BaseException:
        tell(f"raised {traceback.format_exc()[-1500:]!r}")
    finally:
        os._exit(0)
