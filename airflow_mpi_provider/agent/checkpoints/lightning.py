"""The incomplete saves of Lightning.

Lightning writes a checkpoint to the temporary folder and moves it, which is a copy when the target is on a
volume. With FSDP or DeepSpeed a checkpoint is a folder, which it writes in place. It then overwrites
last.ckpt, or links that name anew. Without a last.ckpt, ``ckpt_path="last"`` trains from the start.
"""

from __future__ import annotations

import contextlib
import os
import re
import zipfile
from pathlib import Path
from typing import Iterator

from .integrity import SHARD_INDEX, Integrity, has_unfinished_shards, head_of, integrity_of, is_truncated
from .saves import IncompleteSave
from .tree import Folder, Tree

_SUFFIX = ".ckpt"
_LAST = re.compile(r"last(-v\d+)?\.ckpt")
_DEFAULT_NAME = re.compile(rf"{_LAST.pattern}|.*\w=-?\d.*\.ckpt|hpc_ckpt_\d+\.ckpt|on_exception\.ckpt")
_VERSION_KEY = b"pytorch-lightning_version"
"""It is the third key of a checkpoint, and so lies within the file's first bytes."""
_OPTIMIZER_KEY = b"optimizer_states"
_LARGEST_STATE_BYTES = 64 * 1024 * 1024
_FSDP_STATE = "meta.pt"
_DEEPSPEED_SHARDS = "checkpoint"
_DEEPSPEED_TAG = "latest"


def incomplete_saves(tree: Tree) -> Iterator[IncompleteSave]:
    for folder in tree.folders.values():
        if any(name.endswith(_SUFFIX) for name in folder.names):
            yield from _in_folder(tree, folder)


def _in_folder(tree: Tree, folder: Folder) -> Iterator[IncompleteSave]:
    files = [folder.path / name for name in folder.files if name.endswith(_SUFFIX)]
    sharded = [each for each in tree.subfolders(folder) if each.path.suffix == _SUFFIX]
    has_fsdp = any(_FSDP_STATE in each.names for each in sharded)
    findings = {path: _damage_of_file(path) for path in files}
    findings.update({each.path: _damage_of_folder(tree, each, has_fsdp=has_fsdp) for each in sharded})
    damaged = {path: finding for path, finding in findings.items() if finding}
    intact = [path for path in findings if path not in damaged]
    for path, finding in damaged.items():
        replacement = _replacement(intact) if _LAST.fullmatch(path.name) else None
        yield IncompleteSave(path, finding, replacement)
    for name in filter(_LAST.fullmatch, folder.links):
        link = folder.path / name
        target = folder.path / os.readlink(link)
        is_broken = target in damaged or not target.exists()
        if is_broken and target.suffix == _SUFFIX and (replacement := _replacement(intact)):
            yield IncompleteSave(link, f"it leads to {target.name}, which is gone", replacement)
    if not any(map(_LAST.fullmatch, folder.names)):
        yield from _lost_last(folder, intact)


def _lost_last(folder: Folder, intact: list[Path]) -> Iterator[IncompleteSave]:
    """Lightning removes the link last.ckpt before it makes the new one."""
    newest = _replacement(intact)
    if newest is None or newest.is_dir():
        return
    # A checkpoint holds the paths of the files that ModelCheckpoint has written.
    state = _pickled_state(newest)
    if all(os.fsencode(f"{folder.path.name}/{name}") in state for name in (newest.name, "last.ckpt")):
        yield IncompleteSave(folder.path / "last.ckpt", "it is missing", newest)


def _damage_of_file(path: Path) -> str | None:
    if not is_truncated(path):
        return None
    is_lightnings = _DEFAULT_NAME.fullmatch(path.name) or _VERSION_KEY in head_of(path)
    return "it is truncated" if is_lightnings else None


def _damage_of_folder(tree: Tree, folder: Folder, *, has_fsdp: bool) -> str | None:
    """:param has_fsdp: this folder, or one beside it, is a checkpoint of Lightning's FSDP."""
    shards = tree.folders.get(folder.path / _DEEPSPEED_SHARDS)
    if shards and all(name.endswith("_states.pt") for name in shards.files) and not shards.folders:
        return _damage_of_deepspeed(folder, shards)
    if not (has_fsdp or _DEFAULT_NAME.fullmatch(folder.path.name)):
        return None
    if not folder.names:
        return "it is empty"
    if has_unfinished_shards(folder):
        return "its shards are not all whole"
    if SHARD_INDEX not in folder.names:
        return None
    if _FSDP_STATE in folder.names:
        return f"{_FSDP_STATE} is truncated" if is_truncated(folder.path / _FSDP_STATE) else None
    # Without that file it is a whole save of torch.distributed.checkpoint, which a program may call itself.
    return f"it lacks {_FSDP_STATE}" if has_fsdp or folder.path.name.startswith("epoch=") else None


def _damage_of_deepspeed(folder: Folder, shards: Folder) -> str | None:
    for name in shards.files:
        if is_truncated(shards.path / name):
            return f"{name} is truncated"
    tag = folder.path / _DEEPSPEED_TAG
    if _DEEPSPEED_TAG in folder.files and tag.stat().st_size:
        return None
    is_lightnings = shards.files or _DEFAULT_NAME.fullmatch(folder.path.name)
    return f"it lacks the file {_DEEPSPEED_TAG}" if is_lightnings else None


def _replacement(intact: list[Path]) -> Path | None:
    """The newest checkpoint that training can go on from, unless ``ckpt_path="last"`` finds that anyway."""
    newest_first = sorted(intact, key=lambda path: path.stat().st_mtime_ns, reverse=True)
    newest = next(filter(_can_resume, newest_first), None)
    return None if newest is None or _LAST.fullmatch(newest.name) else newest


def _can_resume(path: Path) -> bool:
    if path.is_dir():
        return (path / _FSDP_STATE).exists() or (path / _DEEPSPEED_TAG).exists()
    if integrity_of(path) is not Integrity.WHOLE or _VERSION_KEY not in head_of(path):
        return False
    # A checkpoint of save_weights_only has no optimizer.
    return _OPTIMIZER_KEY in _pickled_state(path)


def _pickled_state(path: Path) -> bytes:
    """All of a checkpoint but its tensors. It is only searched, and never loaded."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/data.pkl") and member.file_size <= _LARGEST_STATE_BYTES:
                return archive.read(member)
    return b""
