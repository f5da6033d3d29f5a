"""Which saves the agent moves aside, and which files are progress. test_kill_points.py has real saves."""

import asyncio
import io
import json
import os
import pickle
import threading
import zipfile
from pathlib import PurePath
from types import SimpleNamespace

import pytest

from airflow_mpi_provider.agent import messages
from airflow_mpi_provider.agent.checkpoints import contents, training_folder, tree, volume
from airflow_mpi_provider.agent.checkpoints.training_folder import TrainingFolder


def torch_file(pickled=b"tensors"):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/data/0", b"1" * 2000)
    return packed.getvalue()


def safetensors_file():
    header = json.dumps({"__metadata__": {}, "weight": {"data_offsets": [0, 100]}}).encode()
    return len(header).to_bytes(8, "little") + header + b"1" * 100


def shard_index(size):
    item = SimpleNamespace(relative_path="__0_0.distcp", offset=1, length=size - 1)
    return pickle.dumps(SimpleNamespace(storage_data={"weight": item}))


TORCH = torch_file()
WEIGHTS = safetensors_file()
LIGHTNING = torch_file(b"epoch global_step pytorch-lightning_version optimizer_states")
WEIGHTS_ONLY = torch_file(b"epoch global_step pytorch-lightning_version state_dict")
STATE = {"trainer_state.json": b'{"global_step": 10}\n'}
MARKER = {"checkpoint-is-incomplete.txt": b"in progress"}
MODEL = {"config.json": b"{}", "model.safetensors": WEIGHTS}
ONLY_MODEL = MODEL | {"training_args.bin": TORCH} | STATE
WHOLE = ONLY_MODEL | dict.fromkeys(
    ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"], TORCH
)
SHARDS = {".metadata": shard_index(len(TORCH)), "__0_0.distcp": TORCH}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


FSDP = under("pytorch_model_fsdp_0", SHARDS) | under("optimizer_0", SHARDS) | STATE
DEEPSPEED = {"global_step10/mp_rank_00_model_states.pt": TORCH, "latest": b"global_step10"} | STATE


class Folder:
    """Files are given by their paths: bytes, None for a folder, or a string for a link."""

    def __init__(self, path):
        self.path = path
        self.cancelled = threading.Event()
        self.work = TrainingFolder(path, self.cancelled)
        self._seconds = 0
        (path / "checkpoints").mkdir()

    def write(self, files):
        for name, data in files.items():
            path = self.path / "checkpoints" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if data is None:
                path.mkdir()
            elif isinstance(data, str):
                path.symlink_to(data)
            else:
                path.write_bytes(data)
                self._seconds += 1
                os.utime(path, (self._seconds, self._seconds))

    def read(self, name):
        root = self.path / name
        paths = (path for path in root.rglob("*") if path.is_symlink() or path.is_file())
        return {
            str(path.relative_to(root)): str(path.readlink()) if path.is_symlink() else path.read_bytes()
            for path in paths
        }

    def set_aside(self, files):
        """Returns the paths that the log says were cut short."""
        self.write(files)
        return [notice.split()[2] for notice in self.work.set_aside().notices]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


CUT_SHORT = {
    "a truncated model": MODEL | {"model.safetensors": WEIGHTS[:-1]},
    "only a configuration": {"config.json": b"{}"},
    "a temporary file of safetensors": {"config.json": b"{}", ".tmpAb12Cd": WEIGHTS},
    "shards without their index": {"model-00001-of-00002.safetensors": WEIGHTS},
    "no state": without(WHOLE, *STATE),
    "an empty state": WHOLE | {"trainer_state.json": b""},
    "a truncated state": WHOLE | {"trainer_state.json": b'{"global_st'},
    "another rank's file before rank 0's": MODEL | {"rng_state_1.pth": TORCH},
    "only the marker": MARKER,
    "the marker and a state": MARKER | STATE,
    "an overwritten optimizer": WHOLE | MARKER | {"optimizer.pt": TORCH[:-1]},
    "zeros from a dead node": WHOLE | {"optimizer.pt": bytes(len(TORCH))},
    "an adapter": {"adapter_model.safetensors": WEIGHTS[:30], "README.md": b"card"},
    "FSDP": {"pytorch_model_fsdp_0/__0_0.distcp": TORCH},
    "overwritten FSDP": FSDP | {"optimizer_0/__0_0.distcp": TORCH[:100]},
    "DeepSpeed": without(DEEPSPEED, "latest", *STATE),
    "overwritten DeepSpeed": DEEPSPEED | {"global_step10/mp_rank_00_model_states.pt": b""},
}


@pytest.mark.parametrize("earlier", [{}, under("run/checkpoint-9", WHOLE)], ids=["first", "later"])
@pytest.mark.parametrize("name", CUT_SHORT)
def test_an_incomplete_save_of_the_trainer_is_moved(folder, name, earlier):
    save = under("run/checkpoint-10", CUT_SHORT[name])

    assert folder.set_aside(earlier | save) == ["run/checkpoint-10"]
    assert (folder.read("checkpoints"), folder.read("incomplete/1")) == (earlier, save)


KEPT = {
    "a whole one": under("checkpoint-10", WHOLE),
    "save_only_model": under("checkpoint-5", WHOLE) | under("checkpoint-10", ONLY_MODEL),
    "an adapter": under("checkpoint-10", {"adapter_model.safetensors": WEIGHTS} | STATE),
    "FSDP": under("checkpoint-10", FSDP),
    "DeepSpeed": under("checkpoint-10", DEEPSPEED),
    "a marker that outlasted the save": under("checkpoint-10", WHOLE | MARKER),
    "a missing random state": under("checkpoint-10", without(WHOLE, "rng_state_1.pth")),
    "a file of the user's in it": under("checkpoint-10", WHOLE | {"notes.json": b"{", "done": b""}),
    "a rotation": under("checkpoint-9", {"optimizer.pt": TORCH}) | under("checkpoint-10", WHOLE),
    "save_pretrained": under("checkpoint-10", MODEL),
    "Accelerate": under("checkpoint-1", {"model.safetensors": WEIGHTS, "random_states_0.pkl": TORCH}),
    "older example scripts": {f"checkpoint-{step}/training_args.bin": TORCH for step in (1, 2)},
    "the user's own": under("checkpoint-9", WHOLE) | {"checkpoint-10/mine.pt": TORCH[:-1]},
    "Orbax": {"checkpoint-3/_METADATA": b"{}", "last.ckpt/checkpoint": b"", "last.ckpt/_METADATA": b"{}"},
    "TensorFlow": {"model.ckpt.index": b"", "model.ckpt": b"\x08\x01", "checkpoint": b"model.ckpt"},
    "a link": {"elsewhere/config.json": b"{}", "checkpoint-10": "elsewhere", "loop": "."},
    "text and markers": {"last.ckpt": b"epoch 3\n", "done.ckpt": b"", "checkpoint-7": b""},
    "the user's torch.save": {"model.ckpt": TORCH[:-1]},
    "the user's shards": under("last.ckpt", SHARDS),
    "Lightning": {"epoch=0-step=2.ckpt": LIGHTNING, "last.ckpt": "epoch=0-step=2.ckpt"},
    "Lightning with FSDP": under("epoch=0-step=2.ckpt", SHARDS | {"meta.pt": LIGHTNING}),
    "Lightning with DeepSpeed": under(
        "last.ckpt", {"checkpoint/a_states.pt": TORCH, "latest": b"checkpoint"}
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_nothing_else_is_touched(folder, name):
    assert folder.set_aside(KEPT[name]) == []
    assert folder.read("checkpoints") == KEPT[name]


def test_a_lone_model_is_incomplete_once_the_trainer_is_known_to_have_written_it(folder):
    folder.work.note_trainer()

    assert folder.set_aside(under("checkpoint-10", MODEL)) == ["checkpoint-10"]
    assert folder.set_aside(under("checkpoint-10", WHOLE) | under("export/checkpoint-10", MODEL)) == []
    assert folder.set_aside(under("checkpoint-20", MODEL)) == ["checkpoint-20"]


def test_a_truncated_random_state_never_costs_the_only_checkpoint(folder):
    damaged = WHOLE | {"rng_state_1.pth": TORCH[:-1]}

    assert folder.set_aside(under("checkpoint-10", damaged)) == ["checkpoint-10/rng_state_1.pth"]
    assert folder.set_aside(under("checkpoint-20", damaged)) == ["checkpoint-20"]


def test_a_last_checkpoint_that_was_being_deleted_is_moved(folder):
    files = under("checkpoint-10", WHOLE) | under("checkpoint-20", without(WHOLE, "model.safetensors"))

    assert folder.set_aside(files) == ["checkpoint-20"]


def test_a_second_move_overwrites_nothing(folder):
    folder.set_aside({"checkpoint-10/config.json": b"{"})
    folder.set_aside({"checkpoint-10/config.json": b"{}"})
    folder.set_aside({"checkpoint-10": None})

    assert folder.read("incomplete") == {
        "1/checkpoint-10/config.json": b"{",
        "2/checkpoint-10/config.json": b"{}",
    }
    assert (folder.path / "incomplete/3/checkpoint-10").is_dir()


@pytest.mark.parametrize(
    "save",
    [
        {"epoch=1-step=4.ckpt": b""},
        {"best.ckpt": LIGHTNING[:-1]},
        {"epoch=1-step=4.ckpt/__0_0.distcp": TORCH},
        under("epoch=1-step=4.ckpt", SHARDS),
        under("epoch=1-step=4.ckpt", SHARDS | {"meta.pt": b"PK"}),
        {"best.ckpt/checkpoint/mp_rank_00_model_states.pt": TORCH},
    ],
    ids=["empty", "truncated", "FSDP's shards", "FSDP without its state", "FSDP's state", "DeepSpeed"],
)
def test_an_incomplete_save_of_lightning_is_moved(folder, save):
    whole = {"epoch=0-step=2.ckpt": LIGHTNING, "last.ckpt": LIGHTNING}

    assert len(folder.set_aside(whole | save)) == 1
    assert (folder.read("checkpoints"), folder.read("incomplete/1")) == (whole, save)


@pytest.mark.parametrize(
    ("last", "then"), [(LIGHTNING[:100], LIGHTNING), ("gone.ckpt", "epoch=1.ckpt")], ids=["file", "link"]
)
def test_last_ckpt_is_made_again_from_the_newest_checkpoint_with_an_optimizer(folder, last, then):
    older = torch_file(b"pytorch-lightning_version optimizer_states older")
    whole = {"epoch=0.ckpt": older, "epoch=1.ckpt": LIGHTNING, "weights.ckpt": WEIGHTS_ONLY}

    assert folder.set_aside(whole | {"last.ckpt": last}) == ["last.ckpt"]
    assert folder.read("checkpoints") == whole | {"last.ckpt": then}
    assert folder.read("incomplete/1") == {"last.ckpt": last}
    assert list((folder.path / ".airflow-mpi").iterdir()) == []


def test_a_link_that_lightning_had_removed_is_replaced(folder):
    saved = torch_file(b"pytorch-lightning_version optimizer_states /run/epoch=1.ckpt /run/last.ckpt")

    assert folder.set_aside({"run/epoch=1.ckpt": saved, "run2/epoch=1.ckpt": saved}) == ["run/last.ckpt"]
    assert folder.read("checkpoints/run") == {"epoch=1.ckpt": saved, "last.ckpt": saved}


def test_a_copy_that_takes_too_long_is_given_up(folder, monkeypatch):
    monkeypatch.setattr(training_folder, "COPY_SECONDS", -1)
    folder.write({"epoch=1.ckpt": LIGHTNING, "last.ckpt": b""})

    (notice,) = folder.work.set_aside().notices

    assert "Resume from epoch=1.ckpt" in notice
    assert folder.read("checkpoints") == {"epoch=1.ckpt": LIGHTNING}


def test_nothing_is_moved_once_the_lead_has_stopped_waiting(folder):
    folder.cancelled.set()
    save = under("checkpoint-10", MARKER)

    folder.set_aside(save)

    assert folder.read("checkpoints") == save


def test_a_folder_with_too_many_files_is_still_tended_at_its_top(folder, monkeypatch):
    monkeypatch.setattr(tree, "MOST_ENTRIES", 10)
    folder.write(under("checkpoint-10", MARKER) | {f"data/rows/{row}": b"" for row in range(20)})

    outcome = folder.work.set_aside()

    assert folder.read("incomplete/1") == under("checkpoint-10", MARKER)
    assert outcome.contents is None
    assert "too many files" in outcome.notices[-1]


SAVES = """step.json epoch-3.txt done state.yaml params.npz model.pt 100/_METADATA runs/a/weights/last.pt
    lightning_logs/version_0/checkpoints/epoch=1.ckpt logs/ckpt-1.index mlruns/1/a/checkpoints/last.ckpt
    template.pt catalog.json"""
OTHERS = """train.log log.txt rank_0_log.txt nohup.out logs/rank-0 runs/a/events.out.tfevents.1.host
    wandb/run-1/files/wandb-summary.json mlruns/1/a/metrics/loss mlflow.db version_0/metrics.csv
    step.json.tmp .tmpAb12Cd tmpab12cd_3 model.pt.part tmp-checkpoint-5/model.pt 5.orbax-checkpoint-tmp-1/a
    .nfs00a1 run.lock config.json train_config.yaml hparams.yaml args.json tokenizer.json
    .hydra/overrides.yaml"""


def test_any_file_is_a_checkpoint_unless_its_name_shows_otherwise():
    assert [
        name for name in (SAVES + " " + OTHERS).split() if contents.counts(PurePath(name))
    ] == SAVES.split()


@pytest.mark.parametrize(
    ("written", "removed", "is_progress"),
    [
        ({"step.json": b"1"}, [], True),
        ({"done": b""}, [], True),
        (under("checkpoint-20", WHOLE), ["step.json"], True),
        ({}, [], False),
        ({}, ["step.json"], False),
        ({"train.log": b"step 5"}, [], False),
        (under("checkpoint-20", MODEL) | {"epoch=1.ckpt": LIGHTNING[:-1]}, [], False),
    ],
    ids=["changed", "new", "rotated", "nothing", "deleted", "a log", "incomplete"],
)
def test_progress_is_a_new_or_changed_checkpoint(folder, written, removed, is_progress):
    folder.write(under("checkpoint-10", WHOLE) | {"step.json": b"0"})
    before = folder.work.set_aside().contents

    folder.write(written)
    for name in removed:
        (folder.path / "checkpoints" / name).unlink()

    assert folder.work.survey().contents.has_news_since(before) == is_progress


def test_a_mark_is_found_only_on_its_own_volume(tmp_path, monkeypatch):
    monkeypatch.setattr(training_folder, "CACHE_SECONDS", 0)
    (tmp_path / "other").mkdir()
    own = TrainingFolder(tmp_path, threading.Event())

    own.write_mark("mark")

    assert not own.find_mark("mark").lacks_mark
    assert TrainingFolder(tmp_path / "other", threading.Event()).find_mark("mark").lacks_mark


async def test_a_volume_that_hangs_holds_up_neither_the_loop_nor_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(volume, "ANSWER_SECONDS", 0.2)
    # Opening a pipe that nobody reads blocks, as any call to a hung volume does.
    pipe = tmp_path / ".airflow-mpi" / "mark"
    pipe.parent.mkdir()
    os.mkfifo(pipe)
    real = volume.RealVolume(str(tmp_path))

    hung, other = await asyncio.gather(
        real.do(messages.WRITE_MARK, "mark"), real.do(messages.FIND_MARK, "mark")
    )

    os.close(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK))
    assert hung.has_timed_out
    assert not other.lacks_mark
