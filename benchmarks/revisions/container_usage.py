"""Runs in a container, and prints the processor seconds and the resident bytes of its processes.

It leaves out itself, and the program whose name is its argument.
"""

import contextlib
import os
import sys
from pathlib import Path

cpu_seconds = 0.0
resident_bytes = 0
for process in Path("/proc").glob("[0-9]*"):
    # A short-lived process may end while it is being read.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if int(process.name) == os.getpid() or (process / "comm").read_text().strip() == sys.argv[1]:
            continue
        fields = (process / "stat").read_text().rpartition(") ")[2].split()
        ticks_of_ended_children = int(fields[13]) + int(fields[14])
        cpu_seconds += ticks_of_ended_children / os.sysconf("SC_CLK_TCK")
        resident_bytes += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
        # An idle process uses less than a tick in a round, and this file counts nanoseconds.
        for statistics in process.glob("task/*/schedstat"):
            cpu_seconds += int(statistics.read_text().split()[0]) / 1e9
print(cpu_seconds, resident_bytes)
