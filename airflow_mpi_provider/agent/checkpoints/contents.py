"""Which files count as checkpoints for the restart budget.

A program may save under any name, so every file counts unless its name shows that it is something else.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from pathlib import Path, PurePath
from typing import Collection

from .answers import Contents
from .tree import Tree

_TEXT = r"\.(json|jsonl|ya?ml|toml|ini|cfg|txt|csv)"
_LOG = re.compile(
    rf".+\.(log|out|err)(\.\d+)?|(.+[-_.])?(logs?|stdout|stderr|metrics)([-_.].*)?{_TEXT}|log|stdout|stderr"
    r"|.*tfevents.*|.+\.wandb|mlflow\.db.*|.+\.trace\.json(\.gz)?|core(\.\d+)?"
)
_TEMPORARY = re.compile(
    r".*[-_.](tmp|temp|partial|incomplete)([-_.].*)?|\.?(tmp|temp)([-_.].*)?|\.tmp\w+|tmp\w{8}"
    r"|.+\.(part|lock|pid|swp)|.+~|\.nfs[0-9a-f]+"
)
_CONFIGURATION = re.compile(
    rf"(.+[-_.])?(config|configuration|args|arguments|hparams|hyperparameters|options|settings){_TEXT}"
    r"|params\.ya?ml|training_args\.bin|readme\.md|requirements\.txt|.+\.(py|sh)"
    r"|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|special_tokens_map\.json|added_tokens\.json"
    r"|chat_template\.jinja"
)
_FOLDER_OF_LOGS = re.compile(
    r"(.+[-_])?logs?|tensorboard|tb|wandb|mlruns|mlartifacts|\.aim|\.neptune|\.hydra|\.?comet.*|dvclive"
)
_SAVE_AMONG_LOGS = re.compile(r".*(ckpt|checkpoint).*|.+\.(pt|pth|safetensors|keras|h5)")
"""Lightning and others save into their logger's folder by default."""


def counts(path: PurePath) -> bool:
    """:param path: a file's path within the program's folder."""
    *folders, name = (part.lower() for part in path.parts)
    if _LOG.fullmatch(name) or _CONFIGURATION.fullmatch(name):
        return False
    if any(map(_TEMPORARY.fullmatch, (*folders, name))):
        return False
    for depth, folder in enumerate(folders):
        if _FOLDER_OF_LOGS.fullmatch(folder):
            return any(map(_SAVE_AMONG_LOGS.fullmatch, (*folders[depth + 1 :], name)))
    return True


def contents_of(tree: Tree, incomplete: Collection[Path]) -> Contents:
    """:param incomplete: the files and folders to leave out."""
    contents = Contents()
    for folder in tree.folders.values():
        if any(path in incomplete for path in (folder.path, *folder.path.parents)):
            continue
        for name in folder.files:
            path = folder.path / name
            relative = path.relative_to(tree.root)
            if path not in incomplete and counts(relative):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    contents = _with_file(contents, relative, path.stat())
    return contents


def _with_file(contents: Contents, path: PurePath, status: os.stat_result) -> Contents:
    description = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    digest = int.from_bytes(hashlib.sha256(description).digest()[:8], "big")
    return Contents(contents.files + 1, max(contents.newest, status.st_mtime_ns), contents.digest ^ digest)
