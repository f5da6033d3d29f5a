"""The real Trainer and the real Lightning resume after a kill at any point of a save."""

from pathlib import Path

import pytest

from tests.support.training import EXTRA_IMAGE

PROGRAMS = Path(__file__).with_name("kill_points")


@pytest.mark.matrix
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("library", "variant"),
    [
        ("lightning", "copy"),
        ("lightning", "link"),
        ("trainer", "plain"),
        ("trainer", "sharded"),
        ("trainer", "jit"),
        ("trainer", "two-ranks"),
        ("trainer", "two-ranks-keeping-one"),
    ],
)
def test_a_training_resumes_from_its_last_whole_checkpoint(extra_images, run_job, tmp_path, library, variant):
    job = {
        "kind": "pytorch",
        "image": EXTRA_IMAGE,
        "workers": 1,
        "files": {f"/app/{path.name}": {"text": path.read_text()} for path in PROGRAMS.glob("*.py")},
        # The sweep forks its own ranks, so it must not look like one of the job's.
        "command": f"env -i PATH=$PATH OMP_NUM_THREADS=1 HOME=/tmp python /app/sweep.py {library} {variant}",
        "mounts": {"/checkpoints": {"host_path": str(tmp_path)}},
        "inspect_ranks": False,
    }

    run = run_job(job)

    assert run.code == 0, run
    result = run.value["result"]
    counts = result["counts"]
    assert result["mistakes"] == []
    assert counts["needed the move"] > 0
    # Lightning's resume passes over a truncated file that is not named last.ckpt.
    assert library == "lightning" or counts["needed the move"] == counts["moved"]
