"""The lines of a requirements file, and the local paths in them. Airflow and the pods both read them here.

A job carries its requirements as one file. For that, its lines may have two marks that pip does not know.
"""

import re
import shlex
from typing import Any, List, Mapping, NamedTuple, Optional

CONSTRAINT_MARK = "--airflow-mpi-constraint "
"""Starts a line that comes from a constraints file."""
IN_CODE_MARK = " --airflow-mpi-in-code="
"""Ends a line whose path is relative to the file that had it. The path from the code's folder follows."""

REQUIREMENTS = "-r"
CONSTRAINTS = "-c"
EDITABLE = "-e"
FIND_LINKS = "-f"
PACKAGE = ""
"""A wheel, an archive or a project's folder, which no option precedes."""
PYPROJECT = "pyproject.toml"
PROJECT_FILES = (PYPROJECT, "setup.py")
"""pip can install a folder that has one of these."""

_LONG_OPTIONS = {
    "--requirement": REQUIREMENTS,
    "--constraint": CONSTRAINTS,
    "--editable": EDITABLE,
    "--find-links": FIND_LINKS,
}
_OPTION = re.compile(
    rf"(?<!\S)(?P<option>-[rcef]|(?:{'|'.join(_LONG_OPTIONS)})(?=[\s=]))[\s=]*"
    r"""(?P<value>(?:"[^"]*"|'[^']*'|\\.|\S)+)"""
)
_END_OF_PACKAGE = re.compile(r";|\s-|\s\\$")
_URL = re.compile(r"[A-Za-z][\w+.-]*:|[^/@.][^/@]*@")
_RELATIVE_FILE_URL = re.compile(r"file:(?!/)([^#]*)(?:#egg=[\w.-]+)?(.*)")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_COMMENT = re.compile(r"(^|\s)#.*")


class Reference(NamedTuple):
    """A local path in a line."""

    option: str
    path: str
    suffix: str
    """What follows the path in the same word, such as ``[extra]``."""
    before: str
    after: str

    @property
    def is_file_of_lines(self) -> bool:
        return self.option in (REQUIREMENTS, CONSTRAINTS)

    @property
    def is_project(self) -> bool:
        return self.option == EDITABLE or (self.option == PACKAGE and not self.path.endswith(_ARCHIVES))

    @property
    def is_conditional(self) -> bool:
        """Whether an environment marker may make pip pass over the line."""
        return ";" in self.suffix + self.after

    @property
    def rest(self) -> str:
        """The line without this reference."""
        return (self.before + self.after).strip()

    def with_path(self, path: str) -> str:
        """The line with another path."""
        if self.option == PACKAGE:
            return path + self.suffix + self.after
        return f"{self.before}{self.option} {shlex.quote(path + self.suffix)}{self.after}"


def decoded(content: bytes, errors: str = "strict") -> str:
    """Windows PowerShell saves the output of ``pip freeze`` as UTF-16."""
    is_utf_16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    return content.decode("utf-16" if is_utf_16 else "utf-8-sig", errors)


def without_comment(line: str) -> str:
    return _COMMENT.sub("", line).strip()


def logical_lines(text: str, joint: str = "") -> List[str]:
    r"""The lines without comments, each joined with those that continue it.

    >>> logical_lines("# C:\\\r\nnumpy \\\r\n --hash=1  # pinned\r\n\r\ntqdm")
    ['numpy  --hash=1', 'tqdm']

    :param joint: takes the place of the backslash.
    """
    lines = []
    start = ""
    for line in text.splitlines():
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            start += line[:-1] + joint
        else:
            lines.append(without_comment(start + line))
            start = ""
    lines.append(without_comment(start))
    return [line for line in lines if line]


def reference_in(line: str) -> Optional[Reference]:
    """The path that pip would use. A line with ``-r`` or ``-c`` may have more in its `Reference.rest`.

    >>> [reference_in(line).path for line in ("-e '.[a,b]'", "--no-index -f wheels", "a.whl --hash=1")]
    ['.', 'wheels', 'a.whl']
    >>> [reference_in(line) for line in ("numpy>=2", "a @ https://host/a.whl", "-f https://host/")]
    [None, None, None]
    """
    line = without_comment(line)
    if not line.startswith("-"):
        return _package(line)
    found = [reference for reference in map(_option, _OPTION.finditer(line)) if reference]
    found.sort(key=lambda reference: (not reference.is_file_of_lines, reference.option != EDITABLE))
    return found[0] if found else None


def _package(line: str) -> Optional[Reference]:
    word = _END_OF_PACKAGE.split(line)[0].rstrip()
    if word.rpartition("/")[2] == PYPROJECT:
        return _reference(REQUIREMENTS, word, "", line[len(word) :])
    reference = _reference(PACKAGE, word, "", line[len(word) :])
    if reference is None:
        return None
    path = reference.path
    return reference if path.startswith(".") or "/" in path or path.endswith(_ARCHIVES) else None


def _option(match: "re.Match[str]") -> Optional[Reference]:
    try:
        word = "".join(shlex.split(match["value"]))
    except ValueError:
        return None
    option = _LONG_OPTIONS.get(match["option"], match["option"])
    return _reference(option, word, match.string[: match.start()], match.string[match.end() :])


def _reference(option: str, word: str, before: str, after: str) -> Optional[Reference]:
    file_url = _RELATIVE_FILE_URL.fullmatch(word)
    if file_url:
        word = "./" + file_url[1] + file_url[2]
    if not word or _URL.match(word):
        return None
    path = re.split(r"[\[;]", word)[0] if option in (PACKAGE, EDITABLE) else word
    return Reference(option, path, word[len(path) :], before, after)


def needs_build(pyproject: Mapping[str, Any]) -> bool:
    """Whether the project itself is to be installed, and not only the dependencies that it lists."""
    return "build-system" in pyproject or listed_dependencies(pyproject) is None


def listed_dependencies(pyproject: Mapping[str, Any]) -> Optional[List[str]]:
    """Those of ``[project]``, or None if only a build can tell what the project needs."""
    project = pyproject.get("project")
    if not isinstance(project, dict) or "dependencies" in project.get("dynamic", ()):
        return None
    dependencies = project.get("dependencies", [])
    return [" ".join(str(each).split()) for each in dependencies] if isinstance(dependencies, list) else None
