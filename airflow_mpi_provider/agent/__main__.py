"""``python -I -S agent.zip PROGRAM ARGUMENT...``: runs ``lead``, ``worker``, ``rank`` or ``rsh``."""

import os
import sys

_PROGRAMS = {
    "lead": ("agent.system.main", "lead"),
    "worker": ("agent.system.main", "worker"),
    "rank": ("agent.system.rank", "main"),
    "rsh": ("agent.system.rsh", "main"),
}

if __name__ == "__main__":
    module, function = _PROGRAMS[sys.argv[1]]
    program = getattr(__import__(module, fromlist=[function]), function)
    os._exit(program(*sys.argv[2:]))
