"""The pod's files that come from Secrets, which all of ``files`` do. No report may quote their lines."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from typing import Iterable, Iterator, Sequence

_MAX_CHARACTERS = 8 * 1024 * 1024
"""Of one file. A Secret holds 1 MiB at most."""
_MAX_FILES = 1000
"""Below one mount."""


class SecretFiles:
    """A program can reach one by a relative path, a link, a copy or ``python -c``, so texts are compared."""

    def __init__(self, mounts: Sequence[str]) -> None:
        paths = [path for mount in mounts for path in itertools.islice(_files_at(mount), _MAX_FILES)]
        self._lines = [_distinct_lines(text.split("\n")) for path in paths for text in _texts_in(path)]

    def hold(self, line: str, source: Iterable[str]) -> bool:
        """Whether this line of ``source`` is secret: a secret file has it, and most of that is in ``source``.

        A common line such as ``main()`` in an unrelated file is not.
        """
        candidates = [lines for lines in self._lines if line.strip() in lines]
        source_lines = _distinct_lines(source) if candidates else set()
        return any(2 * len(lines & source_lines) >= len(lines) for lines in candidates)


def read_lines(path: str) -> Iterator[str]:
    """There are none unless it is a regular file that can be read. Opening a pipe could block."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                room = _MAX_CHARACTERS
                while line := file.readline(room):
                    room -= len(line)
                    yield line


def _files_at(mount: str) -> Iterator[str]:
    yield mount
    for folder, _, names in os.walk(mount):
        yield from (os.path.join(folder, name) for name in names)


def _texts_in(path: str) -> list[str]:
    """The file, and the strings of a JSON object. The function of ``@task.mpi`` travels as one of those."""
    content = "".join(read_lines(path))
    try:
        return [content, *(value for value in json.loads(content).values() if isinstance(value, str))]
    except (ValueError, AttributeError, RecursionError):
        return [content]


def _distinct_lines(lines: Iterable[str]) -> set[str]:
    return {line.strip() for line in lines} - {""}
