"""Loading built images into the running cluster."""

import hashlib
import io
import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

from sandbox import layers
from sandbox.layout import CONTAINERD_SOCKET, RUN, RUNTIME
from sandbox.namespaces import command_inside, is_running
from sandbox.recipes import Image
from sandbox.system import SYSTEM_PATH, run


def loaded() -> set[str]:
    """Return the names, as pods spell them, of the images in the cluster; none if it is not running."""
    if not is_running():
        return set()
    return {_short_name(name) for name in _references() if not name.startswith("sha256:")}


def load(images: Sequence[Image]) -> None:
    """Import those images that the cluster lacks or has in another version. Their layers must be built."""
    # containerd also lists each image under the digest of its configuration.
    present = _references()
    missing = [image for image in images if _identity(image) not in present]
    if not missing:
        return
    bundle = RUN / "images.tar"
    _write_docker_archive(missing, bundle)
    # That listing is made only for a new name, so an outdated image gives up its name first.
    names = {image.name for image in missing}
    if outdated := [reference for reference in present if _short_name(reference) in names]:
        _ctr("images", "remove", *outdated)
    import_archive(bundle)
    bundle.unlink()


def import_archive(path: Path) -> None:
    """Import the images of an archive in the format of ``docker save``."""
    _ctr("images", "import", path)


def _write_docker_archive(images: Sequence[Image], path: Path) -> None:
    manifest = [
        {
            "Config": f"{_identity(image)}.json",
            "RepoTags": [image.name],
            "Layers": [f"{layer.name}.tar" for layer in image.layers],
        }
        for image in images
    ]
    documents = {f"{_identity(image)}.json": _configuration(image) for image in images}
    documents["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(path, "w") as bundle:
        for layer in {layer for image in images for layer in image.layers}:
            bundle.add(layers.archive(layer), f"{layer.name}.tar")
        for name, content in documents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            bundle.addfile(member, io.BytesIO(content))


def _configuration(image: Image) -> bytes:
    return json.dumps(
        {
            "architecture": "amd64",
            "os": "linux",
            "config": {
                "Env": [f"PATH={SYSTEM_PATH}", "FROM_IMAGE=yes", *image.env],
                "User": image.user,
                "WorkingDir": image.working_dir,
                "Entrypoint": image.entrypoint,
                "Cmd": [] if image.entrypoint else ["bash"],
            },
            "rootfs": {"type": "layers", "diff_ids": [layers.digest(layer) for layer in image.layers]},
        }
    ).encode()


def _identity(image: Image) -> str:
    return f"sha256:{hashlib.sha256(_configuration(image)).hexdigest()}"


def _short_name(reference: str) -> str:
    return reference.rpartition("/")[2]


def _references() -> set[str]:
    return set(_ctr("images", "list", "--quiet").split())


def _ctr(*arguments: str | Path) -> str:
    ctr = (RUNTIME / "usr/bin/ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")
    return run(*command_inside(*ctr, *arguments))
