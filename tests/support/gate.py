"""Holds a pod at some point until the test lets it go on.

A test that must act while a pod is at that point cannot rely on a ``sleep``: a busy machine outlasts it.
"""

import pytest

from tests.support.jobs import IMAGE

WAIT_IN_SHELL = "until [ -e /gate/open ]; do sleep 0.2; done"
WAIT_IN_PYTHON = "while not os.path.exists('/gate/open'): time.sleep(0.2)"


class Gate:
    def __init__(self, folder):
        self._folder = folder

    @property
    def mounts(self):
        """The job's ``mounts``, for a program that waits with one of the lines above."""
        return {"/gate": {"host_path": str(self._folder)}}

    @property
    def template(self):
        """A pod template whose init container waits. It ends at once when its pod is deleted."""
        container = {
            "name": "gate",
            "image": IMAGE,
            "command": ["sh", "-c", f"trap 'exit 0' TERM; {WAIT_IN_SHELL}"],
            "volumeMounts": [{"name": "gate", "mountPath": "/gate"}],
        }
        volume = {"name": "gate", "hostPath": {"path": str(self._folder)}}
        return {"spec": {"initContainers": [container], "volumes": [volume]}}

    def open(self):
        (self._folder / "open").touch()


@pytest.fixture
def gate(tmp_path):
    folder = tmp_path / "gate"
    folder.mkdir()
    return Gate(folder)
