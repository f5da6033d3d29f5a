"""Python packages for an image, installed by this environment's pip for the image's Python."""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sandbox.layout import CACHE
from sandbox.system import run

# Where pip's --target leaves programs and data, which belong under the prefix.
_PREFIX_FOLDERS = ("bin", "etc", "include", "lib", "libexec", "opt", "share")


def install(wheels: Sequence[str], source_packages: Sequence[str], root: Path, python_version: str) -> None:
    """Install into ``root``'s ``/usr/local``. ``source_packages`` must be pure Python."""
    prefix = root / "usr/local"
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        target = Path(scratch, "target")
        _pip(
            *("install", f"--target={target}", f"--python-version={python_version}"),
            *("--only-binary=:all:", "--no-compile", *wheels),
            *(_build_wheel(package, Path(scratch, package)) for package in source_packages),
        )
        prefix.mkdir(parents=True, exist_ok=True)
        for entry in list(target.iterdir()):
            if entry.name in _PREFIX_FOLDERS:
                shutil.move(entry, prefix)
        shutil.move(target, prefix / f"lib/python{python_version}/dist-packages")
    for program in prefix.glob("bin/*"):
        content = program.read_bytes()
        program.write_bytes(content.replace(os.fsencode(sys.executable), b"/usr/bin/python3", 1))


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
