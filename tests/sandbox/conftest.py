import os

import pytest

import sandbox
from sandbox import cluster
from sandbox.namespaces import supervisor_pid
from sandbox.recipes import DEMO


@pytest.fixture(scope="session")
def supervisor() -> int:
    """The id of this checkout's sandbox, which is started if need be."""
    if reason := sandbox.unavailable_reason():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"No sandbox: {reason}.")
    cluster.up([DEMO])
    pid = supervisor_pid()
    assert pid is not None
    return pid
