"""Building a layer's recipe into a tar file, once."""

import hashlib
import re
import tempfile
from functools import partial
from pathlib import Path

from sandbox import conda, debian, wheels
from sandbox.layout import LAYERS
from sandbox.recipes import CONDA_PREFIX, Layer
from sandbox.system import SYSTEM_PATH, fill_once, run

# Without bytecode in the image, every container would compile each module that it imports.
_COMPILE = "import compileall, re, sys; compileall.compile_dir(sys.argv[1], rx=re.compile('/tests?/'))"


def build(layer: Layer) -> None:
    """Build ``layer`` unless its recipe is unchanged since the last build."""
    fill_once(LAYERS / layer.name, layer, partial(_build, layer))


def archive(layer: Layer) -> Path:
    """Return the tar file of a built layer."""
    return LAYERS / layer.name / "layer.tar"


def digest(layer: Layer) -> str:
    """Return the digest of a built layer's tar file."""
    return archive(layer).with_name("digest").read_text()


def _build(layer: Layer, folder: Path) -> None:
    root, downloads = folder / "root", folder / "wheels"
    root.mkdir()
    _gather_files(layer, root)
    if layer.base is None:
        if (root / "usr/bin/python3").exists():
            _python(root, "-c", _COMPILE, root / "usr/lib")
        _pack(layer, root)
        return
    if layer.wheels:
        wheels.download(layer.wheels, layer.source_packages, downloads, _python_version())
    # Everything above overlaps with the base's own build. The rest needs its Python, so we move in.
    build(layer.base)
    base = LAYERS / layer.base.name / "root"
    with tempfile.TemporaryDirectory(dir=base / "tmp") as visit:
        root = root.rename(Path(visit, "root"))
        if layer.wheels:
            _install_wheels(base, downloads.rename(Path(visit, "wheels")), root)
        _python(base, "-c", _COMPILE, root)
        _pack(layer, root)


def _gather_files(layer: Layer, root: Path) -> None:
    if layer.debian:
        inherited = debian.with_dependencies(layer.base.debian) if layer.base else set()
        debian.unpack(debian.with_dependencies([*inherited, *layer.debian]) - inherited, root)
    if layer.conda:
        conda.unpack(layer.conda, root, CONDA_PREFIX)
    for path, text in layer.files:
        _make_room(root, path).write_text(text)
    for path, target in layer.links:
        _make_room(root, path).symlink_to(target)
    run("sh", "-ec", layer.finish, cwd=root)


def _make_room(root: Path, path: str) -> Path:
    place = root / path.lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    place.unlink(missing_ok=True)
    return place


def _python_version() -> str:
    packages = " ".join(debian.with_dependencies(["python3-minimal"]))
    return str(re.findall(r"python(3\.\d+)-minimal", packages)[0])


def _install_wheels(base: Path, downloads: Path, root: Path) -> None:
    pip = downloads / wheels.INSTALLER / "pip"
    options = ("--no-index", "--no-deps", "--ignore-installed", "--no-compile")
    _python(base, pip, "install", "--root", root, *options, *downloads.glob("*.whl"))


def _python(base: Path, *arguments: str | Path) -> None:
    """Run the image's own Python. Arguments that are paths must lie under ``base``."""
    inside = [f"/{each.relative_to(base)}" if isinstance(each, Path) else each for each in arguments]
    run("chroot", base, "python3", *inside, env={"PATH": SYSTEM_PATH})


def _pack(layer: Layer, root: Path) -> None:
    run("tar", "--create", "--numeric-owner", "--file", archive(layer), "--directory", root, ".")
    with archive(layer).open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    archive(layer).with_name("digest").write_text(f"sha256:{checksum}")
