"""Building a layer's recipe into a tar file, once."""

import hashlib
import re
import shutil
from functools import partial
from pathlib import Path

from sandbox import debian, wheels
from sandbox.layout import LAYERS
from sandbox.recipes import Layer
from sandbox.system import SYSTEM_PATH, fill_once, run


def build(layer: Layer) -> None:
    """Build ``layer`` unless its recipe is unchanged since the last build."""
    fill_once(LAYERS / layer.name, layer, partial(_build, layer))


def archive(layer: Layer) -> Path:
    """Return the tar file of a built layer."""
    return LAYERS / layer.name / "layer.tar"


def digest(layer: Layer) -> str:
    """Return the digest of a built layer's tar file."""
    return (LAYERS / layer.name / "digest").read_text()


def _build(layer: Layer, folder: Path) -> None:
    root = folder / "root"
    root.mkdir()
    if layer.debian:
        inherited = debian.with_dependencies(layer.base.debian) if layer.base else set()
        debian.unpack(debian.with_dependencies([*inherited, *layer.debian]) - inherited, root)
    if layer.wheels:
        wheels.install(layer.wheels, layer.source_packages, root, _python_version())
    for path, text in layer.files:
        _place(root, path).write_text(text)
    for path, target in layer.links:
        _place(root, path).symlink_to(target)
    run("sh", "-ec", layer.finish, cwd=root)
    if layer.base:
        build(layer.base)
        root = root.rename(_cleared(LAYERS / layer.base.name / "root/tmp" / layer.name))
        _compile_python(root.parent.parent, f"/tmp/{layer.name}")
    elif (root / "usr/bin/python3").exists():
        _compile_python(root, "/usr/lib")
    run("tar", "--create", "--numeric-owner", "--file", archive(layer), "--directory", root, ".")
    with archive(layer).open("rb") as file:
        (folder / "digest").write_text(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")
    if layer.base:
        shutil.rmtree(root)


def _place(root: Path, path: str) -> Path:
    place = root / path.lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    place.unlink(missing_ok=True)
    return place


def _cleared(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def _python_version() -> str:
    packages = " ".join(debian.with_dependencies(["python3-minimal"]))
    return str(re.findall(r"python(3\.\d+)-minimal", packages)[0])


def _compile_python(root: Path, folder: str) -> None:
    """Compile with the image's own Python, or every container would do it again on each import."""
    script = "import compileall, re, sys; compileall.compile_dir(sys.argv[1], rx=re.compile('/tests?/'))"
    run("chroot", root, "python3", "-c", script, folder, env={"PATH": SYSTEM_PATH})
