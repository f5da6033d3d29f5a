"""What ``make demo`` shows of a task's log."""

from sandbox.demo import outside_groups


def test_folded_groups_are_left_out_but_no_error_in_one():
    events = [
        "Created",
        "::group::Manifests",
        "kind: Job",
        "::endgroup::",
        "loss 1",
        "::group::Set-up",
        "pip",
    ]
    records = [{"logger": "airflow_mpi_provider.operators", "event": event} for event in events]
    records.append({"logger": "task", "event": "Task failed", "error_detail": []})

    assert [each["event"] for each in outside_groups(records)] == ["Created", "loss 1", "Task failed"]
