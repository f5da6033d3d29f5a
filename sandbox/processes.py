"""Starting and watching a node's programs, as its PID 1."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from sandbox.layout import RUNTIME
from sandbox.system import SYSTEM_PATH, log_tail

Processes = dict[str, subprocess.Popen[bytes]]


def start(commands: Mapping[str, list[str]], logs: Path) -> Processes:
    """Start each command, with a log of its name."""
    env = {"PATH": f"{RUNTIME}/usr/bin:{RUNTIME}/usr/sbin:{SYSTEM_PATH}"}
    processes = {}
    for name, command in commands.items():
        with (logs / f"{name}.log").open("wb") as log:
            processes[name] = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
    return processes


def reap_until_one_stops(processes: Processes, logs: Path) -> str:
    """Collect the orphans that PID 1 inherits, such as containerd's shims, and return what stopped."""
    ended = None
    while True:
        for name, process in processes.items():
            if process.pid == ended or process.returncode is not None:
                return f"{name} stopped. {log_tail(logs / f'{name}.log')}"
        ended, _ = os.wait()
