"""Keeping Python's garbage collector from stalling the event loop that all triggers share.

A full collection visits every object in the process, and Python starts one whenever their number has grown by
a quarter. With a thousand jobs it outlasts Airflow's limit of 0.2 s, and finds next to nothing.
"""

import contextlib
import gc
from collections.abc import Iterator

CROWD = 200
"""The number of waiting jobs from which full collections are made rarer."""
_RARER = 10

_waiting = 0
_usual = gc.get_threshold()


def skip_loaded_code() -> None:
    """Leave what exists now, which is mostly Airflow's modules, out of all later collections."""
    gc.freeze()


@contextlib.contextmanager
def counted() -> Iterator[None]:
    """Count a job as waiting."""
    global _waiting, _usual
    _waiting += 1
    if _waiting == CROWD:
        _usual = young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, old * _RARER)
    try:
        yield
    finally:
        if _waiting == CROWD:
            gc.set_threshold(*_usual)
        _waiting -= 1
