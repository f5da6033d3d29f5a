"""A local job whose output loses its reader is stopped."""

import psutil
import pytest

from tests.support.pipes import read_until


@pytest.mark.parametrize(
    ("afterwards", "with_stderr"),
    [("exec sleep 3600", False), ("while echo more; do sleep 0.01; done", True)],
)
def test_run_stops_the_job_when_its_reader_leaves(job_file, route, afterwards, with_stderr):
    job = job_file({"command": f"echo my pid is $$; {afterwards}", "backend": "local"})

    finished = read_until("my pid is", ["run", job], route, with_stderr=with_stderr)

    assert finished.code == 130, finished
    assert with_stderr or finished.log.endswith("Nothing reads the output any more.\nStopped the job.\n")
    assert not psutil.pid_exists(int(finished.out.split()[-1]))
