"""``pack_image.py NAME ARCHIVE`` saves the container that it runs in as an image, in Docker's format."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def main(name: str, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # --one-file-system leaves out /proc, /sys, /dev and the volumes.
        pack = [
            "tar",
            "--create",
            "--one-file-system",
            "--numeric-owner",
            "--exclude=./tmp/*",
            "--exclude=./sys",
        ]
        subprocess.run([*pack, "--file", folder / "layer.tar", "--directory=/", "."], check=True)
        with (folder / "layer.tar").open("rb") as layer:
            digest = hashlib.file_digest(layer, "sha256").hexdigest()
        machine = os.uname().machine
        config = {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine),
            "config": {"Env": [f"PATH={os.environ['PATH']}"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "manifest.json").write_text(json.dumps(manifest))
        # A running k3s watches the folder, and must not find half an archive.
        partial = archive.with_suffix(".partial")
        subprocess.run(
            ["tar", "--create", "--file", partial, *(each.name for each in folder.iterdir())],
            cwd=folder,
            check=True,
        )
        partial.replace(archive)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
