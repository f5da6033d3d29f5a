"""Finds a valid stand-in for each value that only a run knows.

A stand-in must have the right form, which depends on its place: text, a path, a number and so on. Each form
is tried until validation has no objection, so this module needs no list of the parameters.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from airflow_mpi_provider._airflow.tasks.dry_run.paths import ValuePath, written
from airflow_mpi_provider._airflow.tasks.dry_run.run_time_value import PLACEHOLDER

Parameters = dict[str, Any]

_LEFT_OUT = object()
INVALID = object()
"""No parameter takes this value. Validation skips the checks that depend on an invalid parameter."""
_PATH = f"/{PLACEHOLDER}"
_URL = f"s3://{PLACEHOLDER}"
_SIZES = ("memory", "ephemeral-storage", "shm_size")


class _Place:
    """One value that holds `PLACEHOLDER`, and the search for its stand-in."""

    def __init__(self, path: ValuePath, text: str) -> None:
        self.path = path
        self.mistakes: list[str] = []
        """The objections that do not depend on the stand-in, such as one to the value's key."""
        self.is_guess = False
        """The first stand-in was refused, so this one is a number or the like that we have chosen."""
        self._candidates = _candidates(path, text)
        self._objections: list[list[str]] = []
        """For each refused stand-in, the lines about this value and about those that hold it."""

    @property
    def stand_in(self) -> Any:
        return self._candidates[0] if self._candidates else _LEFT_OUT

    def owns(self, line: str) -> bool:
        """Whether the line is about this value or a part of it."""
        name = _name_in_errors(self.path)
        if name.startswith("manifest.metadata"):
            # Some errors name the object in place of the parameter, as in "MPIJob.metadata".
            line = re.sub(r"^[A-Z][^:]*?\.metadata", "manifest.metadata", line)
        return line.startswith((f"{name}: ", f"{name}.", f"{name}["))

    def try_next(self, lines: Sequence[str]) -> bool:
        """Choose another stand-in if the present one may have caused any of these lines."""
        outer_names = tuple(f"{_name_in_errors(self.path[:end])}: " for end in range(1, len(self.path)))
        outer = [line for line in lines if line.startswith(outer_names)]
        if self.stand_in is _LEFT_OUT:
            return self._leave_out_parent(outer)
        objections = [line for line in lines if self.owns(line) or line in outer]
        if not objections:
            return False
        self._objections.append(objections)
        self._candidates.pop(0)
        self.is_guess = True
        if not self._candidates:
            self._note([line for line in objections if all(line in each for each in self._objections)])
        return True

    def _leave_out_parent(self, outer: Sequence[str]) -> bool:
        """If what holds the value is incomplete without it, leave that out too."""
        is_new = [not any(line in each for each in self._objections) for line in outer]
        if any(is_new):
            self.path = self.path[:-1]
            return True
        self._note(outer)
        return False

    def _note(self, objections: Sequence[str]) -> None:
        # Any part of `code` can decide which files are sent, and so whether they are too large.
        is_about_files = self.path[0] == "code"
        self.mistakes += [line for line in objections if self.owns(line) or not is_about_files]


class StandIns:
    """The stand-ins for all of one job's parameters."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._places = list(_places(parameters, ()))

    @property
    def mistakes(self) -> list[str]:
        return [line for place in self._places for line in place.mistakes if PLACEHOLDER not in line]

    @property
    def guessed(self) -> set[str | int]:
        """The parameters in which a stand-in is a guess."""
        return {place.path[0] for place in self._places if place.is_guess}

    def filled(self) -> Parameters:
        return self._with(lambda place: place.stand_in)

    def without_guesses(self) -> Parameters:
        """The parameters with `INVALID` for each guess, so that no objection can follow from one."""
        return self._with(lambda place: INVALID if place.is_guess else place.stand_in)

    def try_next(self, lines: Sequence[str]) -> bool:
        """Replace each stand-in that may have caused one of these lines. Returns whether there was any."""
        replaced = [place.try_next(lines) for place in self._places]
        return any(replaced)

    def explains(self, line: str) -> bool:
        """Whether the line is about a stand-in, and not about anything that the user wrote."""
        # Leaving an element out moves the next one to its index.
        named = [place for place in self._places if isinstance(place.path[-1], str)]
        return PLACEHOLDER in line or any(place.owns(line) for place in named)

    def _with(self, value_of: Callable[[_Place], Any]) -> Parameters:
        values = {place.path: value_of(place) for place in self._places}
        filled: Parameters = _replaced(self._parameters, (), values) if values else self._parameters
        return filled


def _candidates(path: ValuePath, text: str) -> list[Any]:
    """The stand-ins to try, in order. If a part of the text is known, all of them keep it."""
    if text != PLACEHOLDER:
        return [text.replace(PLACEHOLDER, part) for part in (PLACEHOLDER, _PATH, "2", _URL, "")]
    number = "2Gi" if path[-1] in _SIZES else 2
    is_volume = path[-1] == "checkpoints" or path[-2:-1] == ("mounts",)
    volume = [{"pvc": PLACEHOLDER}] if is_volume else []
    return [*volume, PLACEHOLDER, _PATH, number, _URL, [PLACEHOLDER], {}]


def _name_in_errors(path: ValuePath) -> str:
    """Errors name a default as the parameter itself, and a manifest's fields without the document's index."""
    if path[0] == "job_defaults":
        return written(path[1:])
    if path[0] == "manifest" and len(path) > 1 and isinstance(path[1], int):
        return written(("manifest", *path[2:]))
    return written(path)


def _places(value: Any, path: ValuePath) -> Iterator[_Place]:
    if isinstance(value, str) and PLACEHOLDER in value:
        yield _Place(path, value)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _places(item, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _places(item, (*path, index))


def _replaced(value: Any, path: ValuePath, values: dict[ValuePath, Any]) -> Any:
    if path in values:
        return values[path]
    if isinstance(value, dict):
        entries = {key: _replaced(item, (*path, str(key)), values) for key, item in value.items()}
        return {key: item for key, item in entries.items() if item is not _LEFT_OUT}
    if isinstance(value, list | tuple):
        items = [_replaced(item, (*path, index), values) for index, item in enumerate(value)]
        return [item for item in items if item is not _LEFT_OUT]
    return value


def without_unknown_keys(value: Any) -> Any:
    """The value without the entries whose keys only a run knows."""
    if isinstance(value, dict):
        return {key: without_unknown_keys(item) for key, item in value.items() if PLACEHOLDER not in str(key)}
    if isinstance(value, list):
        return [without_unknown_keys(item) for item in value]
    return value
