import pytest

from sandbox.namespaces import supervisor_pid


@pytest.fixture(scope="session")
def supervisor(cluster) -> int:
    """The id of this checkout's sandbox, which is started if need be."""
    pid = supervisor_pid()
    assert pid is not None
    return pid
