"""Repositories and wheels for tests, which need no package index."""

import zipfile

# pip needs nothing else to run a build back end that is part of the project.
_BUILD_SYSTEM = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["tools"]
"""
_BACKEND = """
import os, tomllib, zipfile

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    os.mkdir("building")  # This fails while another build runs in the same folder.
    with open("pyproject.toml", "rb") as file:
        settings = tomllib.load(file)
    needs = "".join(f"Requires-Dist: {each}\\n" for each in settings["project"]["dependencies"])
    metadata = f"Metadata-Version: 2.1\\nName: acme\\nVersion: 2.0\\n{needs}"
    about = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    name = "acme-2.0-py3-none-any.whl"
    with zipfile.ZipFile(os.path.join(wheel_directory, name), "w") as wheel:
        wheel.writestr("acme.pth", os.path.abspath(settings["tool"]["modules"]) + "\\n")
        wheel.writestr("acme-2.0.dist-info/METADATA", metadata)
        wheel.writestr("acme-2.0.dist-info/WHEEL", about)
        wheel.writestr("acme-2.0.dist-info/RECORD", "acme.pth,,")
    os.rmdir("building")
    return name
"""


def write(folder, files):
    """Write texts and bytes by their relative paths, and return the folder."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def editable_project(modules="src", dependencies=()):
    """The files that let pip install the project acme as editable."""
    project = f'[project]\nname = "acme"\nversion = "2.0"\ndependencies = {list(dependencies)}\n'
    return {
        "pyproject.toml": f'{_BUILD_SYSTEM}{project}[tool]\nmodules = "{modules}"\n',
        "tools/backend.py": _BACKEND,
    }


def wheel(folder, name, requires="", version="1.0"):
    folder.mkdir(parents=True, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    if requires:
        metadata += f"Requires-Dist: {requires}\n"
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", f"NAME = {name!r}\nVERSION = {version!r}\n")
        archive.writestr(f"{about}/METADATA", metadata)
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/RECORD", "")
