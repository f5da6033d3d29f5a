"""The variables in which one rank differs from its launcher, where one pod hosts the ranks of several roles.

The local back end writes them into the scripts' folder. A file has entries that end with a zero byte:
``NAME=value`` sets a variable, and ``NAME`` removes it.
"""

from __future__ import annotations

import contextlib
import os
from typing import Mapping


def path_of(scripts: str, rank: str) -> str:
    return f"{scripts}/rank-{rank}.variables"


def encode_changes(changes: Mapping[str, str | None]) -> bytes:
    entries = (name if value is None else f"{name}={value}" for name, value in changes.items())
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)


def apply_changes(path: str, env: dict[bytes, bytes]) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        for entry in file.read().split(b"\0"):
            name, equals, value = entry.partition(b"=")
            if equals:
                env[name] = value
            else:
                env.pop(name, None)
