"""The projects that pip has installed from the code's folder."""

import glob
import json
import os
import sys
from typing import Iterator, List, NamedTuple, Set
from urllib.parse import unquote

from .pip_input import is_within


class Project(NamedTuple):
    name: str
    is_editable: bool
    folders: List[str]
    """The project's own, and those in which an editable installation looks for modules."""

    @property
    def modules(self) -> Set[str]:
        """The top-level modules of the project, and of any other version of it that the image has."""
        modules = {self.name}
        for entry in sys.path:
            for metadata in _matches(entry, "*-info"):
                if _name_of(metadata) == self.name:
                    modules.update(_lines(os.path.join(metadata, "top_level.txt")))
                    modules.update(path.split("/")[0].split(".")[0] for path in _files_of(metadata))
        return modules


def projects_from(code: str, environment: str) -> Iterator[Project]:
    for packages in _matches(environment, "lib/*/site-packages"):
        for project in _projects_in(packages):
            if is_within(project.folders[0], code):
                yield project._replace(folders=[each for each in project.folders if is_within(each, code)])


def _projects_in(packages: str) -> Iterator[Project]:
    for path in _matches(packages, "*.dist-info/direct_url.json"):
        metadata = os.path.dirname(path)
        origin = json.loads("".join(_lines(path)))
        if "dir_info" not in origin:
            continue
        folders = [unquote(origin["url"].partition("file://")[2])]
        for name in _files_of(metadata):
            if name.endswith(".pth"):
                folders += filter(os.path.isdir, _lines(os.path.join(packages, name)))
        yield Project(_name_of(metadata), bool(origin["dir_info"].get("editable")), folders)
    # An older pip installs a project that has only a setup.py in this way.
    for path in _matches(packages, "*.egg-link"):
        name = os.path.splitext(os.path.basename(path))[0]
        yield Project(_normalised(name), True, _lines(path)[:1])


def _name_of(metadata: str) -> str:
    return _normalised(os.path.splitext(os.path.basename(metadata))[0].partition("-")[0])


def _normalised(name: str) -> str:
    return name.lower().replace(".", "_").replace("-", "_")


def _files_of(metadata: str) -> List[str]:
    return [line.partition(",")[0] for line in _lines(os.path.join(metadata, "RECORD"))]


def _matches(folder: str, pattern: str) -> List[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))


def _lines(path: str) -> List[str]:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().splitlines()
    except OSError:
        return []
