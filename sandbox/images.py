"""Loading built images into the running cluster."""

import hashlib
import io
import json
import tarfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from sandbox import layers
from sandbox.layout import CONTAINERD_SOCKET, RUN, RUNTIME
from sandbox.namespaces import command_inside, is_running, running_nodes
from sandbox.node import FIRST, Node
from sandbox.recipes import Image
from sandbox.system import SYSTEM_PATH, run


def loaded() -> set[str]:
    """Return the names, as pods spell them, of the images in the cluster; none if it is not running."""
    if not is_running():
        return set()
    return {_short_name(name) for name in _references(FIRST) if not name.startswith("sha256:")}


def load(images: Sequence[Image]) -> None:
    """Give each node those images that it lacks or has in another version. Their layers must be built."""
    # containerd also lists each image under the digest of its configuration.
    present = {node: _references(node) for node in running_nodes()}
    missing = {node: [each for each in images if _identity(each) not in present[node]] for node in present}
    lacking = [node for node in missing if missing[node]]
    if not lacking:
        return
    bundled = [image for image in images if any(image in each for each in missing.values())]
    bundle = RUN / "images.tar"
    _write_docker_archive(bundled, bundle)
    for node in lacking:
        # That listing is made only for a new name, so an outdated image gives up its name first.
        names = {image.name for image in missing[node]}
        if outdated := [reference for reference in present[node] if _short_name(reference) in names]:
            _ctr(node, "images", "remove", *outdated)
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(import_archive, bundle), lacking))
    bundle.unlink()
    for node in lacking:
        _share_layers(bundled, node)


def import_archive(path: Path, node: Node = FIRST) -> None:
    """Import the images of an archive in the format of ``docker save``.

    A further node unpacks an image only when a pod first needs it.
    """
    _ctr(node, "images", "import", f"--no-unpack={node != FIRST}", path)


def _share_layers(images: Sequence[Image], node: Node) -> None:
    """Replace containerd's copy of each layer's tar file with a link to ours."""
    blobs = node.folder / "var/lib/containerd/io.containerd.content.v1.content/blobs"
    link = node.folder / "layer.tar"
    for layer in {layer for image in images for layer in image.layers}:
        blob = blobs / layers.digest(layer).replace(":", "/")
        if not blob.samefile(layers.archive(layer)):
            link.hardlink_to(layers.archive(layer))
            link.replace(blob)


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


def _references(node: Node) -> set[str]:
    return set(_ctr(node, "images", "list", "--quiet").split())


def _ctr(node: Node, *arguments: str | Path) -> str:
    ctr = (RUNTIME / "usr/bin/ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")
    return run(*command_inside(*ctr, *arguments, node=node))
