"""What a reader of the task log is shown, and what patterns make of a job's lines."""

from airflow_mpi_provider.job.stored.tracking import Record
from airflow_mpi_provider.runner.logs.patterns import Patterns
from airflow_mpi_provider.runner.logs.presentation import Presentation

RULE = "-" * 74


def shown(*lines, ranks=None):
    presentation = Presentation(ranks)
    return [each for line in lines for each in presentation.sort(line)] + [
        (False, each) for each in presentation.close()
    ]


def test_only_the_banners_that_the_report_explains_are_left_out():
    explained = [
        RULE,
        "Primary job  terminated normally, but 1 process returned",
        "a non-zero exit code.",
        RULE,
    ]
    hydra = [
        "=" * 83,
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        "=   EXIT CODE: 9",
        "=" * 83,
    ]
    kept = [RULE, "There are not enough slots", RULE, "=" * 83, "a table", "=" * 83, RULE]

    assert [line for _, line in shown(*explained, *hydra, "next", *kept)] == ["next", *kept]


def test_a_traceback_stands_out_among_other_ranks_lines():
    lines = {
        "[rank 1] [rank1]: Traceback (most recent call last):": True,
        "[rank 0]   step 7": False,
        '[rank 1] [rank1]:   File "a.py", line 1': True,
        "[rank 1] [rank1]: KeyError: 'x'": True,
        "[rank 1]   bye": False,
    }

    assert shown(*lines) == [(marked, line) for line, marked in lines.items()]
    assert shown(*lines, "the launcher's", ranks=[0]) == [
        (False, "[rank 0]   step 7"),
        (False, "the launcher's"),
    ]


def test_patterns_see_a_line_without_its_tag():
    patterns = Patterns(
        Record(metric_patterns={"loss": r"loss: (\S+)", "step": r"^step (\d+)"}, progress_pattern="^step"),
        print,
    )

    found = patterns.metrics(["[rank 0] step 3 loss: 1e-3, lr: 1", "none", "loss: nan", "loss: high"])

    assert found == {0: {"loss": 0.001, "step": 3}, 2: {"loss": "NaN"}, 3: {"loss": "high"}}
    assert [patterns.show_life([line]) for line in ("[rank 2] step 4", "[rank 2] retrying")] == [True, False]


def test_horovods_stall_warning_is_no_sign_of_life():
    warning = [
        "[rank 0] [W stall_inspector.cc:107] One or more tensors were submitted to be reduced",
        "[rank 0] Missing ranks:",
        "[rank 0] 1: [allreduce.noname.1]",
    ]

    assert not Patterns(Record(), print).show_life(warning)
    assert Patterns(Record(), print).show_life([*warning, "[rank 0] step 1"])


def test_a_pattern_that_would_never_end_is_given_up_with_a_warning():
    warnings = []
    patterns = Patterns(Record(progress_pattern=r"(a|aa)+$"), warnings.append)

    assert all(patterns.show_life(["a" * 200 + "b"]) for _ in range(5))
    assert len(warnings) == 1 and "too long" in warnings[0]
