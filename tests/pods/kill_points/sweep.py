"""``sweep.py LIBRARY VARIANT``: kill the training at each point of its saves, and resume it.

The result lists the points after which the training did not go on from its last whole checkpoint.
"""

import importlib
import itertools
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from kills import KillPoint, arm, entries, run_forked

sys.path.append("/etc/airflow-mpi/agent.zip")
from agent.checkpoints.training_folder import TrainingFolder

LIBRARY, VARIANT = sys.argv[1:]
RANKS = 2 if VARIANT.startswith("two-ranks") else 1
SIZES = (None, 1100)
training = importlib.import_module(f"with_{LIBRARY}")


def run(folder, point=None):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def train(rank, tell):
        if RANKS > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            os.environ.update({name: str(value) for name, value in (place | meeting).items()})
        if point and point.rank == rank:
            arm(folder, point)
        training.train(VARIANT, folder, tell, resumes=point is None)

    return run_forked(train, RANKS)


def new_folder():
    folder = Path(tempfile.mkdtemp(dir="/checkpoints"), "checkpoints")
    folder.mkdir()
    return folder


def file_contents(folder):
    return Counter(
        path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.is_symlink()
    )


def last_whole_step(killed):
    """The last step that every rank is known to have saved, and that no later save has overwritten."""
    steps = Counter(int(line.split()[1]) for line in killed.told if line.startswith("saved "))
    steps.pop(int(killed.last("overwrites", -1)), None)
    return max((step for step, count in steps.items() if count >= RANKS), default=0)


def mistake_of_resume(folder, killed, weights):
    resumed = run(folder)
    if resumed.last("raised") or resumed.last("weights") is None:
        return f"the resume failed: {resumed.last('raised')}"
    if int(resumed.last("resumed")) < last_whole_step(killed):
        return f"resumed at step {resumed.last('resumed')}, after saving step {last_whole_step(killed)}"
    if weights and resumed.last("weights") != weights:
        return f"the weights are {resumed.last('weights')} and not {weights}"
    return None


def points(rank, size):
    """Yields each folder that a kill has left, once for each distinct state."""
    seen = []
    for change in itertools.count(1 if size is None else 0):
        folder = new_folder()
        point = KillPoint(change, size, rank)
        killed = run(folder, point)
        if not killed.was_killed:
            assert not killed.last("raised"), killed
            return
        if entries(folder) not in seen:
            seen.append(entries(folder))
            yield point, folder, killed


def main():
    # The first training imports what the libraries load late, so that no child has to.
    training.train(VARIANT, new_folder(), lambda line: None, resumes=True)
    undisturbed = run(new_folder())
    assert undisturbed.last("weights"), undisturbed
    # Without an optimizer's state or a rank's random state, a resume cannot give the same weights.
    weights = undisturbed.last("weights") if RANKS == 1 and VARIANT != "sharded" else None
    counts = Counter()
    mistakes = []
    kinds = [(0, None), (1, 1100)] if RANKS > 1 else [(0, size) for size in SIZES]
    for point, folder, killed in itertools.chain.from_iterable(points(*kind) for kind in kinds):
        left = entries(folder)
        untended = shutil.copytree(folder, new_folder(), symlinks=True, dirs_exist_ok=True)
        contents = file_contents(folder.parent)
        tended = TrainingFolder(folder.parent, threading.Event())
        notices = tended.set_aside().notices
        if LIBRARY == "trainer" and not notices:
            tended.note_trainer()
            notices = tended.set_aside().notices
            counts["needed the probe"] += bool(notices)
        lost = contents - file_contents(folder.parent)
        mistake = "a file was lost" if lost else mistake_of_resume(folder, killed, weights)
        if mistake:
            mistakes.append(f"{point}: {mistake}; {left}; {notices}")
        counts["points"] += 1
        counts["within a write"] += point.size is not None
        counts["moved"] += bool(notices)
        counts["needed the move"] += bool(notices and mistake_of_resume(untended, killed, weights))
    print(f"::result::{json.dumps({'counts': counts, 'mistakes': mistakes[:4]})}")


main()
