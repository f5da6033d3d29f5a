"""A killed task's last deed.

Airflow follows SIGTERM with SIGKILL to the task's process group five seconds later, and logging in to a slow
cluster can take longer than that. So the deed is done by a child process, outside that group.
"""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any

_SECONDS = 50
"""The child's whole life. Airflow's supervisor waits a minute for whoever holds the task's sockets."""


def run_detached(deed: Callable[[], Coroutine[Any, Any, object]]) -> bool:
    """Whether the deed succeeded. It must not call Airflow, whose channel is not the child's to use."""
    try:
        child = os.fork()
    except OSError:
        return False
    if child:
        return os.waitpid(child, 0)[1] == 0
    code = 1
    try:
        os.setsid()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS)
        asyncio.run(deed())
        code = 0
    finally:
        os._exit(code)
