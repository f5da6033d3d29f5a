"""The report on a failed job, from pod states and output in the forms that clusters and launchers use."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_mpi_provider.agent.output.lines import CONTROL
from airflow_mpi_provider.job.stored.tracking import Limits
from airflow_mpi_provider.kubernetes.backend import decode
from airflow_mpi_provider.kubernetes.states.assess import Timers, assess
from airflow_mpi_provider.kubernetes.states.snapshot import Condition, Event
from airflow_mpi_provider.runner.report.report import diagnose
from sandbox.layout import CHECKOUT
from tests.support.snapshots import LAUNCHER, NAME, T0, WORKERS, evicted, exited, job, pending, running

W0, W1 = WORKERS
RULE = "-" * 74
IN_W1 = f"in pod {W1.name} on node node-1"


def report_of(snapshot, output=(), pod=LAUNCHER, **timers):
    verdict = assess(snapshot, T0 + 1000, Timers(**timers))
    return diagnose(snapshot, verdict, {pod.name: list(output)})


def report_of_output(*lines, code=1):
    return report_of(job(exited(LAUNCHER, code, 50), *WORKERS), lines)


def tagged(rank, *lines):
    return [f"[1,{rank}]<stderr>:{line}" for line in lines]


def traceback(exception):
    return [
        "Traceback (most recent call last):",
        '  File "train.py", line 7, in <module>',
        "    go()",
        exception,
    ]


def rank_exit(rank, code):
    return f"[1,{rank}]<stderr>:{CONTROL}rank-exit {rank} {WORKERS[rank].name} {code}"


def hydra(code):
    return [
        "=" * 83,
        "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
        f"=   PID 41 RUNNING AT {W1.name}.{NAME}.ns.svc",
        f"=   EXIT CODE: {code}",
        "=   CLEANING UP REMAINING PROCESSES",
        "=   YOU CAN IGNORE THE BELOW CLEANUP MESSAGES",
        "=" * 83,
    ]


KILLED = {
    "our rank script": [rank_exit(1, 137)],
    "Open MPI 4": [
        f"mpirun noticed that process rank 1 with PID 41 on node {W1.name} exited on signal 9 (Killed)."
    ],
    "Open MPI 5": [
        f"prterun noticed that process rank 1 with PID 41 on node {W1.name} exited on",
        "signal 9 (Killed).",
    ],
    "Intel MPI": [f"=   RANK 1 PID 41 RUNNING AT {W1.name}", "=   KILLED BY SIGNAL: 9 (Killed)"],
    "a peer complains first": [
        *tagged(0, *traceback("RuntimeError: Connection reset by peer")),
        *(rank_exit(0, 1), rank_exit(1, 137)),
    ],
}


@pytest.mark.parametrize("source", KILLED)
def test_a_rank_killed_by_signal_9(source):
    report = report_of_output(*tagged(1, "epoch 3"), *KILLED[source], code=137)
    assert report.headline == (
        f"Rank 1 {IN_W1} was killed by signal 9 (SIGKILL, exit code 137), "
        "most likely for lack of memory: the pod's memory limit is 2Gi"
    )
    assert (report.rank, report.pod, report.node, report.output) == (1, W1.name, "node-1", ("epoch 3",))


def test_mpich_names_the_host_but_not_the_rank():
    ending = "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Segmentation fault (signal 11)"
    report = report_of_output(*hydra(139), ending, code=139)
    assert report.headline == f"A rank {IN_W1} was killed by signal 11 (SIGSEGV, exit code 139)"
    assert "PYTHONFAULTHANDLER" in report.advice[0]


RAISED = {
    "the others abort after it": [
        *tagged(1, *traceback("ValueError: bad shard")),
        *tagged(0, *traceback("RuntimeError: it was all too much")),
        *(rank_exit(0, 1), rank_exit(1, 1)),
    ],
    "a bystander's traceback arrives first": [
        *tagged(0, *traceback("RuntimeError: Connection closed by peer")),
        rank_exit(0, 1),
        *tagged(1, *traceback("ValueError: bad shard")),
        rank_exit(1, 1),
    ],
    "two tracebacks are interleaved": [
        *(
            line
            for pair in zip(
                tagged(1, *traceback("ValueError: bad shard")),
                tagged(0, *traceback("OSError: gone")),
                strict=True,
            )
            for line in pair
        ),
        rank_exit(1, 1),
    ],
    "it was raised while another was handled": [
        *tagged(1, *traceback("KeyError: 7"), "During handling of the above exception, another occurred:"),
        *tagged(1, *traceback("ValueError: bad shard")),
        rank_exit(1, 1),
    ],
    "MPICH's tags": [f"[1] {line}" for line in (*traceback("ValueError: bad shard"), rank_exit(1, 1)[14:])],
    "PyTorch's tags and colours": [
        *tagged(1, *(f"[rank1]: \x1b[31m{line}\x1b[0m" for line in traceback("ValueError: bad shard"))),
        rank_exit(1, 1),
    ],
    "no tags": [*traceback("ValueError: bad shard"), f"{CONTROL}rank-exit 1 {W1.name} 1"],
}


@pytest.mark.parametrize("case", RAISED)
def test_the_first_rank_to_raise(case):
    report = report_of_output(*RAISED[case])
    assert report.headline == f"Rank 1 {IN_W1} failed with exit code 1: ValueError: bad shard"
    assert report.output[-1] == "ValueError: bad shard"


def test_an_abort_is_traced_to_the_exception_before_it():
    abort = [
        "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD",
        "  Proc: [[50440,1],1]",
        "  Errorcode: 1",
    ]
    report = report_of_output(
        *tagged(1, *traceback("ValueError: bad shard"), RULE, *abort, RULE),
        RULE,
        f"prterun has exited due to process rank 1 with PID 0 on node {W1.name} calling",
        '"abort".',
    )
    assert report.headline == f"Rank 1 {IN_W1} failed with exit code 1: ValueError: bad shard"


def test_an_exception_that_was_caught_long_ago_is_not_blamed():
    carried_on = [f"step {step}" for step in range(40)]
    report = report_of_output(
        *tagged(1, *traceback("OSError: retrying"), *carried_on), rank_exit(1, 3), code=3
    )
    assert report.headline == (
        f'Rank 1 {IN_W1} failed with exit code 3; the cause is unknown, and its last output was "step 39"'
    )


def test_a_silent_failure_says_that_its_cause_is_unknown():
    assert report_of_output(code=5).headline == (
        f"The launcher in pod {LAUNCHER.name} on node node-0 failed with exit code 5; "
        "the cause is unknown, and it gave no reason"
    )


@pytest.mark.parametrize(
    ("exception", "cause", "advice"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "the GPU ran out of memory", "smaller batch"),
        ("RuntimeError: CUDA error: an illegal memory access", "a CUDA call failed", "CUDA_LAUNCH_BLOCKING"),
        ("RuntimeError: CUDA error: uncorrectable ECC error", "the GPU is faulty", "restart_on"),
        (
            "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
            "the node's driver is too old for the image's CUDA",
            "driver",
        ),
        (
            "RuntimeError: cudaGetDeviceCount() failed. Error 803: system has unsupported display",
            "the node's driver is too old for the image's CUDA",
            "driver",
        ),
        (
            "ValueError: env:// rendezvous: environment variable RANK expected",
            "the program expects torchrun's variables",
            "PyTorchJobOperator",
        ),
        ("RuntimeError: No CUDA GPUs are available", "no GPU is visible", "resources_per_worker"),
        ("torch.distributed.DistBackendError: NCCL error in: x.cpp:1", "NCCL failed", "NCCL_DEBUG"),
        ("ModuleNotFoundError: No module named 'x'", "a Python module is missing", "`requirements`"),
        ("socket.gaierror: [Errno -2] Name or service not known", "a host name did not resolve", "DNS"),
    ],
)
def test_exceptions_that_are_recognised(exception, cause, advice):
    report = report_of_output(*tagged(1, *traceback(exception)), rank_exit(1, 1))
    assert report.headline.endswith(f": {exception} ({cause})")
    assert advice in report.advice[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ssh: Could not resolve hostname w-0: Name or service not known", "a pod's name did not resolve"),
        ("root@w-0: Permission denied (publickey).", "the SSH login to a worker failed"),
        ("ssh: connect to host w-0 port 22: Connection refused", "a worker's sshd could not be reached"),
        ("airflow-mpi: no ssh in the image: the launcher needs it", "the image has no ssh client"),
        ("airflow-mpi: setup ended with exit code 2", "`setup` did not run to its end"),
        ("airflow-mpi: user 7 is not in the image's /etc/passwd", "OpenSSH does not know the pod's user"),
        ("There are not enough slots available in the system", "mpirun was asked for more ranks"),
        ("sh: 1: exec: mpirun: not found", "MPI is not on the image's PATH"),
        ("rank.sh: 11: exec: trian: not found", "the program was not found"),
        ("NCCL failure common.cu:12 'unhandled system error'", "NCCL failed"),
    ],
)
def test_launch_failures_that_are_recognised(line, cause):
    report = report_of_output("starting", line, "goodbye")
    assert f"failed with exit code 1: {cause}" in report.headline
    assert f'("{line}")' in report.headline


def test_a_worker_without_sshd_is_explained_even_when_its_log_is_gone():
    report = report_of(job(LAUNCHER, W0, exited(W1, 1, 6, "no sshd in the image: workers need it")))
    assert report.headline.startswith(f"The worker {IN_W1} failed with exit code 1: the image has no sshd")


def test_a_worker_that_left_early_is_not_said_to_have_failed_with_0():
    assert (
        f"worker {W1.name} ended before the program did"
        in report_of(job(LAUNCHER, exited(W1, 0, 9))).headline
    )


def test_a_worker_that_the_kernel_killed_for_memory():
    ended = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": "2027-01-15T08:00:52Z"}
    oom_killed = decode.pod(
        {
            "metadata": {
                "name": W1.name,
                "uid": "1",
                "creationTimestamp": "2027-01-15T08:00:00Z",
                "labels": {"airflow-mpi/role": "worker"},
            },
            "spec": {
                "nodeName": "node-1",
                "restartPolicy": "Never",
                "containers": [{"name": "main", "resources": {"limits": {"memory": "32Gi"}}}],
            },
            "status": {
                "phase": "Failed",
                "containerStatuses": [{"name": "main", "state": {"terminated": ended}}],
            },
        }
    )
    report = report_of(
        job(exited(LAUNCHER, 1, 45), W0, oom_killed), ["ORTE has lost communication with a daemon"]
    )
    assert report.headline == (
        f"The worker {IN_W1} ran out of memory and was OOMKilled with exit code 137: "
        "the pod's memory limit is 32Gi"
    )


def test_an_mxnet_role_is_explained_from_its_own_output():
    snapshot = job(running("scheduler"), W0, exited(W1, 1, 50), kind="mxnet")
    report = report_of(snapshot, traceback("mxnet.base.MXNetError: bad shape"), W1)
    assert report.headline == f"The worker {IN_W1} failed with exit code 1: mxnet.base.MXNetError: bad shape"


def test_a_stall_is_traced_to_the_rank_that_raised():
    stalled = job(LAUNCHER, *WORKERS, limits=Limits(stall=60))
    output = tagged(1, f"{CONTROL}rank-start 1 {W1.name}", *traceback("ValueError: bad shard"))
    report = report_of(stalled, output, silent_since=T0)
    assert report.headline == (
        f"Rank 1 {IN_W1} raised ValueError: bad shard, and the job did not end: "
        "it showed no progress for 0:01:00 (time_limits.stall)"
    )
    assert "python -m mpi4py" in report.advice[0]
    silent = report_of(stalled, ["step 9"], silent_since=T0)
    assert (silent.headline.startswith(f"Job {NAME} timed out"), silent.output) == (True, ("step 9",))


def unscheduled(message):
    return job(pending("worker", node="", unscheduled=Condition("PodScheduled", False, T0, "", message)))


def refused(message):
    return job(events=[Event("Job", NAME, "FailedCreate", message, T0 + 1)])


@pytest.mark.parametrize(
    ("snapshot", "words", "advice"),
    [
        (
            job(pending("worker", 0, "ImagePullBackOff", 'Back-off pulling "a:b"')),
            "a:b",
            "image_pull_secrets",
        ),
        (job(pending("worker", 0, "InvalidImageName", "A:b")), "cannot run", "lower case"),
        (refused("pods is forbidden: exceeded quota: gpus"), "exceeded quota: gpus", "ResourceQuota"),
        (refused("no PriorityClass with name high was found"), "high", "kubectl get priorityclass"),
        (unscheduled("0/3 nodes: 3 Insufficient nvidia.com/gpu."), "nvidia.com/gpu", "fewer GPUs"),
        (unscheduled('persistentvolumeclaim "data" not found'), '"data" not found', "Create the claim"),
        (unscheduled("3 node(s) had untolerated taint"), "untolerated taint", "pod.tolerations"),
        (job(LAUNCHER, evicted(W1, 50, message="low on resource: memory")), "node-1 was evicted", "Request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_cluster_said_is_in_the_first_line(snapshot, words, advice):
    report = report_of(snapshot)
    assert words in report.headline
    assert advice in report.advice[0]


def test_the_text_has_the_headline_then_output_events_and_advice():
    warnings = [Event("Pod", pod.name, "Unhealthy", f"{pod.name} is slow", T0 + 9) for pod in WORKERS]
    snapshot = job(exited(LAUNCHER, 137, 50), *WORKERS, events=warnings)
    report = report_of(snapshot, [*tagged(0, "other"), *tagged(1, "epoch 3"), rank_exit(1, 137)])
    assert report.text().split("\n\n") == [
        report.headline,
        "Last output of rank 1:\n  epoch 3",
        f"Events:\n  Unhealthy (Pod {W1.name}): {W1.name} is slow",
        f"What to try:\n  {report.advice[0]}",
    ]
    assert report.text() in (CHECKOUT / "docs/troubleshooting.md").read_text()


FRAGMENTS = [line for lines in (*KILLED.values(), *RAISED.values(), hydra(9)) for line in lines]
FRAGMENTS += ["", RULE, "😀" * 20_000, "\0\r\x1b[", "a." * 20_000, "[1,1]<stdout>:" * 3000]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(), max_size=40), st.sampled_from([1, 137, None]))
def test_any_output_gives_one_line_and_a_small_report(output, code):
    launcher = exited(LAUNCHER, code, 50) if code else LAUNCHER
    snapshot = job(launcher, *WORKERS, limits=Limits(stall=1))
    report = report_of(snapshot, output, silent_since=T0)
    assert report.headline.isprintable()
    assert len(json.dumps(report.model_dump())) < 12_000


UPSTREAM_LOGS = CHECKOUT.parent / "shared/faults/logs"


def torchrun_summary(code):
    return [
        *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
        *("=" * 60, "Root Cause (first observed failure):", "[0]:", "  time      : 2026-01-01_00:00:00"),
        *(
            f"  host      : {W1.name}",
            "  rank      : 1 (local_rank: 0)",
            f"  exitcode  : {code} (pid: 70)",
            "=" * 60,
        ),
    ]


def chained(first, then):
    return [
        *traceback(first),
        "",
        "The above exception was the direct cause of the following exception:",
        "",
        *traceback(then),
    ]


def deepspeed(*lines, code):
    ending = (
        "[2026-01-01 00:00:00,001] [ERROR] [launch.py:321:sigkill_handler] ['a'] exits with return code = "
        f"{code}"
    )
    return [f"{W1.name}: {line}" for line in (*lines, ending)]


BEHIND_A_SUMMARY = {
    "torchrun-cuda-oom": (
        tagged(1, *traceback("torch.OutOfMemoryError: CUDA out of memory."), *torchrun_summary(1)),
        "CUDA out of memory",
        "smaller batch",
    ),
    "torchrun-sigkill": (tagged(1, *torchrun_summary(-9)), "signal 9", "memory"),
    "deepspeed-exception": (deepspeed(*traceback("KeyError: 'label'"), code=1), "KeyError: 'label'", ""),
    "deepspeed-killed": (deepspeed(code=-9), "signal 9", "memory"),
    "loader-bus-error": (
        tagged(
            1,
            *chained(
                "RuntimeError: killed by signal: Bus error. Workers are out of shared memory.",
                "RuntimeError: exited unexpectedly",
            ),
        ),
        "Bus error",
        "shm_size",
    ),
    "checkpoint-disk-full": (
        tagged(1, *chained("RuntimeError: data/3: file write failed", "RuntimeError: unexpected pos")),
        "file write failed",
        "has room",
    ),
    "memlock-ucx": (
        tagged(1, "UCX ERROR ibv_reg_mr(address=0x7f, length=4) failed: Cannot allocate memory"),
        "locked memory",
        "IPC_LOCK",
    ),
}


@pytest.mark.parametrize("case", BEHIND_A_SUMMARY)
def test_the_cause_behind_a_summary_or_a_chain_is_named(case):
    lines, cause, advice = BEHIND_A_SUMMARY[case]
    outputs = [lines if case.startswith("deepspeed") else [*lines, rank_exit(1, 1)]]
    outputs += [path.read_text().splitlines()[1:] for path in UPSTREAM_LOGS.glob(f"{case}.log")]
    for report in (report_of_output(*output) for output in outputs):
        assert cause in report.headline and IN_W1 in report.headline
        assert "ChildFailedError" not in report.headline
        assert advice in " ".join(report.advice)


def test_a_kill_without_a_memory_limit_is_not_put_down_to_one():
    report = report_of_output(rank_exit(0, 137))

    assert "the sender is not known" in report.headline
    assert "Raise `memory`" not in report.advice[0]


def test_among_pods_that_each_run_torchrun_the_victim_is_passed_over():
    master = exited(running("master"), 1, 50)
    snapshot = job(master, exited(W0, 1, 50), exited(W1, 1, 52), kind="pytorch")
    victim = traceback("RuntimeError: Connection closed by peer")
    output = {
        master.name: victim,
        W0.name: victim,
        W1.name: [*traceback("KeyError: 'x'"), *torchrun_summary(1)],
    }

    report = diagnose(snapshot, assess(snapshot, T0 + 1000), output)

    assert report.headline == f"Rank 1 {IN_W1} failed with exit code 1: KeyError: 'x'"
