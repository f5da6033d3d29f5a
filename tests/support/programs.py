"""Programs that some tests need, found on PATH or unpacked under .sandbox; the machine is left as it is."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from sandbox import conda, debian
from sandbox.layout import HOME
from sandbox.system import fill_once
from tests.support.session import leave_out

PROGRAMS = HOME / "programs"


def from_conda(package):
    """The ``bin`` folder of a conda-forge package, given as ``name`` or ``name=version``."""
    prefix = PROGRAMS / package.replace("=", "-")
    conda.install_into(prefix, (package,))
    return prefix / "bin"


def chromium():
    """The path of a Chromium that can run headless."""
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if found := shutil.which(name):
            return Path(found)
    if not shutil.which("apt-get"):
        leave_out("The page's tests need Chromium on PATH, or apt to fetch it.")
    folder = PROGRAMS / "chromium"
    packages = ("chromium-headless-shell", "fonts-dejavu-core")
    fill_once(folder, packages, lambda root: _unpack_chromium(packages, root))
    return folder / "chromium"


def _unpack_chromium(packages, root):
    listing = ["dpkg-query", "--show", "--showformat", "${db:Status-Status} ${Package}\n"]
    lines = subprocess.check_output(listing, text=True).splitlines()
    installed = {line.split()[1] for line in lines if line.startswith("installed ")}
    debian.unpack(debian.with_dependencies(packages) - installed | set(packages), root)
    (root / "fonts.conf").write_text(
        f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir>"
        "<include ignore_missing='yes'>/etc/fonts/fonts.conf</include></fontconfig>"
    )
    folders = [*root.glob("usr/lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu/pulseaudio")]
    libraries = os.pathsep.join(map(str, folders))
    settings = [f"LD_LIBRARY_PATH={libraries}", f"FONTCONFIG_FILE={root}/fonts.conf"]
    command = shlex.join(["env", *settings, f"{root}/usr/lib/chromium/chromium-headless-shell"])
    (root / "chromium").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (root / "chromium").chmod(0o755)
