"""Python packages for an image: downloaded by this environment's pip, for the image's Python."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sandbox.layout import CACHE
from sandbox.system import run

INSTALLER = "pip-25.2-py3-none-any.whl"


def download(wheels: Sequence[str], source_packages: Sequence[str], folder: Path, python: str) -> None:
    """Fill ``folder`` with these packages' wheels, those that they need, and ``INSTALLER``.

    ``source_packages`` are built here, so they must be pure Python.
    """
    _pip(
        *("download", f"--dest={folder}", f"--python-version={python}", "--only-binary=:all:"),
        *("pip==25.2", *wheels),
        *(_build_wheel(package, folder / package) for package in source_packages),
    )


def _build_wheel(package: str, folder: Path) -> Path:
    # Chainer's setup.py needs parts of setuptools that version 70 dropped.
    _pip("install", f"--target={folder / 'tools'}", "setuptools==69.5.1", "wheel==0.43.0")
    _pip(
        *("wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={folder}", package),
        PYTHONPATH=str(folder / "tools"),
    )
    return next(folder.glob("*.whl"))


def _pip(*arguments: str | Path, **env: str) -> None:
    run(sys.executable, "-m", "pip", f"--cache-dir={CACHE / 'pip'}", *arguments, env={**os.environ, **env})
