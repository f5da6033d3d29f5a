"""Decides how Python finds the modules of the job's code, so that none hides a module of the image.

Every job with code waits for this module, so it imports little.
"""

import importlib.util
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, List, Optional, Set

    from .installed_projects import Project

_NEVER_IMPORTED = ("test", "tests", "conftest", "setup", "docs", "examples")
"""Many repositories have these, and so do some installed packages. A clash is not worth a line in the log."""


class CodePath:
    def __init__(self, code: str, run: str) -> None:
        self.entries: List[str] = []
        """For the end of PYTHONPATH."""
        self.clashes: Dict[str, str] = {}
        """For each module of the code that is left off PYTHONPATH, the path of the one that it would hide."""
        self.only_in_src: Set[str] = set()
        """The modules in ``src`` that the image does not provide."""
        self._code = os.path.realpath(code)
        self._run = run
        self._editable: Set[str] = set()
        self._built: Set[str] = set()
        self._seen_folders: Set[str] = set()
        self._seen_modules: Set[str] = set()
        projects = self._read_projects()
        editable = [project for project in projects if project.is_editable]
        for folder in (code, *(folder for project in editable for folder in project.folders)):
            self._add(folder, is_src=False)
            self._add(os.path.join(folder, "src"), is_src=True)
        self.hidden_projects: Dict[str, str] = {}
        """For each editable project whose package we have not found, the path of the image's copy."""
        for project in editable:
            other = None if project.name in self._seen_modules else self._other_module(project.name)
            if other:
                self.hidden_projects[project.name] = other

    def _read_projects(self) -> "List[Project]":
        """Note the modules that `requirements` has installed from the code."""
        environment = os.path.join(self._run, "requirements")
        if not os.path.isdir(environment):
            return []
        from .installed_projects import projects_from

        projects = list(projects_from(self._code, environment))
        for project in projects:
            (self._editable if project.is_editable else self._built).update(project.modules)
        return projects

    def _add(self, folder: str, *, is_src: bool) -> None:
        if not os.path.isdir(folder) or os.path.realpath(folder) in self._seen_folders:
            return
        self._seen_folders.add(os.path.realpath(folder))
        entries = sorted(os.listdir(folder))
        hiding = set()
        for entry in entries:
            path = os.path.join(folder, entry)
            name = _module_name(path)
            if not name:
                continue
            self._seen_modules.add(name)
            other = self._other_module(name)
            is_replacement = other is not None and self._replaces(path, name, other)
            is_ours = other is None or is_replacement or name in self._built
            if is_src and is_ours:
                self.only_in_src.add(name)
            if other is None or is_replacement:
                continue
            if not _is_namespace(path):
                hiding.add(entry)
            if not is_ours and _may_be_meant(path, other, is_src=is_src):
                self.clashes[path] = other
        harmless = [entry for entry in entries if entry not in hiding]
        self.entries.append(self._links_to(folder, harmless) if hiding else folder)

    def _other_module(self, name: str) -> "Optional[str]":
        """Where Python finds this module now, if that is outside the code."""
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return "built-in"
        # Namespace packages of one name are merged. Python 3.6 gives them an origin.
        if spec is None or spec.origin in (None, "namespace"):
            return None
        origin = str(spec.origin)
        if spec.has_location and os.path.realpath(origin).startswith(self._code + "/"):
            return None
        return os.path.dirname(origin) if origin.endswith("/__init__.py") else origin

    def _replaces(self, path: str, name: str, other: str) -> bool:
        """Whether the user has asked for this module in place of the image's copy, and can have it."""
        return name in self._editable and not _is_namespace(path) and not _is_standard(other)

    def _links_to(self, folder: str, entries: "List[str]") -> str:
        links = os.path.join(self._run, f"code-modules-{len(self.entries)}")
        os.mkdir(links)
        for entry in entries:
            os.symlink(os.path.join(folder, entry), os.path.join(links, entry))
        return links


def main(code: str, run: str, script: str, modules: str, installed_elsewhere: str) -> int:
    """Write what prepare.sh needs into files in the folder ``run``.

    :param script: the script that the command starts with, if any.
    :param modules: the top-level modules that it runs with ``-m``, with spaces between them.
    :param installed_elsewhere: is not empty in a launcher whose workers may install the code as a project.
    """
    code_path = CodePath(code, run)
    _write(run, "code-path", [":".join(code_path.entries)])
    in_root = [path for path in code_path.clashes if os.path.dirname(path) == code]
    _write(run, "code-clashes", [os.path.basename(path) for path in in_root if not _is_namespace(path)])
    # Python looks in a script's own folder first.
    script_folder = os.path.dirname(os.path.join(code, script)) if script.endswith(".py") else None
    notes = [
        _note(path, other, may_be_installed=bool(installed_elsewhere))
        for path, other in code_path.clashes.items()
        if _module_name(path) not in _NEVER_IMPORTED
        and (_is_namespace(path) or os.path.dirname(path) != script_folder)
    ]
    for name, other in code_path.hidden_projects.items():
        notes.append(f"`import {name}` gets the installed {other}. To run yours, install it without -e.")
    _write(run, "code-notes", notes)
    if code_path.only_in_src.intersection(modules.split()):
        _write(run, "module-in-src", [])
    if importlib.util.find_spec("wandb"):
        from .own_runs import first_file_in

        source = first_file_in(code)
        if source:
            _write(run, "own-runs", [source])
    return 0


def _note(path: str, other: str, *, may_be_installed: bool) -> str:
    name = _module_name(path)
    if _is_standard(other):
        return f"{path} is not on PYTHONPATH, since it would hide Python's own module {name}. Rename it."
    if may_be_installed and not _is_namespace(path):
        return f"The image has {other}. The ranks run your {path} only if `requirements` installs it."
    if _is_namespace(path):
        remedy = 'give it an __init__.py and install the project with requirements="-e ."'
    else:
        remedy = (
            f'install the project with requirements="-e .", or set PYTHONPATH={os.path.dirname(path)} in '
            "env_vars"
        )
    return f"`import {name}` may get the installed {other}, and not your {path}. To run yours, {remedy}."


def _module_name(path: str) -> str:
    """The name by which this file or folder could be imported, or else nothing."""
    name, suffix = os.path.splitext(os.path.basename(path))
    is_module = suffix == ".py" or (not suffix and os.path.isdir(path))
    return name if is_module and name.isidentifier() and not name.startswith("__") else ""


def _is_package(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "__init__.py"))


def _is_namespace(path: str) -> bool:
    """Such a folder hides nothing, since Python prefers any other module of its name."""
    return os.path.isdir(path) and not _is_package(path)


def _is_standard(origin: str) -> bool:
    if not os.path.isabs(origin):
        return True
    return origin.startswith(os.path.dirname(os.__file__) + "/") and "-packages/" not in origin


def _may_be_meant(path: str, other: str, *, is_src: bool) -> bool:
    """Whether the user may expect to import it. A folder of data may merely have a package's name."""
    if not _is_namespace(path):
        return True
    if _is_standard(other) or not os.path.isdir(other):
        return False
    shared = set(os.listdir(path)).intersection(os.listdir(other))
    return is_src or any(_module_name(os.path.join(path, entry)) for entry in shared)


def _write(run: str, name: str, lines: "List[str]") -> None:
    with open(os.path.join(run, name), "wb") as file:
        file.writelines(os.fsencode(line) + b"\n" for line in lines)
