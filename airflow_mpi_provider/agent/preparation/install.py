"""Installs the job's requirements into an environment on top of this Python's.

pip then sees what the image has, and need write nothing there.
"""

import contextlib
import fcntl
import os
import subprocess
import sys
import threading
import time
import venv
from typing import Iterator, List

from .pip_input import PipInput, UnusableError

_OPTIONS = ("--disable-pip-version-check", "--no-cache-dir", "--no-input", "--progress-bar", "off")
_QUIET_SECONDS = 60
_MOST_NAMED = 20
_INSTALLED = b"Successfully installed "
_IMAGE_PATHS = "0-image.pth"
"""Python reads it first, so that an editable project's folder hides no library of the image."""
_SITECUSTOMIZE = """\
import site, sys
if sys.version_info[:2] == {version!r} and sys.prefix != {folder!r}:
    for name in {names!r}:
        site.addpackage({packages!r}, name, None)
sys.path, whole_path = [entry for entry in sys.path if entry != {packages!r}], sys.path
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
finally:
    sys.path = whole_path
"""
"""Reads our ``.pth`` files, and then makes way for the image's own sitecustomize."""


def main(requirements: str, folder: str, code: str) -> int:
    """Print the folder of the new environment's packages."""
    started_at = time.monotonic()
    pip_input = PipInput(code)
    try:
        pip_input.add_job_file(requirements)
    except (UnusableError, OSError) as error:
        return _fail(os.fsencode(str(error)))
    packages = _create_environment(folder)
    argv = [os.path.join(folder, "bin", "python"), "-m", "pip", "install", *_OPTIONS]
    argv += ["-r", _write_lines(os.path.join(folder, "requirements.txt"), pip_input.requirements)]
    if pip_input.constraints:
        argv += ["-c", _write_lines(os.path.join(folder, "constraints.txt"), pip_input.constraints)]
    output: List[bytes] = []
    with contextlib.ExitStack() as stack:
        if pip_input.builds_in_code:
            stack.enter_context(_locked(code))
        exit_code = _run(argv, output)
    if exit_code:
        sys.stderr.buffer.write(b"".join(output))
        return _fail(_reason(output))
    _extend_to_the_images_python(folder, packages)
    _say(b"pip installed %s in %.0f s" % (_installed(output), time.monotonic() - started_at))
    print(packages)
    return 0


def _create_environment(folder: str) -> str:
    venv.create(folder, symlinks=True)
    version = ".".join(map(str, sys.version_info[:2]))
    packages = os.path.join(folder, "lib", f"python{version}", "site-packages")
    earlier = [path for path in sys.path if path.endswith("-packages")]
    with open(os.path.join(packages, _IMAGE_PATHS), "w") as file:
        file.write(f"import site; list(map(site.addsitedir, {earlier!r}))\n")
    return packages


def _write_lines(path: str, lines: List[str]) -> str:
    """The byte order mark tells pip the encoding, whatever the locale is."""
    with open(path, "w", encoding="utf-8-sig") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """The pods of a local job share the code's folder, and a build writes into it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _run(argv: List[str], output: List[bytes]) -> int:
    """Collect pip's output, and say now and then what a slow pip is doing."""
    has_ended = threading.Event()

    def report() -> None:
        while not has_ended.wait(_QUIET_SECONDS):
            _say(b"pip is still at work: " + b"".join(output[-1:]).strip()[:200])

    threading.Thread(target=report, daemon=True).start()
    pip = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for line in pip.stdout or ():
        output.append(line)
    has_ended.set()
    return pip.wait()


def _extend_to_the_images_python(folder: str, packages: str) -> None:
    """A program of the image, such as torchrun, starts the image's Python and not the new environment's.

    That finds our packages by PYTHONPATH, but would not read the ``.pth`` file of an editable one.
    """
    names = sorted(name for name in os.listdir(packages) if name.endswith(".pth") and name != _IMAGE_PATHS)
    if not names:
        return
    text = _SITECUSTOMIZE.format(version=sys.version_info[:2], folder=folder, packages=packages, names=names)
    with contextlib.suppress(FileExistsError), open(os.path.join(packages, "sitecustomize.py"), "x") as file:
        file.write(text)


def _installed(output: List[bytes]) -> bytes:
    # The output may also name what pip has installed for a build, but that is indented.
    lines = [line for line in output if line.startswith(_INSTALLED)]
    if not lines:
        return b"nothing new"
    names = lines[-1][len(_INSTALLED) :].split()
    more = b" and %d more" % (len(names) - _MOST_NAMED) if len(names) > _MOST_NAMED else b""
    return b", ".join(names[:_MOST_NAMED]) + more


def _reason(output: List[bytes]) -> bytes:
    errors = []
    last_package = b""
    for line in output:
        if line.lstrip().startswith((b"ERROR", b"Failed to build")) or b"No module named pip" in line:
            errors.append(line.strip())
        elif line.startswith((b"Collecting ", b"Processing ", b"Obtaining ")):
            last_package = line.split()[1]
    return b" ".join(errors[-2:]) or b"pip failed at " + last_package


def _fail(reason: bytes) -> int:
    _say(b"the requirements could not be installed: " + reason)
    return 1


def _say(text: bytes) -> None:
    sys.stderr.buffer.write(b"airflow-mpi: " + text + b"\n")
    sys.stderr.buffer.flush()
