"""A job's private folder, a part of which stands in for the pods' file system."""

import os
import re
import secrets
import shlex
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from airflow_mpi_provider.job.launch_plan import HOSTFILE
from airflow_mpi_provider.job.spec.code_archive import CodeArchive
from airflow_mpi_provider.job.spec.job import JobSpec

_PREFIX = "airflow-mpi-"
_FALLBACK = "/tmp"
_MAX_SOCKET_PATH = 107
_LONGEST_SOCKET = "999/run/ranks.socket"
"""Below the job's folder."""


class JobFolder:
    """Decides where everything goes. Nothing exists until `create`."""

    def __init__(self, spec: JobSpec, volumes: Mapping[str, Path]) -> None:
        """:param volumes: the folder for each path at which pods would have a volume."""
        self.volumes = volumes
        self.folder = _new_folder()
        self.root = self.folder / "root"
        self.bin = self.folder / "bin"
        self.home = self.folder / "home"
        self.tmp = self.folder / "tmp"
        self.key = self.folder / "key.pem"
        self.requirements = self.folder / "requirements.txt"
        self.python = Path(sys.executable) if _is_plain_word(sys.executable) else self.folder / "python"
        """The worker's Python, under a path that needs no quotes."""
        self._spec = spec
        self._working_dir = PurePosixPath(spec.working_dir or "/")

        contents = [PurePosixPath(path) for path in spec.files]
        if spec.code:
            contents.append(self._working_dir / "code")
        folders = {parent for path in contents for parent in path.parents}
        # The user's own folder serves as it is, unless something would have to be written into it.
        self._own_folder = self._on_volume(self._working_dir)
        if self._own_folder is None and spec.working_dir and Path(spec.working_dir).is_dir():
            self._own_folder = Path(spec.working_dir)
        self.working_dir = self.inside(str(self._working_dir))
        if self._own_folder and self._working_dir not in folders:
            self.working_dir = self._own_folder
        self.code = self.working_dir / "code"

        if spec.working_dir:
            folders.add(self._working_dir)
        # A folder that this machine has too, such as /etc, still means that one.
        new_folders = (each for each in folders if not (Path(each).exists() or self._on_volume(each)))
        moved = {*contents, HOSTFILE, *new_folders, *volumes, *self._checkpoint_paths}
        self._places = {str(path): self.inside(str(path)) for path in moved}
        for number, (path, folder) in enumerate(volumes.items()):
            # A program may store a checkpoint's path, so a link is used only in place of a path with spaces.
            self._places[path] = folder if _is_plain_word(str(folder)) else self.folder / f"volume-{number}"
        longest_first = sorted(self._places, key=len, reverse=True)
        names = "|".join(map(re.escape, longest_first))
        self._moved = re.compile(rf"(?<![^\s=:,;'\"(<>|&@])(?:{names})(?![^\s/:,;'\")<>|&])")

    @property
    def _checkpoint_paths(self) -> tuple[str, ...]:
        return self._spec.checkpoints.paths if self._spec.checkpoints else ()

    def _on_volume(self, path: PurePosixPath) -> Path | None:
        for mounted in (path, *path.parents):
            if str(mounted) in self.volumes:
                return self.volumes[str(mounted)] / path.relative_to(mounted)
        return None

    def inside(self, path: str) -> Path:
        # Normalising first keeps `..` from leading out.
        return self.root / os.path.normpath(f"/{path}").lstrip("/")

    def of_pod(self, number: str) -> Path:
        """Its name is short, since a Unix socket lies below it."""
        return self.folder / number

    def relocated(self, text: str) -> str:
        """The text, with every path of a file, a volume or the code changed to where that is here."""
        return self._moved.sub(lambda path: str(self._places[path[0]]), text)

    def relocated_words(self, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(self.relocated, words))

    def create(self, own_files: Mapping[Path, str | bytes]) -> None:
        self.folder.mkdir(mode=0o700)
        for folder in (self.bin, self.home, self.tmp, self.root, *self.volumes.values(), self.working_dir):
            # A mount may be of a single file.
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
        if self._spec.code and self._spec.code.archive:
            self._unpack_code(self._spec.code.archive)
        for path, content in own_files.items():
            write_file(path, content)
        for name, file in self._spec.files.items():
            write_file(self.inside(name), file.content, executable=file.executable)
        self._write_pythons()
        # These come last, so that nothing is written through one of the links.
        self._link_volumes()
        if self._own_folder and self._own_folder.is_dir() and self._own_folder != self.working_dir:
            _link_entries(self._own_folder, self.working_dir)

    def _unpack_code(self, archive: CodeArchive) -> None:
        self.code.mkdir()
        with tempfile.TemporaryFile(dir=self.folder) as packed:
            packed.writelines(archive.chunks())
            packed.seek(0)
            with tarfile.open(fileobj=packed) as members:
                for member in members:
                    if content := members.extractfile(member):
                        is_executable = bool(member.mode & 0o100)
                        write_file(self.code / member.name, content.read(), executable=is_executable)

    def _write_pythons(self) -> None:
        """Scripts that start the worker's Python. A link to it would lose the virtual environment."""
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
        for name in ("python", "python3"):
            beside = Path(sys.executable).with_name(name)
            if not (beside.exists() and beside.samefile(sys.executable)):
                write_file(self.bin / name, script, executable=True)
        if self.python.is_relative_to(self.folder):
            write_file(self.python, script, executable=True)

    def _link_volumes(self) -> None:
        for path, folder in self.volumes.items():
            if self._places[path] != folder:
                self._places[path].symlink_to(folder)
        # A path comes before the one that holds it, which then gets a link for each entry of its volume.
        for path in sorted({*self.volumes, *self._checkpoint_paths}, reverse=True):
            link = self.inside(path)
            link.parent.mkdir(parents=True, exist_ok=True)
            if path not in self.volumes:
                link.mkdir()
            elif link.exists():
                _link_entries(self.volumes[path], link)
            else:
                link.symlink_to(self.volumes[path])


def _link_entries(source: Path, target: Path) -> None:
    for entry in source.iterdir():
        link = target / entry.name
        if not os.path.lexists(link):
            link.symlink_to(entry)


def write_file(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(0o700 if executable else 0o600)


def existing_folders() -> list[Path]:
    """Those of all users' jobs, as far as this process shares their temporary folder."""
    parents = dict.fromkeys((tempfile.gettempdir(), _FALLBACK))
    return [folder for parent in parents for folder in Path(parent).glob(f"{_PREFIX}*")]


def _new_folder() -> Path:
    """In the system's temporary folder, or in /tmp if the job could not use a path below that."""
    name = f"{_PREFIX}{secrets.token_hex(8)}"
    folder = Path(tempfile.gettempdir(), name)
    fits_socket = len(os.fsencode(folder / _LONGEST_SOCKET)) <= _MAX_SOCKET_PATH
    # The path is put into shell lines, inside and outside of quotes.
    return folder if fits_socket and _is_plain_word(str(folder)) else Path(_FALLBACK, name)


def _is_plain_word(text: str) -> bool:
    return shlex.quote(text) == text
