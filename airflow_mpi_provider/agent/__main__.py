"""``python -I -S agent.zip MODULE ARGUMENT...``: runs ``lead``, ``worker``, ``rank`` or ``rsh``."""

import os
import sys

if __name__ == "__main__":
    os._exit(__import__(f"agent.{sys.argv[1]}", fromlist=["main"]).main(*sys.argv[2:]))
