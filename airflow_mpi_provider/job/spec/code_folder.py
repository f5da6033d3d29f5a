"""Which files of a local ``code`` folder are sent with a job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from airflow_mpi_provider.job.spec.gitignore import IgnoreRules, Parts, Pattern, last_match, parse

_NEVER_CODE = (".git", ".hg", ".venv", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".env")
"""Names that are left out unless a pattern of ``include`` ends with exactly that name."""


@dataclass(frozen=True)
class _Entry:
    """A file or folder. What holds for a folder holds for its contents, unless a pattern matches them."""

    path: Path
    parts: Parts
    is_folder: bool
    exclude: tuple[Pattern, ...]
    """The patterns of ``exclude`` that ``include`` has not overruled for this entry or its parents."""
    ignored: bool = False
    included: bool = False
    excluded: bool = False

    @property
    def wanted(self) -> bool:
        return self.included or not (self.ignored or self.excluded)


class CodeFolder:
    def __init__(self, folder: Path, exclude: Sequence[str], include: Sequence[str]) -> None:
        self._folder = folder.resolve()
        self._exclude = parse(exclude)
        self._include = parse(include)
        self.left_out: list[str] = []
        """What ``.gitignore`` files and ``exclude`` have left out so far. A folder ends with a slash."""

    def files(self) -> Iterator[tuple[str, Path]]:
        """The name and the path of each file that is sent. The name is relative to the folder."""
        root = _Entry(self._folder, (), is_folder=True, exclude=self._exclude)
        return self._walk(root, self._rules_in(self._folder), frozenset())

    def _walk(
        self, folder: _Entry, rules: IgnoreRules, ancestors: frozenset[Path]
    ) -> Iterator[tuple[str, Path]]:
        # Links are followed, since a folder that comes from git-sync or a ConfigMap is made of them.
        ancestors |= {folder.path.resolve()}
        for path in sorted(folder.path.iterdir()):
            is_folder = path.is_dir() and path.resolve() not in ancestors
            if not (is_folder or path.is_file()):
                continue
            entry = replace(folder, path=path, parts=(*folder.parts, path.name), is_folder=is_folder)
            if path.name in _NEVER_CODE and not self._is_named(entry):
                continue
            entry = self._with_patterns_applied(entry, self._includes_in(folder), rules)
            name = "/".join(entry.parts)
            if is_folder and (entry.wanted or self._includes_in(entry)):
                yield from self._walk(entry, self._rules_inside(path, rules), ancestors)
            elif entry.wanted:
                yield name, path
            else:
                self.left_out.append(f"{name}/" if is_folder else name)

    def _is_named(self, entry: _Entry) -> bool:
        """Whether a pattern of ``include`` matches the entry and ends with exactly its name."""
        naming = [each for each in self._include if each.text.rstrip("/").split("/")[-1] == entry.path.name]
        return last_match(naming, entry.parts, is_folder=entry.is_folder) is not None

    def _includes_in(self, folder: _Entry) -> list[Pattern]:
        """The patterns of ``include`` that apply inside the folder.

        As in git, a bare name or ``*.json`` does not apply inside an ignored folder, which may be huge.
        """
        names_apply = folder.included or not folder.ignored
        patterns = []
        for pattern in self._include:
            applies = pattern.leads_into(folder.parts) if pattern.anchored else names_apply
            if applies:
                patterns.append(pattern)
        return patterns

    def _with_patterns_applied(self, entry: _Entry, include: Sequence[Pattern], rules: IgnoreRules) -> _Entry:
        """Apply ``.gitignore`` files, then ``include``, and then ``exclude`` unless ``include`` matched."""
        parts = entry.parts
        is_folder = entry.is_folder
        if rules.ignore(entry.path.name, is_folder=is_folder) or self._links_to_ignored(entry.path):
            entry = replace(entry, ignored=True)
        if including := last_match(include, parts, is_folder=is_folder):
            if not including.negated:
                remaining = (each for each in entry.exclude if not each.matches(parts, is_folder=is_folder))
                return replace(entry, included=True, excluded=False, exclude=tuple(remaining))
            entry = replace(entry, included=False)
        if excluding := last_match(entry.exclude, parts, is_folder=is_folder):
            if excluding.negated:
                return replace(entry, excluded=False)
            return replace(entry, included=False, excluded=True)
        return entry

    def _links_to_ignored(self, path: Path) -> bool:
        if not path.is_symlink():
            return False
        target = path.resolve()
        top = self._top_for(target.parent)
        # The folder that the user has named counts as not ignored, and so do its parents.
        steps = (each for each in (target, *target.parents) if not self._folder.is_relative_to(each))
        return any(
            IgnoreRules.between(top, step.parent).ignore(step.name, is_folder=step.is_dir())
            for step in steps
            if step.parent.is_relative_to(top)
        )

    def _rules_inside(self, folder: Path, rules: IgnoreRules) -> IgnoreRules:
        inner = rules.inside(folder)
        if not folder.is_symlink():
            return inner
        return IgnoreRules(inner.files + self._rules_in(folder.resolve()).files)

    def _rules_in(self, folder: Path) -> IgnoreRules:
        return IgnoreRules.between(self._top_for(folder), folder)

    def _top_for(self, folder: Path) -> Path:
        """The outermost folder whose ``.gitignore`` applies. In a repository, that is its root."""
        for each in (folder, *folder.parents):
            if (each / ".git").exists():
                return each
        return self._folder if folder.is_relative_to(self._folder) else folder
