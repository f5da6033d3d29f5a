"""Gitignore patterns, and the ``.gitignore`` files that apply in a folder.

Airflow's image may lack git. Unlike git, the pathspec library lets ``!data/`` bring back ignored files in
that folder, so it could send a key.
"""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

Parts = tuple[str, ...]
"""A path, relative to where its patterns stand."""
_ANY_FOLDERS: Final = None
"""Stands for ``**`` among a pattern's parts."""
_Glob = re.Pattern[str] | None


@dataclass(frozen=True)
class Pattern:
    """One gitignore pattern. It matches a file or a folder, but not the folder's contents."""

    text: str
    globs: tuple[_Glob, ...]
    negated: bool
    folders_only: bool
    anchored: bool
    """Whether the pattern is a path. Any other pattern matches a name at any depth."""

    @classmethod
    def parse(cls, line: str) -> "Pattern":
        text = re.sub(r"(?<!\\) +$", "", line)
        path = text.removeprefix("!").removesuffix("/")
        return cls(
            text=text,
            globs=tuple(map(_glob, path.removeprefix("/").split("/"))),
            negated=text.startswith("!"),
            folders_only=text.endswith("/"),
            anchored="/" in path,
        )

    def matches(self, path: Parts, *, is_folder: bool) -> bool:
        if self.folders_only and not is_folder:
            return False
        last = self.globs[-1]
        if last is not _ANY_FOLDERS and not last.match(path[-1]):
            return False
        return not self.anchored or _matches(self.globs, path)

    def leads_into(self, folder: Parts) -> bool:
        """Whether the pattern is a path that may match something inside this folder."""
        for glob, name in zip(self.globs, folder, strict=False):
            if glob is _ANY_FOLDERS:
                return True
            if not glob.match(name):
                return False
        return self.anchored and len(self.globs) > len(folder)


def _glob(part: str) -> _Glob:
    if part == "**":
        return _ANY_FOLDERS
    # In fnmatch's spelling, brackets escape a character, and only "!" negates a set.
    spelt = re.sub(r"\\([*?\[])|\\(.)", lambda found: f"[{found[1]}]" if found[1] else found[2], part)
    return re.compile(fnmatch.translate(spelt.replace("[^", "[!")))


def _matches(globs: Sequence[_Glob], path: Parts) -> bool:
    if not globs or not path:
        return not globs and not path
    first, *rest = globs
    if first is _ANY_FOLDERS:
        return not rest or any(_matches(rest, path[skipped:]) for skipped in range(len(path)))
    return bool(first.match(path[0])) and _matches(rest, path[1:])


def last_match(patterns: Sequence[Pattern], path: Parts, *, is_folder: bool) -> Pattern | None:
    for pattern in reversed(patterns):
        if pattern.matches(path, is_folder=is_folder):
            return pattern
    return None


def parse(lines: Iterable[str]) -> tuple[Pattern, ...]:
    return tuple(Pattern.parse(line) for line in lines if line.strip() and not line.startswith("#"))


@dataclass(frozen=True)
class _IgnoreFile:
    patterns: tuple[Pattern, ...]
    names: re.Pattern[str]
    """Matches whatever one of the patterns for names does, at a fraction of their cost."""
    paths: tuple[Pattern, ...]
    """The patterns for paths that may match in the folder in which the file is applied."""
    path_below: Parts = ()
    """The path from this file's folder to that one."""

    @classmethod
    def of(cls, patterns: tuple[Pattern, ...]) -> "_IgnoreFile":
        globs = dict.fromkeys(pattern.globs[0] for pattern in patterns if not pattern.anchored)
        names = "|".join("" if glob is _ANY_FOLDERS else glob.pattern for glob in globs) if globs else "(?!)"
        return cls(patterns, re.compile(names), tuple(pattern for pattern in patterns if pattern.anchored))

    def inside(self, name: str) -> "_IgnoreFile":
        path_below = (*self.path_below, name)
        paths = tuple(pattern for pattern in self.paths if pattern.leads_into(path_below))
        return replace(self, paths=paths, path_below=path_below)

    def last_match(self, name: str, *, is_folder: bool) -> Pattern | None:
        candidates = self.patterns if self.names.match(name) else self.paths
        return last_match(candidates, (*self.path_below, name), is_folder=is_folder)


@dataclass(frozen=True)
class IgnoreRules:
    """The ``.gitignore`` files that apply in one folder, the outermost first."""

    files: tuple[_IgnoreFile, ...] = ()

    @classmethod
    def between(cls, top: Path, folder: Path) -> "IgnoreRules":
        rules = cls()._with_file_of(top)
        for name in folder.relative_to(top).parts:
            top /= name
            rules = rules.inside(top)
        return rules

    def inside(self, folder: Path) -> "IgnoreRules":
        """The rules for a direct subfolder of the folder that these rules are for."""
        moved = tuple(each.inside(folder.name) for each in self.files)
        return IgnoreRules(moved)._with_file_of(folder)

    def ignore(self, name: str, *, is_folder: bool) -> bool:
        for each in reversed(self.files):
            if pattern := each.last_match(name, is_folder=is_folder):
                return not pattern.negated
        return False

    def _with_file_of(self, folder: Path) -> "IgnoreRules":
        path = folder / ".gitignore"
        if not path.is_file():
            return self
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
        if "\0" in text:
            raise ValueError(f"{path} is not UTF-8 text, so what it leaves out is not known; save it as that")
        return IgnoreRules((*self.files, _IgnoreFile.of(parse(text.split("\n")))))
