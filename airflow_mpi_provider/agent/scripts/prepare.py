"""``prepare.py TASK ARGUMENT...``: what the start-up scripts ask of the image's own Python.

That may be as old as 3.6. Each function imports what it needs, since `runs_agent` delays the start of
every pod.
"""

import os
import sys

_OLDEST_FOR_THE_AGENT = (3, 8)
_PACKAGE = "airflow_mpi_preparation"


def runs_agent() -> int:
    """Print this Python's path if it can run the agent."""
    import _ssl  # noqa: F401
    import termios  # noqa: F401
    import zlib  # noqa: F401

    if sys.version_info[:2] < _OLDEST_FOR_THE_AGENT:
        return 1
    print(sys.executable)
    return 0


def run_module(name: str, *arguments: str) -> int:
    """Run a module of ``agent.preparation``, under a name that none of the program's modules has."""
    import importlib

    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    package = type(sys)(_PACKAGE)
    package.__path__ = [os.path.join(folder, "agent.zip", "agent", "preparation")]
    sys.modules[_PACKAGE] = package
    exit_code: int = importlib.import_module(f"{_PACKAGE}.{name}").main(*arguments)
    return exit_code


if __name__ == "__main__":
    sys.exit(runs_agent() if sys.argv[1] == "runs-agent" else run_module(*sys.argv[1:]))
