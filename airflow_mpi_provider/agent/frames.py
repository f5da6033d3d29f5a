"""The frames between the agent's processes: two lengths, a JSON object with a ``kind``, and raw bytes."""

from __future__ import annotations

import json
import struct
from typing import Any, Dict

MAX_BYTES = 1024 * 1024
_LENGTHS = struct.Struct("!II")

Fields = Dict[str, Any]


class MessageError(Exception):
    """Nothing more can be read from this connection."""


def encode(fields: Fields, payload: bytes = b"") -> bytes:
    header = json.dumps(fields, separators=(",", ":")).encode()
    _check_size(len(header) + len(payload))
    return _LENGTHS.pack(len(header), len(payload)) + header + payload


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise MessageError(f"a message of {size} bytes is past the limit of {MAX_BYTES}")


class Parser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Fields, bytes]]:
        """The messages that this data completes.

        :raises MessageError: as soon as it is clear that the data is no message.
        """
        found = []
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            header, payload = _LENGTHS.unpack_from(buffer)
            _check_size(header + payload)
            middle = _LENGTHS.size + header
            if len(buffer) < middle + payload:
                break
            found.append((_fields(buffer[_LENGTHS.size : middle]), bytes(buffer[middle : middle + payload])))
            del buffer[: middle + payload]
        return found


def _fields(header: bytearray) -> Fields:
    try:
        fields = json.loads(header)
    except (ValueError, RecursionError):
        raise MessageError("a message's header is not JSON") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("kind"), str):
        raise MessageError("a message has no kind")
    return fields
