"""Follows the local paths in ``requirements``, before anything is created.

The files that ``-r`` and ``-c`` name are read into one list of lines. Any other path is only checked.
"""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_mpi_provider.agent.preparation import requirement_lines as syntax
from airflow_mpi_provider.agent.preparation.requirement_lines import Reference
from airflow_mpi_provider.job.spec.code import Code
from airflow_mpi_provider.job.spec.files import MAX_FILES_BYTES, TOO_LARGE, local_path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Surroundings:
    """What the other parameters say about the files that a pod will have."""

    base_dir: Path
    code: Code | None
    has_setup: bool
    """`setup` may create any file."""
    starts_in_root: bool
    """Any other working folder may hold files of the image."""
    given_paths: Collection[str]
    """Those of ``files`` and ``mounts``."""

    @property
    def code_folder(self) -> Path | None:
        return self.code.folder.resolve() if self.code and self.code.folder else None

    @property
    def fetches_code(self) -> bool:
        """Whether only a pod can tell what the code holds."""
        return self.code is not None and self.code.folder is None

    def name_in_code(self, path: Path) -> str | None:
        """The path from the code's folder, or None if it lies outside."""
        folder = self.code_folder
        whole = (
            path.resolve() if path.is_dir() and not path.is_symlink() else path.parent.resolve() / path.name
        )
        for candidate in (Path(os.path.normpath(path.absolute())), whole):
            if folder and candidate.is_relative_to(folder):
                return str(candidate.relative_to(folder))
        return None

    def sends(self, name: str | None) -> bool:
        return self.code is not None and name is not None and self.code.sends(name)

    def may_provide(self, path: str) -> bool:
        """Whether something other than the code may put this relative path into a pod."""
        first_part = os.path.normpath(path).split("/")[0]
        return self.has_setup or any(given.split("/")[1] == first_part for given in self.given_paths)


class RequirementFiles:
    """:raises ValueError: from any method, if a file is not valid or will not be in the pods."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._read: set[tuple[Path, bool]] = set()

    def of_file(self, path: Path, *, is_constraint: bool = False) -> Iterator[str]:
        key = (path.resolve(), is_constraint)
        if key in self._read:
            return
        self._read.add(key)
        text = _text_of(path)
        if path.name == syntax.PYPROJECT:
            lines = self._pyproject_lines(path, text)
        else:
            # The digests of released tasks have a space where a line was continued.
            lines = syntax.logical_lines(text, joint=" ")
        for line in lines:
            yield from self._of_line(line, path, is_constraint)

    def of_lines(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            yield from self._of_line(line, None, False)

    def _of_line(self, line: str, source: Path | None, is_constraint: bool) -> Iterator[str]:
        """:param source: the file that has the line."""
        mark = syntax.CONSTRAINT_MARK if is_constraint else ""
        reference = syntax.reference_in(line)
        if reference is None or reference.path.startswith(("/", "~")) or "${" in reference.path:
            yield mark + line
        elif not reference.is_file_of_lines:
            yield mark + line + self._place_in_code(reference, line, source)
        elif path := self._file_of_lines(reference, line, source):
            lines = list(self.of_file(path, is_constraint=reference.option == syntax.CONSTRAINTS))
            if reference.rest:
                lines += self._of_line(reference.rest, source, is_constraint)
            # A released task could have such a line, so its digest must stay. The pod reads the file.
            is_left_to_pod = reference.path.startswith("code/") and self._is_through_code(reference, path)
            yield from [mark + line] if is_left_to_pod else lines
        else:
            yield mark + line

    def _is_through_code(self, reference: Reference, path: Path) -> bool:
        return self._surroundings.name_in_code(path) == _below_code(reference.path)

    def _candidates(self, path: str, source: Path | None) -> list[Path]:
        """Where a relative path may lead on this machine, in the order of preference."""
        candidates = [source.parent / path] if source else []
        if folder := self._surroundings.code_folder:
            names = (_below_code(path), os.path.normpath(path))
            candidates += [folder / name for name in names if name and name.split("/")[0] != ".."]
        return candidates

    def _file_of_lines(self, reference: Reference, line: str, source: Path | None) -> Path | None:
        """The local file, or None if only the pod can have it."""
        surroundings = self._surroundings
        candidates = self._candidates(reference.path, source)
        if source is None and not surroundings.fetches_code:
            candidates.append(local_path(reference.path, surroundings.base_dir))
        path = next((each for each in candidates if each.is_file()), None)
        name = surroundings.name_in_code(path) if path else None
        if path and (name is None or surroundings.sends(name)):
            return path
        if surroundings.fetches_code or surroundings.may_provide(reference.path):
            return None
        if name:
            raise ValueError(f"{_quoted(line, source)} names {left_out(name)}")
        places = " or ".join(dict.fromkeys(map(os.path.normpath, candidates)))
        raise ValueError(f"{_quoted(line, source)} names a file that does not exist: there is no {places}")

    def _place_in_code(self, reference: Reference, line: str, source: Path | None) -> str:
        """The mark that the line needs for a pod to find its path, if it needs one."""
        surroundings = self._surroundings
        if surroundings.code_folder is None:
            return ""
        candidates = self._candidates(reference.path, source)
        names = [name for name in map(surroundings.name_in_code, candidates) if name]
        for name in names:
            if any(map(surroundings.sends, _needed_files(reference, name))):
                is_plain = name in (_below_code(reference.path), os.path.normpath(reference.path))
                return "" if is_plain else syntax.IN_CODE_MARK + name
        may_be_in_image = not surroundings.starts_in_root and _below_code(reference.path) is None
        if may_be_in_image or reference.is_conditional or surroundings.may_provide(reference.path):
            return ""
        if cause := self._why_absent(reference, names, candidates):
            raise ValueError(f"{_quoted(line, source)} names {cause}")
        return ""

    def _why_absent(self, reference: Reference, names: list[str], candidates: list[Path]) -> str | None:
        """None if pip does without it."""
        folder = self._surroundings.code_folder or Path()
        for name in names:
            for needed in _needed_files(reference, name):
                if (folder / needed).exists():
                    return left_out(needed)
        for path in candidates:
            if self._surroundings.name_in_code(path) is None and path.exists() and reference.path != ".":
                return f"{os.path.normpath(path)}, which is outside the code, {folder}; move it there"
        if reference.option == syntax.FIND_LINKS and "--no-index" not in reference.rest:
            return None
        kind = "a project with a pyproject.toml or setup.py" if reference.is_project else "a path"
        return f"{kind} that does not exist in the code, {folder}"

    def _pyproject_lines(self, path: Path, text: str) -> list[str]:
        try:
            document: dict[str, Any] = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from None
        dependencies = syntax.listed_dependencies(document)
        is_sent = self._surroundings.sends(self._surroundings.name_in_code(path))
        if is_sent and syntax.needs_build(document):
            return ["-e ."]
        if dependencies is None:
            raise ValueError(
                f"{path} lists no dependencies under [project]; send its folder as code, so that pip can "
                "build the project, or give a list"
            )
        return dependencies


def left_out(name: str) -> str:
    return f"{name}, which .gitignore or code.exclude leaves out of the code; add it to code.include"


def _below_code(path: str) -> str | None:
    """What follows ``code/`` in a path that leads into the code from the working folder."""
    first_part, _, rest = os.path.normpath(path).partition("/")
    return (rest or ".") if first_part == "code" else None


def _needed_files(reference: Reference, name: str) -> list[str]:
    """pip needs one of these."""
    if reference.is_project:
        return [os.path.normpath(f"{name}/{each}") for each in syntax.PROJECT_FILES]
    return [name]


def _quoted(line: str, source: Path | None) -> str:
    return f"`{line:.80}` in {source}" if source else f"`{line:.80}`"


def _text_of(path: Path) -> str:
    if path.stat().st_size > MAX_FILES_BYTES:
        raise ValueError(f"{path} is too large: {TOO_LARGE}")
    try:
        return syntax.decoded(path.read_bytes())
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as that") from None
