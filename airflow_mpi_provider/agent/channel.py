"""The form that events have in a log.

An event is JSON, cut into lines that a container runtime does not split, so that a number of last lines is
sure to hold a whole one. Each line names the pod that wrote it, so another job's lines are never taken for
events: ``::airflow-mpi::event POD VERSION KIND PIECE PIECES TEXT``.
"""

from __future__ import annotations

import base64
import json
import re
import zlib
from typing import NamedTuple

from . import events
from .measures import Overview
from .output.lines import CONTROL

CONTAINER = "airflow-mpi-events"
"""The container of the lead's pod whose log holds only events."""
PIECE_LENGTH = 15_000
STATE_TAILS = (4, 96)
"""The first number of last lines of that log holds a usual state, and the second the largest."""

_MAX_OVERVIEW_BYTES = 4 * 1024 * 1024
_PIECE = re.compile(r"(\d{1,4}) (\w{1,40}) (\d{1,4}) (\d{1,4}) (.*)", re.DOTALL)


class Received(NamedTuple):
    kind: str
    """The name of its class in `events`."""
    text: str


def line_start(pod: str) -> str:
    return f"{CONTROL}event {pod} "


def _json(value: object) -> str:
    """Dataclasses become objects."""
    return json.dumps(value, separators=(",", ":"), default=vars)


def pack(overview: Overview) -> events.PackedOverview:
    return events.PackedOverview(base64.b64encode(zlib.compress(_json(overview).encode())).decode())


def unpack(event: events.PackedOverview) -> bytes:
    """The overview's JSON.

    :raises ValueError: or ``zlib.error``, if it is damaged.
    """
    return zlib.decompressobj().decompress(base64.b64decode(event.packed), _MAX_OVERVIEW_BYTES)


def encode(event: events.Event, pod: str) -> bytes:
    text = _json(event)
    pieces = [text[start : start + PIECE_LENGTH] for start in range(0, len(text), PIECE_LENGTH)]
    start = f"{line_start(pod)}{events.VERSION} {type(event).__name__}"
    lines = (f"{start} {number} {len(pieces)} {piece}\n" for number, piece in enumerate(pieces))
    return "".join(lines).encode()


class Assembler:
    """Puts the lines of one pod's events together. An event that lacks a line is dropped."""

    def __init__(self, pod: str) -> None:
        self.line_start = line_start(pod)
        self._pieces: list[str] = []

    def feed(self, line: str) -> Received | None:
        """The event that this line completes. The line starts with `line_start`."""
        match = _PIECE.fullmatch(line, len(self.line_start))
        if match is None or int(match[1]) != events.VERSION:
            return None
        number = int(match[3])
        if number != len(self._pieces):
            self._pieces = []
        if number == len(self._pieces):
            self._pieces.append(match[5])
        if len(self._pieces) != int(match[4]):
            return None
        text = "".join(self._pieces)
        self._pieces = []
        return Received(match[2], text)
