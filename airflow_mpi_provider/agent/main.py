"""``python -I -S main.py MODULE ARGUMENT...``: runs ``lead``, ``worker``, ``rank`` or ``rsh``."""

import os
import sys

if __name__ == "__main__":
    parent, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    sys.path.append(parent)
    sys.dont_write_bytecode = True
    code = __import__(f"{package}.{sys.argv[1]}", fromlist=["main"]).main(*sys.argv[2:])
    os._exit(code)
