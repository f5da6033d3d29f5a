"""What the start-up scripts ask of the image's own Python, which may be as old as 3.6.

Each function imports what it needs, since `runs_agent` delays the start of every pod.
"""

import os
import sys

_OLDEST_FOR_THE_AGENT = (3, 8)


def runs_agent() -> int:
    """Print this Python's path if it can run the agent."""
    import _ssl  # noqa: F401
    import termios  # noqa: F401
    import zlib  # noqa: F401

    if sys.version_info[:2] < _OLDEST_FOR_THE_AGENT:
        return 1
    print(sys.executable)
    return 0


def install(requirements: str, folder: str) -> int:
    """Install into an environment on top of this Python's, and print the folder of its packages.

    pip then sees what the image has, and need write nothing there.
    """
    import subprocess
    import venv

    venv.create(folder, symlinks=True)
    version = ".".join(map(str, sys.version_info[:2]))
    packages = os.path.join(folder, "lib", f"python{version}", "site-packages")
    earlier = [path for path in sys.path if path.endswith("-packages")]
    with open(os.path.join(packages, "image.pth"), "w") as file:
        file.write(f"import site; list(map(site.addsitedir, {earlier!r}))\n")
    options = ["--disable-pip-version-check", "--no-cache-dir", "--no-input", "--progress-bar", "off"]
    argv = [os.path.join(folder, "bin", "python"), "-m", "pip", "install", *options, "-r", requirements]
    pip = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    errors = []
    last_package = b""
    for line in pip.stdout or ():
        os.write(2, line)
        if line.startswith((b"ERROR", b"Failed to build")) or b"No module named pip" in line:
            errors.append(line.strip())
        elif line.startswith((b"Collecting ", b"Processing ")):
            last_package = line.split()[1]
    if pip.wait():
        why = b" ".join(errors[-2:]) or b"pip failed at " + last_package
        os.write(2, b"airflow-mpi: the requirements could not be installed: " + why + b"\n")
        return 1
    print(packages)
    return 0


def hides_nothing(code: str) -> int:
    """Exit with 0 if no module in the folder has the name of one that the program finds now."""
    import importlib.util

    entries = os.listdir(code)
    names = [entry[:-3] for entry in entries if entry.endswith(".py")]
    names += [entry for entry in entries if os.path.isfile(os.path.join(code, entry, "__init__.py"))]
    modules = (name for name in names if name.isidentifier() and not name.startswith("__"))
    return any(spec and spec.origin for spec in map(importlib.util.find_spec, modules))


if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    if action == "runs-agent":
        sys.exit(runs_agent())
    del sys.path[0]  # That is the folder of this script.
    sys.exit(install(*arguments) if action == "install" else hides_nothing(*arguments))
