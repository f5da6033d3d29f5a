"""Whether a file was written to its end, as far as its format shows that. No tensor is read."""

from __future__ import annotations

import enum
import json
import os
import pickle
from pathlib import Path
from typing import Any, BinaryIO

from .tree import Folder

_HEAD_BYTES = 1024
_ZIP_START = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22
_LONGEST_ZIP_COMMENT = 65_535
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000
"""The safetensors format allows no longer one."""
SHARD_SUFFIX = ".distcp"
SHARD_INDEX = ".metadata"


class Integrity(enum.Enum):
    WHOLE = enum.auto()
    TRUNCATED = enum.auto()
    UNKNOWN = enum.auto()
    """It has another format than its name suggests, or cannot be read."""


def head_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def integrity_of(path: Path) -> Integrity:
    """The file is JSON or safetensors if its name says so, and otherwise one of ``torch.save``."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            # A node that dies can leave zeros in place of the data that it had not sent.
            if not head.strip(b"\0"):
                return Integrity.TRUNCATED
            if path.suffix == ".json":
                return _of_json(head + file.read())
            if path.suffix == ".safetensors":
                return _of_safetensors(file, head)
            return _of_zip(file, head)
    except OSError:
        return Integrity.UNKNOWN


def is_truncated(path: Path) -> bool:
    return integrity_of(path) is Integrity.TRUNCATED


def _of_json(text: bytes) -> Integrity:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return Integrity.TRUNCATED if text.startswith(b"{") else Integrity.UNKNOWN
    return Integrity.WHOLE


def _of_zip(file: BinaryIO, head: bytes) -> Integrity:
    if not _ZIP_START.startswith(head[: len(_ZIP_START)]):
        return Integrity.UNKNOWN
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _ZIP_END_BYTES - _LONGEST_ZIP_COMMENT))
    tail = file.read()
    start = tail.rfind(_ZIP_END)
    record = tail[start : start + _ZIP_END_BYTES]
    comment_bytes = int.from_bytes(record[-2:], "little")
    is_whole = start >= 0 and start + _ZIP_END_BYTES + comment_bytes == len(tail)
    return Integrity.WHOLE if is_whole else Integrity.TRUNCATED


def _of_safetensors(file: BinaryIO, head: bytes) -> Integrity:
    """The file has its header's length, the header in JSON, and then the tensors that the header lists."""
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if length > _LONGEST_HEADER or head[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        return Integrity.UNKNOWN
    size = file.seek(0, os.SEEK_END)
    if size < _LENGTH_BYTES + length:
        return Integrity.TRUNCATED
    file.seek(_LENGTH_BYTES)
    try:
        header = json.loads(file.read(length))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        whole_size = _LENGTH_BYTES + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        return Integrity.UNKNOWN
    return Integrity.TRUNCATED if size < whole_size else Integrity.WHOLE


def has_unfinished_shards(folder: Folder) -> bool:
    """Whether this is a folder of ``torch.distributed.checkpoint`` that was not written to its end."""
    shards = [folder.path / name for name in folder.files if name.endswith(SHARD_SUFFIX)]
    if not shards or SHARD_INDEX not in folder.names:
        return bool(shards)
    index = folder.path / SHARD_INDEX
    try:
        # The index is written last. A newer shard comes from a copy, or from a second save to this folder.
        indexed_at = index.stat().st_mtime_ns
        newer = [shard for shard in shards if shard.stat().st_mtime_ns >= indexed_at]
        sizes = _shard_sizes(index) if newer else {}
        return any(shard.stat().st_size < sizes.get(shard.name, 0) for shard in newer)
    except OSError:
        return False


class _Inert:
    """Stands in for every class and function that a pickle names, so that none of them is run."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return _Inert


def _shard_sizes(index: Path) -> dict[str, int]:
    """Empty if the index is not understood."""
    sizes: dict[str, int] = {}
    try:
        with index.open("rb") as file:
            metadata = _InertUnpickler(file).load()
        for item in metadata.state["storage_data"].values():
            name = item.state["relative_path"]
            sizes[name] = max(sizes.get(name, 0), item.state["offset"] + item.state["length"])
    except Exception:  # A damaged pickle can raise any exception.
        return {}
    return sizes
