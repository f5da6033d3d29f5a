"""One DAG run with blocking and deferred jobs that go on until the test lets them end."""

import httpx

from tests.support.jobs import IMAGE

_DAG = """\
import datetime
from airflow.sdk import DAG, task
from airflow_mpi_provider import MPIJobOperator

JOB = {job!r}
PROGRAM = '''
[ "$OMPI_COMM_WORLD_RANK" = 0 ] && echo "$AIRFLOW_MPI_JOB_ID" >> /stage/starts
echo '::metric::{{"loss": 2}}'; sleep 1; echo '::metric::{{"loss": 1}}'; echo "the program began"
until [ -e /stage/line ]; do sleep 0.5; done
cat /stage/line
until [ -e /stage/end ]; do sleep 0.5; done
echo '::result::"trained"'
'''

with DAG("jobs", default_args={{"retries": 1, "retry_delay": datetime.timedelta(0)}}):
    MPIJobOperator(task_id="blocking", command=PROGRAM, workers=2, **JOB)
    MPIJobOperator(task_id="deferred", command=PROGRAM, workers=2, deferrable=True, **JOB)
    MPIJobOperator(task_id="short", command="true", **JOB)

    @task.mpi(code={{"path": {code!r}}}, **JOB)
    def function(program):
        import subprocess

        subprocess.run(program.replace("::result::", ""), shell=True, check=True)
        return "trained"

    function(PROGRAM)
"""


def pages(airflow):
    headers = {"Authorization": f"Bearer {airflow.api.token}"}
    return httpx.Client(base_url=f"{airflow.url}/mpi", headers=headers, timeout=120, trust_env=False)


class Jobs:
    """Once made, ``short`` has succeeded, and the programs of the other tasks run."""

    def __init__(self, airflow, kube, kubeconfig):
        self.airflow, self.kube, self.shared = airflow, kube, airflow.folder / "shared"
        self.shared.mkdir()
        extra = {"kube_config_path": str(kubeconfig), "namespace": kube.namespace}
        airflow.api.add_connection("kubernetes_default", extra)
        job = {"image": IMAGE, "backend": "native", "mounts": {"/stage": {"host_path": str(self.shared)}}}
        # The release sends the ignored file too, which does not make the task another one.
        code = airflow.folder / "code"
        code.mkdir()
        for name, text in {".gitignore": "*.log", "old.log": "", "helper.py": ""}.items():
            (code / name).write_text(text)
        (self.shared / "jobs.py").write_text(_DAG.format(job=job, code=str(code)))
        (self.shared / "jobs.py").rename(airflow.dags / "jobs.py")
        self.run = airflow.api.trigger("jobs")
        self.tasks = {name: self.run.task(name) for name in ("blocking", "deferred", "function")}
        self.run.task("short").wait("success")
        for task in self.tasks.values():
            task.wait("running", "deferred")
            task.wait_for_log("the program began")
        self.tasks["deferred"].wait("deferred")

    def uids(self):
        return {job["metadata"]["name"]: job["metadata"]["uid"] for job in self.kube.list("jobs")}

    def page(self, task_id):
        with pages(self.airflow) as http:
            page = http.get("job", params={"dag_id": "jobs", "run_id": self.run.run_id, "task_id": task_id})
        return page.raise_for_status().text

    def say(self, line):
        """Have each program print a line, and wait until its task has logged that."""
        (self.shared / "draft").write_text(f"{line}\n")
        (self.shared / "draft").rename(self.shared / "line")
        for task in self.tasks.values():
            task.wait_for_log(line)

    def finish(self):
        """Let the programs end, and check that each ran once, and that its task has its results."""
        for name in ("line", "end"):
            (self.shared / name).touch()
        for name, task in self.tasks.items():
            assert task.wait() == "success", task.log()
            assert task.xcom("return_value" if name == "function" else "result") == "trained"
            assert task.xcom("metrics") == {"loss": 1}
            assert "Succeeded" in self.page(name)
        starts = (self.shared / "starts").read_text().split()
        assert len(starts) == len(set(starts)) == len(self.tasks)
