"""Python imports this as it starts. It starts the probe, and then makes way for the image's own.

Any Python in the image may read this file, so it keeps to the syntax of Python 2.7.
"""

import os
import sys

_OLDEST = (3, 8)


def _start():  # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    startup = None
    if sys.version_info[:2] >= _OLDEST:
        try:
            startup = __import__("airflow_mpi_probe.startup").startup
        except Exception:
            pass
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if startup:
        startup.separate_wandb_runs()
        startup.start_probe(os.path.dirname(folder))
    try:
        _import_the_images_own()
    finally:
        if startup:
            startup.prepare_launcher(os.path.dirname(folder))


def _import_the_images_own():  # type: () -> None
    """It takes this module's place. If there is none, ``site`` gets the ImportError that it expects."""
    ours = sys.modules.pop("sitecustomize")  # noqa: F841 - Python 2 would clear a module that nobody holds.
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
