"""Loading built images into the running cluster."""

import hashlib
import io
import json
import tarfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sandbox import layers
from sandbox.layout import CONTAINERD_SOCKET, RUNTIME
from sandbox.namespaces import command_inside, is_running, running_nodes
from sandbox.node import FIRST, Node
from sandbox.recipes import Image, Layer
from sandbox.system import SYSTEM_PATH, run

_CTR = (RUNTIME / "usr/bin/ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io")
_CONTENT = "var/lib/containerd/io.containerd.content.v1.content"
_OCI = "application/vnd.oci.image"


def loaded() -> set[str]:
    """Return the names, as pods spell them, of the images in the cluster; none if it is not running."""
    if not is_running():
        return set()
    return {_short_name(name) for name in _references(FIRST) if not name.startswith("sha256:")}


def load(images: Sequence[Image]) -> None:
    """Give each node those images that it lacks or has in another version. Their layers must be built."""
    with ThreadPoolExecutor() as pool:
        for loading in [pool.submit(_load, images, node) for node in running_nodes()]:
            loading.result()


def import_archive(path: Path) -> None:
    """Import the images of an archive in the format of ``docker save`` on the first node."""
    _ctr(FIRST, "images", "import", path)


def _load(images: Sequence[Image], node: Node) -> None:
    # containerd also lists each image under the digest of its configuration.
    present, content = _references(node), _ctr(node, "content", "list", "--quiet").split()
    absent = {layer for image in images for layer in image.layers if layers.digest(layer) not in content}
    missing = [each for each in images if _identity(each) not in present or absent.intersection(each.layers)]
    if not missing:
        return
    # That listing is made only for a new name, so an outdated image gives up its name first.
    names = {image.name for image in missing}
    if outdated := [reference for reference in present if _short_name(reference) in names]:
        _ctr(node, "images", "remove", *outdated)
    index = node.folder / "images.tar"
    _write_archive_without_layers(missing, index)
    # Before the layers, since containerd discards content to which no image refers.
    _ctr(node, "images", "import", "--no-unpack", index)
    for layer in {layer for image in missing for layer in image.layers}:
        _link_layer(layer, node)
    # Further nodes unpack an image only when a pod first needs it.
    if node == FIRST:
        import_archive(index)


def _link_layer(layer: Layer, node: Node) -> None:
    """Link a layer into containerd's store. ``ingest`` copies it only if a clean-up there comes between."""
    archive, digest = layers.archive(layer), layers.digest(layer)
    with suppress(FileExistsError):
        (node.folder / _CONTENT / _blob_path(digest)).hardlink_to(archive)
    expected = (f"--expected-digest={digest}", f"--expected-size={archive.stat().st_size}")
    ingest = (*_CTR, "content", "ingest", *expected, layer.name)
    run(*command_inside("sh", "-c", '"$@" < "$0"', archive, *ingest, node=node))


def _write_archive_without_layers(images: Sequence[Image], path: Path) -> None:
    documents = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def add(kind: str, content: bytes) -> dict[str, object]:
        documents[_blob_path(_digest(content))] = content
        return {"mediaType": f"{_OCI}.{kind}.v1+json", "digest": _digest(content), "size": len(content)}

    manifests = []
    for image in images:
        parts = {"config": add("config", _configuration(image)), "layers": list(map(_describe, image.layers))}
        name = {"io.containerd.image.name": f"docker.io/library/{image.name}"}
        manifests.append(
            add("manifest", json.dumps({"schemaVersion": 2} | parts).encode()) | {"annotations": name}
        )
    documents["index.json"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
    with tarfile.open(path, "w") as bundle:
        for file, content in documents.items():
            member = tarfile.TarInfo(file)
            member.size = len(content)
            bundle.addfile(member, io.BytesIO(content))


def _describe(layer: Layer) -> dict[str, object]:
    size = layers.archive(layer).stat().st_size
    return {"mediaType": f"{_OCI}.layer.v1.tar", "digest": layers.digest(layer), "size": size}


def _configuration(image: Image) -> bytes:
    env = (f"PATH={SYSTEM_PATH}", "FROM_IMAGE=yes", *image.env)
    return json.dumps(
        {
            "architecture": "amd64",
            "os": "linux",
            "config": {
                "Env": list({entry.partition("=")[0]: entry for entry in env}.values()),
                "User": image.user,
                "WorkingDir": image.working_dir,
                "Entrypoint": image.entrypoint,
                "Cmd": [] if image.entrypoint else ["bash"],
            },
            "rootfs": {"type": "layers", "diff_ids": [layers.digest(layer) for layer in image.layers]},
        }
    ).encode()


def _identity(image: Image) -> str:
    return _digest(_configuration(image))


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _short_name(reference: str) -> str:
    return reference.rpartition("/")[2]


def _references(node: Node) -> set[str]:
    return set(_ctr(node, "images", "list", "--quiet").split())


def _ctr(node: Node, *arguments: str | Path) -> str:
    return run(*command_inside(*_CTR, *arguments, node=node))
