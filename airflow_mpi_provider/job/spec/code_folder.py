"""Which files of a local ``code`` folder are sent with a job."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from airflow_mpi_provider.job.spec.gitignore import IgnoreRules, Parts, Pattern, last_match, parse

_NEVER_CODE = (".git", ".hg", ".venv", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".env")
"""Names that are left out unless a pattern of ``include`` ends with exactly that name."""


class CodeFile(NamedTuple):
    name: str
    """Relative to the code's folder."""
    entry: os.DirEntry[str]


class _Choice(NamedTuple):
    """What the patterns say of a file or folder. It holds for a folder's contents unless one matches."""

    exclude: tuple[Pattern, ...]
    """The patterns of ``exclude`` that ``include`` has not overruled for this entry or its parents."""
    ignored: bool = False
    included: bool = False
    excluded: bool = False

    @property
    def wanted(self) -> bool:
        return self.included or not (self.ignored or self.excluded)


class _Folder(NamedTuple):
    path: Path
    parts: Parts
    choice: _Choice
    rules: IgnoreRules
    real_path: Path
    ancestors: frozenset[Path]
    """The real paths of this folder and of those that lead to it."""


def _nothing(_: str) -> None:
    pass


class CodeFolder:
    def __init__(self, folder: Path, exclude: Sequence[str], include: Sequence[str]) -> None:
        self._folder = folder.resolve()
        self._exclude = parse(exclude)
        self._include = parse(include)

    def files(self, left_out: Callable[[str], None] = _nothing) -> Iterator[CodeFile]:
        """The files that are sent, in the order of their paths.

        :param left_out: is told what ``.gitignore`` files and ``exclude`` leave out. A folder ends with "/".
        """
        return self._walk(self._root(), left_out, only=())

    def sends(self, name: str) -> bool:
        """Whether this file is sent, or any file in this folder."""
        parts = Path(os.path.normpath(name)).parts
        found = self._walk(self._root(), _nothing, only=parts)
        return any(Path(file.name).parts[: len(parts)] == parts for file in found)

    def _root(self) -> _Folder:
        path = self._folder
        return _Folder(path, (), _Choice(self._exclude), self._rules_in(path), path, frozenset([path]))

    def _walk(self, folder: _Folder, left_out: Callable[[str], None], only: Parts) -> Iterator[CodeFile]:
        """:param only: the one path to follow below the folder, if it is not empty."""
        with os.scandir(folder.path) as listing:
            entries = [entry for entry in listing if not only or entry.name == only[0]]
        include = self._includes_in(folder.parts, folder.choice)
        # Links are followed, since a folder that comes from git-sync or a ConfigMap is made of them.
        for entry in sorted(entries, key=lambda each: each.name):
            is_folder = _is_folder_to_enter(entry, folder)
            if not (is_folder or _is_file(entry)):
                continue
            parts = (*folder.parts, entry.name)
            if entry.name in _NEVER_CODE and not self._is_named(parts, is_folder=is_folder):
                continue
            choice = folder.choice
            if folder.rules.ignore(entry.name, is_folder=is_folder) or self._links_to_ignored(entry):
                choice = choice._replace(ignored=True)
            choice = _with_patterns_applied(choice, include, parts, is_folder=is_folder)
            name = "/".join(parts)
            if is_folder and (choice.wanted or self._includes_in(parts, choice)):
                yield from self._walk(self._entered(folder, entry, choice), left_out, only[1:])
            elif choice.wanted:
                yield CodeFile(name, entry)
            else:
                left_out(f"{name}/" if is_folder else name)

    def _entered(self, parent: _Folder, entry: os.DirEntry[str], choice: _Choice) -> _Folder:
        path = parent.path / entry.name
        rules = parent.rules.inside(path)
        real_path = parent.real_path / entry.name
        if entry.is_symlink():
            real_path = path.resolve()
            rules = IgnoreRules(rules.files + self._rules_in(real_path).files)
        return _Folder(
            path, (*parent.parts, entry.name), choice, rules, real_path, parent.ancestors | {real_path}
        )

    def _is_named(self, parts: Parts, *, is_folder: bool) -> bool:
        """Whether a pattern of ``include`` matches the entry and ends with exactly its name."""
        naming = [each for each in self._include if each.text.rstrip("/").split("/")[-1] == parts[-1]]
        return last_match(naming, parts, is_folder=is_folder) is not None

    def _includes_in(self, folder: Parts, choice: _Choice) -> list[Pattern]:
        """The patterns of ``include`` that apply inside the folder.

        As in git, a bare name or ``*.json`` does not apply inside an ignored folder, which may be huge.
        """
        names_apply = choice.included or not choice.ignored
        patterns = []
        for pattern in self._include:
            applies = pattern.leads_into(folder) if pattern.anchored else names_apply
            if applies:
                patterns.append(pattern)
        return patterns

    def _links_to_ignored(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink():
            return False
        target = Path(entry).resolve()
        top = self._top_for(target.parent)
        # The folder that the user has named counts as not ignored, and so do its parents.
        steps = (each for each in (target, *target.parents) if not self._folder.is_relative_to(each))
        return any(
            IgnoreRules.between(top, step.parent).ignore(step.name, is_folder=step.is_dir())
            for step in steps
            if step.parent.is_relative_to(top)
        )

    def _rules_in(self, folder: Path) -> IgnoreRules:
        return IgnoreRules.between(self._top_for(folder), folder)

    def _top_for(self, folder: Path) -> Path:
        """The outermost folder whose ``.gitignore`` applies. In a repository, that is its root."""
        for each in (folder, *folder.parents):
            if (each / ".git").exists():
                return each
        return self._folder if folder.is_relative_to(self._folder) else folder


def _is_folder_to_enter(entry: os.DirEntry[str], parent: _Folder) -> bool:
    if entry.is_symlink():
        path = Path(entry)
        return path.is_dir() and path.resolve() not in parent.ancestors
    return entry.is_dir() and parent.real_path / entry.name not in parent.ancestors


def _is_file(entry: os.DirEntry[str]) -> bool:
    """The entry's own method raises an error for a link that leads to itself."""
    return Path(entry).is_file() if entry.is_symlink() else entry.is_file()


def _with_patterns_applied(
    choice: _Choice, include: Sequence[Pattern], parts: Parts, *, is_folder: bool
) -> _Choice:
    """Apply ``include``, and then ``exclude`` unless ``include`` has matched."""
    if including := last_match(include, parts, is_folder=is_folder):
        if not including.negated:
            remaining = (each for each in choice.exclude if not each.matches(parts, is_folder=is_folder))
            return choice._replace(included=True, excluded=False, exclude=tuple(remaining))
        choice = choice._replace(included=False)
    if excluding := last_match(choice.exclude, parts, is_folder=is_folder):
        if excluding.negated:
            return choice._replace(excluded=False)
        return choice._replace(included=False, excluded=True)
    return choice
