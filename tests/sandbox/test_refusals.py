"""The sandbox says why it cannot run, and never mistakes another process for its own."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import sandbox
from sandbox import namespaces
from sandbox.__main__ import main


@pytest.mark.parametrize(
    ("system", "user_id", "reason"),
    [("Linux", 1000, "it needs root"), ("Darwin", 0, "it needs Linux, and this is Darwin")],
)
def test_up_says_why_it_cannot_run_and_what_to_use_instead(
    monkeypatch: pytest.MonkeyPatch,
    capsys: pytest.CaptureFixture[str],
    system: str,
    user_id: int,
    reason: str,
) -> None:
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(os, "geteuid", lambda: user_id)

    assert main(["up"]) == 1

    message = capsys.readouterr().err
    assert reason in message
    assert "kind load docker-image airflow-mpi-demo:dev" in message
    assert "deploy/Dockerfile" in message


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_process_that_inherited_the_recorded_id_is_left_alone(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    record = tmp_path / "supervisor.json"
    monkeypatch.setattr(namespaces, "SUPERVISOR_RECORD", record)
    namespaces.record_supervisor()
    assert sandbox.is_running()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        record.write_text(json.dumps({**json.loads(record.read_text()), "pid": stranger.pid}))

        assert not sandbox.is_running()
        namespaces.end()
        assert stranger.poll() is None
