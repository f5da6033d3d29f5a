"""One listing of the program's folder and all below it."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple, Sequence

MOST_ENTRIES = 100_000
_LISTING_SECONDS = 20.0
_NOT_ENTERED = (".git", ".cache", "__pycache__")


class Folder(NamedTuple):
    path: Path
    files: Sequence[str]
    folders: Sequence[str]
    links: Sequence[str]
    """Symbolic links, which are never followed."""

    @property
    def names(self) -> list[str]:
        return [*self.files, *self.folders, *self.links]


class Tree:
    """Upper folders are listed first, so a listing that reaches a limit lacks only the deepest ones."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: dict[Path, Folder] = {}
        self.is_whole = False
        self._list()

    def _list(self) -> None:
        deadline = time.monotonic() + _LISTING_SECONDS
        room = MOST_ENTRIES
        pending = deque([self.root])
        while pending:
            folder = _read_folder(pending.popleft(), room + 1)
            if folder is None:
                continue
            room -= len(folder.names)
            if room < 0:
                return
            self.folders[folder.path] = folder
            pending.extend(folder.path / name for name in folder.folders if name not in _NOT_ENTERED)
            if pending and time.monotonic() > deadline:
                return
        self.is_whole = True

    def subfolders(self, folder: Folder) -> list[Folder]:
        """Those that could be listed."""
        paths = (folder.path / name for name in folder.folders)
        return [self.folders[path] for path in paths if path in self.folders]


def _read_folder(path: Path, most: int) -> Folder | None:
    """Returns None for a folder that the program has just removed, or that this user may not read."""
    files: list[str] = []
    folders: list[str] = []
    links: list[str] = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        with os.scandir(path) as entries:
            for entry in itertools.islice(entries, most):
                if entry.is_symlink():
                    links.append(entry.name)
                elif entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_file():
                    files.append(entry.name)
        return Folder(path, sorted(files), sorted(folders), sorted(links))
    return None
