"""The work on one training's folder. Every call blocks for as long as the volume does.

The program sees only the subfolder ``checkpoints``. Beside it, ``incomplete`` has the saves that were moved
aside, and ``.airflow-mpi`` has the agent's own files.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

from . import hugging_face, lightning
from .answers import Outcome
from .contents import contents_of
from .saves import IncompleteSave
from .tree import Tree

CACHE_SECONDS = 10.0
"""How long a pod looks for the mark of another. A network file system may show a new file late."""
COPY_SECONDS = 300.0
_POLL_SECONDS = 0.5
_COPY_BYTES = 8 * 1024 * 1024
_MOST_NOTICES = 20
_DRAFTS = "draft-"


class TrainingFolder:
    def __init__(self, path: Path, cancelled: threading.Event) -> None:
        """:param cancelled: is set once nobody waits for the work, since ranks may then start."""
        self._path = path
        self._checkpoints = path / "checkpoints"
        self._own = path / ".airflow-mpi"
        self._trainer_note = self._own / "runs-trainer"
        self._cancelled = cancelled

    def write_mark(self, name: str) -> Outcome:
        self._create(self._own / name)
        return Outcome()

    def find_mark(self, name: str) -> Outcome:
        """Each mark has a new name, so no client has cached that it is missing."""
        deadline = time.monotonic() + CACHE_SECONDS
        while not (self._own / name).exists():
            if time.monotonic() > deadline or self._cancelled.wait(_POLL_SECONDS):
                return Outcome(lacks_mark=True)
            # Opening a folder makes an NFS client check what it has cached of it.
            for folder in (self._path, self._own):
                with contextlib.suppress(FileNotFoundError):
                    os.listdir(folder)
        return Outcome()

    def note_trainer(self) -> Outcome:
        self._create(self._trainer_note)
        return Outcome()

    def _create(self, path: Path) -> None:
        self._make_folder(path.parent)
        path.open("ab").close()

    def _make_folder(self, path: Path) -> None:
        """It gets the permissions of the training's folder, since a later try may run as another user."""
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            with contextlib.suppress(OSError):
                shutil.copymode(self._path, path)

    def survey(self) -> Outcome:
        tree = Tree(self._checkpoints)
        return self._summary(tree, self._incomplete_saves(tree))

    def set_aside(self) -> Outcome:
        """Move the incomplete saves, and survey what stays. No rank may be running."""
        tree = Tree(self._checkpoints)
        saves = self._incomplete_saves(tree)
        notices = [self._set_aside(save) for save in saves]
        if len(notices) > _MOST_NOTICES:
            notices[_MOST_NOTICES:] = [f"{len(notices) - _MOST_NOTICES} more saves were incomplete"]
        if not tree.is_whole:
            notices.append(
                "the folder of checkpoints has too many files to list them all, so an incomplete save may "
                "remain, and an hour of running counts as progress"
            )
        outcome = self.survey() if saves else self._summary(tree, saves)
        return outcome._replace(notices=notices)

    def _incomplete_saves(self, tree: Tree) -> list[IncompleteSave]:
        of_trainer = hugging_face.incomplete_saves(tree, has_run_trainer=self._trainer_note.exists())
        return [*of_trainer, *lightning.incomplete_saves(tree)]

    def _summary(self, tree: Tree, saves: list[IncompleteSave]) -> Outcome:
        if not tree.is_whole:
            return Outcome()
        return Outcome(contents_fields=contents_of(tree, {save.path for save in saves}))

    def _set_aside(self, save: IncompleteSave) -> str:
        """Returns the line for the log."""
        name = save.path.relative_to(self._checkpoints)
        subject = f"the save {name} was cut short ({save.finding})"
        try:
            if save.replacement:
                return ". ".join((subject, *self._replace(save.path, save.replacement)))
            return f"{subject}. {self._move(save.path)}"
        except OSError as error:
            return f"{subject}. It could not be moved aside: {error}"

    def _replace(self, path: Path, whole: Path) -> list[str]:
        """The new one is ready before the old one is moved, so that a fault meanwhile changes nothing."""
        self._make_folder(self._own)
        for left_by_a_fault in self._own.glob(f"{_DRAFTS}*"):
            shutil.rmtree(left_by_a_fault, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=self._own) as drafts:
            draft = Path(drafts, path.name)
            kind = "link to" if path.is_symlink() else "copy of"
            try:
                if path.is_symlink():
                    draft.symlink_to(whole.name)
                else:
                    # Lightning would write its next save through a link, and so overwrite the whole one.
                    self._copy(whole, draft, time.monotonic() + COPY_SECONDS)
            except OSError as error:
                failure = f"Resume from {whole.name}, which could not take its place: {error}"
                return [*self._move_if_present(path), failure]
            moved = self._move_if_present(path)
            self._rename(draft, path)
        return [*moved, f"A {kind} {whole.name} has taken its place"]

    def _move_if_present(self, path: Path) -> list[str]:
        return [self._move(path)] if os.path.lexists(path) else []

    def _copy(self, source: Path, target: Path, deadline: float) -> None:
        if source.is_dir():
            target.mkdir()
            for entry in source.iterdir():
                self._copy(entry, target / entry.name, deadline)
            return
        with source.open("rb") as reader, target.open("xb") as writer:
            while data := reader.read(_COPY_BYTES):
                if time.monotonic() > deadline or self._cancelled.is_set():
                    raise TimeoutError(f"copying took more than {COPY_SECONDS:.0f} s")
                writer.write(data)

    def _move(self, path: Path) -> str:
        """Each move has a folder of its own, so nothing is overwritten. Returns a sentence for the log."""
        incomplete = self._path / "incomplete"
        self._make_folder(incomplete)
        numbers = [int(name) for name in os.listdir(incomplete) if name.isascii() and name.isdigit()]
        folder = incomplete / str(max(numbers, default=0) + 1)
        folder.mkdir()
        target = folder / path.relative_to(self._checkpoints)
        target.parent.mkdir(parents=True, exist_ok=True)
        self._rename(path, target)
        return f"It was moved to {target.relative_to(self._path)}, beside the folder of checkpoints"

    def _rename(self, path: Path, target: Path) -> None:
        if self._cancelled.is_set():
            raise TimeoutError("the volume was too slow")
        path.rename(target)
