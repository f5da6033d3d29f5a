"""When the reader of a command's output leaves, ``run`` stops its job, and other commands only end."""

from airflow_mpi_provider.job.stored import tracking
from tests.support.pipes import read_until

GOES_SILENT = {"command": "echo the only line; exec sleep 3600", "backend": "native"}


def test_run_stops_a_silent_job(job_file, kube, route):
    finished = read_until("the only line", ["run", job_file(GOES_SILENT)], route, with_stderr=True)

    assert finished.code == 130, finished
    kube.wait_for_no_pods()
    assert not kube.list("jobs", tracking.KIND)


def test_logs_and_exec_end_without_a_word_and_leave_the_job(cli, job_file, kubeconfig):
    name = cli("run", job_file(GOES_SILENT | {"wait": False}), "--json").value["name"]

    logs = read_until("the only line", ["logs", "--follow", name], kubeconfig)
    entered = read_until("inside", ["exec", name, "--", "sh", "-c", "echo inside; sleep 3600"], kubeconfig)

    assert (logs.code, logs.log) == (141, "")
    assert (entered.code, entered.log) == (141, "")
    assert cli("why", name).out == f"Job {name}: Running.\n"
