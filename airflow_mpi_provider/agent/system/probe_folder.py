"""The folder from which the program's Pythons load the probe, and the variables that lead them there."""

from __future__ import annotations

import os

from ..probe import LAUNCH_VARIABLE, PROBE_VARIABLE

_MODULES = ("__init__", "startup", "probe", "samples", "pytorch", "steps", "trainer", "launchers")
_PACKAGE = "airflow_mpi_probe"
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_PYTHONS = ("python", "python3")
_SCRIPT = """\
#!/bin/sh
''':'
export PYTHONPATH={modules}"${{PYTHONPATH:+:$PYTHONPATH}}"
exec {word} "$@"
'''
__import__("runpy").run_path({path!r}, run_name="__main__")
"""
"""Both a shell and Python can run it, since a script may say ``python $(which torchrun)``."""


class ProbeFolder:
    def __init__(self, run_folder: str) -> None:
        self.reports = f"{run_folder}/probe/reports"
        """It exists only if ranks are inspected."""
        self._modules = f"{run_folder}/probe/modules"
        self._bin = f"{run_folder}/probe/bin"

    def create(self, *, inspects_ranks: bool) -> None:
        """The modules are copied out of the agent's archive, since Python keeps no bytecode for that."""
        os.makedirs(f"{self._modules}/{_PACKAGE}")
        for name in _MODULES:
            _copy(name, f"{self._modules}/{_PACKAGE}")
        _copy("sitecustomize", self._modules)
        if inspects_ranks:
            os.mkdir(self.reports)

    def add_scripts(self, *, for_python: bool) -> None:
        """Scripts that stand before the launchers on PATH, for a program that sets PYTHONPATH anew.

        :param for_python: before Python too. A script may use the path at which it finds that.
        """
        import shlex

        from .search_path import find_program

        os.mkdir(self._bin)
        for name in _LAUNCHERS + (_PYTHONS if for_python else ()):
            path = find_program(name, os.environ.get("PATH", os.defpath))
            if path is None:
                continue
            with open(f"{self._bin}/{name}", "w") as file:
                file.write(
                    _SCRIPT.format(modules=shlex.quote(self._modules), word=shlex.quote(path), path=path)
                )
            os.chmod(f"{self._bin}/{name}", 0o755)

    def set_variables(self, env: dict[bytes, bytes], *, is_rank: bool) -> None:
        """Change the environment that this process, a wrapper, gives to its program."""
        has_probe = os.path.isdir(self.reports)
        is_loaded = has_probe or (not is_rank and LAUNCH_VARIABLE.encode() in env)
        _set_first(env, b"PYTHONPATH", self._modules, is_wanted=is_loaded)
        if b"PATH" in env:
            has_scripts = os.path.isdir(self._bin) and bool(os.listdir(self._bin))
            _set_first(env, b"PATH", self._bin, is_wanted=is_loaded and has_scripts)
        if has_probe:
            env[PROBE_VARIABLE.encode()] = b"%d" % os.getpid()


def _copy(module: str, folder: str) -> None:
    source = os.path.join(os.path.dirname(os.path.dirname(__file__)), "probe", f"{module}.py")
    with open(f"{folder}/{module}.py", "wb") as file:
        file.write(__spec__.loader.get_data(source))  # type: ignore[union-attr]


def _set_first(env: dict[bytes, bytes], name: bytes, folder: str, *, is_wanted: bool) -> None:
    """Put the folder at the start of a list of folders, or else take it out."""
    own = os.fsencode(folder)
    entries = env[name].split(b":") if env.get(name) else []
    if not is_wanted and own not in entries:
        return
    others = [entry for entry in entries if entry != own]
    env[name] = b":".join([own, *others] if is_wanted else others)
    if not env[name]:
        del env[name]
