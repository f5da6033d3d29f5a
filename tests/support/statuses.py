"""A made-up job with everything that the page can show, GPUs included, which the sandbox lacks."""

from airflow_mpi_provider.job.stored.status import Status

BEGUN = 1_700_000_000
MARKUP = '"><img src=x onerror=alert(1)>{{ 7 * 7 }}</pre><script>alert(2)</script>'


def status(text="text", **changes):
    """It has run on 8 GPUs for 90 minutes, around one restart. ``text`` goes wherever a job has a say."""
    steps = [("Queued", 0, 0), ("Running", 600, 0), ("Disrupted", 2400, 0), ("Running", 2400, 1)]
    job = {
        "name": text,
        "namespace": text,
        "uid": "1",
        "kind": "mpi",
        "backend": "native",
        "api_version": "v1",
    }
    fields = {
        "job": job,
        "state": "Running",
        "reason": text,
        "restarts": 1,
        "started_at": BEGUN + 600,
        "updated_at": BEGUN + 6000,
        "run_seconds": 5400,
        "gpus": 8,
        "gpu_seconds": 8 * 5400,
        "result": {text: text},
        "metrics": {text: 0.5, "phase": text},
        "history": {text: [(BEGUN + 600, 2.5), (BEGUN + 1500, 1.0), (BEGUN + 4200, 0.5)]},
        "timeline": [
            {"state": state, "at": BEGUN + at, "restart": restart, "reason": text}
            for state, at, restart in steps
        ],
        "pods": [{"name": text, "role": text, "node": text, "state": text}],
        "pod_count": 100,
        "tensorboard": text,
    }
    return Status.model_validate(fields | changes)
