"""From the job's requirements to the lines that pip gets, in which no path depends on a folder."""

import importlib
import os
from typing import Any, List, Optional, Set, Tuple

from . import requirement_lines as syntax
from .requirement_lines import Reference

_TOML_READERS = ("tomllib", "pip._vendor.tomli", "pip._vendor.toml", "pip._vendor.pytoml")


class UnusableError(Exception):
    """A file that the requirements name is missing, or is not valid."""


class PipInput:
    def __init__(self, code: str) -> None:
        """:param code: the code's folder, or nothing if the job has no code."""
        self.requirements: List[str] = []
        self.constraints: List[str] = []
        self.builds_in_code = False
        self._code = code
        self._read: Set[Tuple[str, bool]] = set()

    def add_job_file(self, path: str) -> None:
        for marked in syntax.logical_lines(_text_of(path)):
            line, _, in_code = marked.partition(syntax.IN_CODE_MARK)
            is_constraint = line.startswith(syntax.CONSTRAINT_MARK)
            if is_constraint:
                line = line[len(syntax.CONSTRAINT_MARK) :]
            reference = syntax.reference_in(line)
            if reference and in_code:
                line = reference.with_path(os.path.join(self._code, in_code))
            self._add(line, None, is_constraint)

    def _add(self, line: str, folder: Optional[str], is_constraint: bool) -> None:
        """:param folder: that of the file which has the line."""
        reference = syntax.reference_in(line)
        path = self._find(reference, folder) if reference else None
        if reference and path and reference.is_file_of_lines:
            self._add_file(path, reference.option == syntax.CONSTRAINTS)
            if reference.rest:
                self._add(reference.rest, folder, is_constraint)
            return
        if reference and path:
            line = reference.with_path(path)
            if reference.is_project and self._code and is_within(path, self._code):
                self.builds_in_code = True
        (self.constraints if is_constraint else self.requirements).append(line)

    def _add_file(self, path: str, is_constraint: bool) -> None:
        key = (os.path.realpath(path), is_constraint)
        if key in self._read:
            return
        self._read.add(key)
        text = _text_of(path)
        is_pyproject = os.path.basename(path) == syntax.PYPROJECT
        for line in _pyproject_lines(path, text) if is_pyproject else syntax.logical_lines(text):
            self._add(line, os.path.dirname(path), is_constraint)

    def _find(self, reference: Reference, folder: Optional[str]) -> Optional[str]:
        """The absolute path, or None if pip is to decide what the line means."""
        path = os.path.expandvars(reference.path)
        folders = [folder] if folder else []
        folders += self._folders_for(path)
        for candidate in (os.path.normpath(os.path.join(each, path)) for each in folders):
            if _is_usable(reference, candidate):
                return candidate
        has_variable = "$" in reference.path
        if has_variable or reference.is_conditional or reference.option == syntax.FIND_LINKS:
            return None
        kind = "project with a pyproject.toml or setup.py" if reference.is_project else "file"
        where = "" if os.path.isabs(path) else f" in {' or '.join(folders)}"
        raise UnusableError(f"there is no {kind} at {path}{where}")

    def _folders_for(self, path: str) -> List[str]:
        """The code's folder comes first, unless the path leads into it or `setup` has changed the folder."""
        current = os.getcwd()
        if not self._code or os.path.samefile(current, self._code):
            return [current]
        has_moved = not os.path.samefile(current, os.path.dirname(self._code))
        if has_moved or os.path.normpath(path).split("/")[0] == "code":
            return [current, self._code]
        return [self._code, current]


def is_within(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + "/").startswith(os.path.realpath(folder) + "/")


def _is_usable(reference: Reference, path: str) -> bool:
    if reference.is_project and os.path.isdir(path):
        return any(os.path.isfile(os.path.join(path, name)) for name in syntax.PROJECT_FILES)
    return os.path.exists(path) if reference.option == syntax.FIND_LINKS else os.path.isfile(path)


def _text_of(path: str) -> str:
    with open(path, "rb") as file:
        return syntax.decoded(file.read(), errors="replace")


def _pyproject_lines(path: str, text: str) -> List[str]:
    try:
        document = _toml_reader().loads(text)
    except ValueError as error:
        raise UnusableError(f"{path} is not valid TOML: {error}") from None
    if syntax.needs_build(document):
        return ["-e ."]
    return syntax.listed_dependencies(document) or []


def _toml_reader() -> Any:
    """Python has one since 3.11, and pip has always brought its own."""
    for name in _TOML_READERS:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    raise UnusableError("No module named pip")
