"""Kubernetes, etcd, CoreDNS and other programs from conda-forge, with no conda on the machine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rattler

from sandbox.layout import CACHE, CONDA, KUBECTL
from sandbox.system import fill_once

PACKAGES = (
    "kubernetes-server==1.34.3",
    "kubernetes-node==1.34.3",
    "kubernetes-client==1.34.3",
    "etcd==3.4.16",
    "coredns==1.8.4",
)


def install() -> None:
    """Install the programs unless they are there already."""
    install_into(CONDA, PACKAGES)
    if not KUBECTL.exists():
        KUBECTL.parent.mkdir(exist_ok=True)
        KUBECTL.unlink(missing_ok=True)
        KUBECTL.symlink_to(Path("..", CONDA.name, "bin", "kubectl"))


def install_into(prefix: Path, packages: tuple[str, ...]) -> None:
    """Make ``prefix`` an environment with these packages, unless it is one already."""
    fill_once(prefix, packages, lambda _: _install(prefix, packages, prefix))


def unpack(packages: tuple[str, ...], root: Path, prefix: str) -> None:
    """Put the packages into an image's ``root``, for use at ``prefix`` in its containers."""
    _install(root / prefix.lstrip("/"), packages, Path(prefix))


def _install(folder: Path, packages: tuple[str, ...], prefix: Path) -> None:
    """In a thread, because the caller may be inside an event loop, as the benchmarks are."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _solve_and_install(folder, packages, prefix)).result()


async def _solve_and_install(folder: Path, packages: tuple[str, ...], prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=CACHE / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, folder, cache_dir=CACHE / "conda", show_progress=False, alternative_target_prefix=prefix
    )
