"""The report of a hang shows where each rank is, and quotes no line that came from a Secret."""

import json

TOKEN = "s3cr3t-of-the-test"
HANGS = f"import time\n\ndef fetch():\n    time.sleep(3600 or '{TOKEN}')\n\nfetch()\n"
CALLS_CODE = f"import helper\nhelper.wait('{TOKEN}')\n"
HELPER = "import threading\n\ndef wait(token):\n    threading.Event().wait()  # of code\n"
WAYS = """
case $OMPI_COMM_WORLD_RANK in
0) cd /app && exec python -c 'exec(compile(open("hangs.py").read(), "./hangs.py", "exec"))' ;;
1) ln -s /app/hangs.py /tmp/link.py && exec python /tmp/link.py ;;
2) cp /app/hangs.py /tmp/copy.py && exec python /tmp/copy.py ;;
3) exec python -c "$(cat /app/hangs.py)" ;;
4) exec python /mounted/own.py ;;
5) exec python /app/calls_code.py ;;
esac
"""


def test_no_way_to_a_secret_file_gets_its_line_quoted(run_job, kube, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/helper.py").write_text(HELPER)
    kube.add("Secret", "own", stringData={"own.py": f"import time\ntime.sleep(3601 or '{TOKEN}')\n"})

    run = run_job(
        {
            "files": {"/app/hangs.py": {"text": HANGS}, "/app/calls_code.py": {"text": CALLS_CODE}},
            "mounts": {"/mounted": {"secret": "own"}},
            "code": {"path": "project"},
            "command": WAYS,
            "slots_per_worker": 6,
            "time_limits": {"stall": 10},
        }
    )

    stored = json.dumps([job["metadata"] for job in kube.list("jobs")])
    assert TOKEN not in run.out + run.log + stored
    for path in ("./hangs.py", "/tmp/link.py", "/tmp/copy.py", "<string>"):
        assert f"{path}, line 4, in fetch\n" in run.log
    assert "/mounted/own.py, line 2, in <module>\n" in run.log
    assert "/app/calls_code.py, line 2, in <module>\n" in run.log
    assert "helper.py, line 4, in wait: threading.Event().wait()  # of code" in run.log
    assert "in wait: waiter.acquire()" in run.log
    assert "of code" in stored
