"""Running, locking and waiting, with failures that say what went wrong."""

import fcntl
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandbox.errors import SandboxError
from sandbox.layout import LOOPBACK

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Return a command's output, or raise with the end of its error output."""
    result = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise SandboxError(f"`{shlex.join(map(str, command))}` failed:\n{result.stderr[-2000:]}")
    return result.stdout


def wait_until(condition: Callable[[], bool], what: str, seconds: float = 180) -> None:
    """Poll ``condition`` until it holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SandboxError(f"Gave up after {seconds:.0f} s of waiting for {what}.")
        time.sleep(0.1)


def log_tail(log: Path) -> str:
    """Return a log's last lines, under its path."""
    return "\n".join([f"{log} ends:", *log.read_text(errors="replace").splitlines()[-15:]])


def free_ports(count: int) -> list[int]:
    """Return distinct loopback ports that nothing listens on."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def empty_folder(folder: Path) -> Path:
    """Create ``folder``, discarding whatever it held."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes out of a block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def fill_once(folder: Path, recipe: object, fill: Callable[[Path], None]) -> None:
    """Have ``fill`` populate an empty ``folder``, unless it once finished doing so for this recipe."""
    stamp = folder.with_name(f"{folder.name}.done")
    with locked(folder.with_name(f"{folder.name}.lock")):
        if folder.exists() and stamp.exists() and stamp.read_text() == repr(recipe):
            return
        stamp.unlink(missing_ok=True)
        fill(empty_folder(folder))
        stamp.write_text(repr(recipe))
