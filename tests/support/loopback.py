"""A local mpirun listens on every interface that it sees, so tests show it only loopback."""

import ctypes
import fcntl
import socket
import struct
import sys
from pathlib import Path

import pytest

_NETWORK_NAMESPACE = 0x40000000
_SET_INTERFACE_FLAGS = 0x8914
_UP_AND_RUNNING = 0x41


@pytest.fixture
def loopback_only():
    """Give this thread, and all that it starts, a network of its own. That takes root on Linux."""
    libc = ctypes.CDLL(None)
    if sys.platform != "linux":
        yield
        return
    with Path("/proc/thread-self/ns/net").open() as usual:
        if libc.unshare(_NETWORK_NAMESPACE) != 0:
            yield
            return
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
            yield
        finally:
            assert libc.setns(usual.fileno(), _NETWORK_NAMESPACE) == 0
