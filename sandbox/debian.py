"""Packages from the machine's apt sources, unpacked into a folder and never installed."""

import functools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sandbox.layout import APT
from sandbox.system import locked, run

# Private lists and an empty package database: apt resolves as if for a blank machine.
_CONFIGURATION = f"""
Dir::State "{APT}";
Dir::State::lists "{APT}/lists";
Dir::State::status "/dev/null";
Dir::Cache "{APT}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::Cache::srcpkgcache "srcpkgcache.bin";
Dir::Log "{APT}";
Acquire::Languages "none";
Acquire::Retries "3";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
// The machine's hooks write to its own caches.
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def with_dependencies(packages: Iterable[str]) -> set[str]:
    """Return the names of ``packages`` and of all that they need."""
    plan = _apt_get("--simulate", "install", *packages)
    return {line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")}


def unpack(packages: Iterable[str], root: Path) -> None:
    """Put the files of exactly these packages under ``root``, with ``/bin`` and the like in ``/usr``."""
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(dir=root.parent) as downloads:
        _apt_get("download", *packages, cwd=Path(downloads))
        # `dpkg-deb --extract` would replace the links above with folders.
        extract = (
            'dpkg-deb --fsys-tarfile "$1" | tar --extract --keep-directory-symlink --directory "$2"'
            " --exclude ./usr/share/doc --exclude ./usr/share/man --exclude ./usr/share/locale"
        )
        for archive in sorted(Path(downloads).glob("*.deb")):
            run("bash", "-o", "pipefail", "-c", extract, "extract", archive, root)


def _apt_get(*arguments: str, cwd: Path | None = None) -> str:
    with locked(APT / "update.lock"):
        configuration = _updated_configuration()
    return run("apt-get", "-c", configuration, *arguments, cwd=cwd, env={**os.environ, "LC_ALL": "C"})


@functools.cache
def _updated_configuration() -> Path:
    for name in ("lists", "archives"):
        (APT / name / "partial").mkdir(parents=True, exist_ok=True)
    configuration = APT / "apt.conf"
    configuration.write_text(_CONFIGURATION)
    run("apt-get", "-c", configuration, "update")
    return configuration
