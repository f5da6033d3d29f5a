"""The incomplete saves of Hugging Face's Trainer.

The Trainer writes ``checkpoint-N`` in place: the model, training_args.bin, the optimizer, each rank's random
state, and trainer_state.json. It then deletes older checkpoints. It resumes from the highest N. Other
programs use such names too, so a folder without that last file counts only if it is evidently the Trainer's.
"""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from .integrity import SHARD_INDEX, Integrity, has_unfinished_shards, integrity_of, is_truncated
from .saves import IncompleteSave
from .tree import Folder, Tree

_CHECKPOINT = re.compile(r"checkpoint-(\d+)", re.ASCII)
_STATE = "trainer_state.json"
_ARGUMENTS = "training_args.bin"
_MARKER = "checkpoint-is-incomplete.txt"
"""A save on SIGTERM has this file from before its first write until older checkpoints have been deleted."""
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model([-_].+)?\.(safetensors|bin)(\.index\.json)?")
_SHARD_OF_WEIGHTS = re.compile(r".+-\d+-of-\d+\.\w+")
_READ_AT_RESUME = re.compile(
    rf"{_WEIGHTS.pattern}|(adapter_)?config\.json|(optimizer|scheduler|scaler)(_.+)?\.(pt|bin)|.+_states\.pt"
)
_OTHER_NAMES = re.compile(
    r"\w+_config\.json|tokenizer\..+|vocab\..+|merges\.txt|special_tokens_map\.json|added_tokens\.json"
    r"|.+\.model|chat_template\..+|README\.md|(modeling|configuration)_\w+\.py|\.tmp\w+"
    r"|pytorch_model_fsdp_\d+|optimizer_\d+|global_step\d+|latest(\.tmp\.\d+)?|zero_to_\w+\.py"
)


def incomplete_saves(tree: Tree, *, has_run_trainer: bool) -> Iterator[IncompleteSave]:
    """:param has_run_trainer: a probe has seen the Trainer in this training."""
    series = [each for each in (_checkpoints_in(tree, folder) for folder in tree.folders.values()) if each]
    has_any_state = any(_STATE in checkpoint.names for each in series for checkpoint in each)
    for checkpoints in series:
        # Once the Trainer has finished a save, its folder is known, and any other one is the user's.
        yield from _in_series(tree, checkpoints, expects_first_save=has_run_trainer and not has_any_state)


def _checkpoints_in(tree: Tree, folder: Folder) -> list[Folder]:
    """The highest step comes first."""
    found = [each for each in tree.subfolders(folder) if _CHECKPOINT.fullmatch(each.path.name)]
    return sorted(found, key=lambda each: int(each.path.name.partition("-")[2]), reverse=True)


def _in_series(
    tree: Tree, checkpoints: Sequence[Folder], *, expects_first_save: bool
) -> list[IncompleteSave]:
    """Only those above the last whole checkpoint count. Below it, the Trainer was deleting and not saving."""
    has_state = any(_STATE in each.names or _MARKER in each.names for each in checkpoints)
    if not has_state and len(checkpoints) > 1:
        # The Trainer finishes one save before it begins the next.
        return []
    found = []
    for number, checkpoint in enumerate(checkpoints):
        earlier = checkpoints[number + 1 :]
        if not _is_trainers(tree, checkpoint, is_in_trainers_folder=has_state or expects_first_save):
            continue
        if finding := _damage(tree, checkpoint, earlier):
            found.append(IncompleteSave(checkpoint.path, finding))
            continue
        random_states = _truncated_random_states(checkpoint)
        if not random_states:
            break
        if not any(_is_whole(tree, each) for each in earlier):
            # Rank 0 has deleted the earlier ones already. The Trainer can resume without a random state.
            found += [IncompleteSave(checkpoint.path / name, "it is truncated") for name in random_states]
            break
        found.append(IncompleteSave(checkpoint.path, f"{random_states[0]} is truncated"))
    return found


def _is_trainers(tree: Tree, checkpoint: Folder, *, is_in_trainers_folder: bool) -> bool:
    names = checkpoint.names
    if not names or {_STATE, _MARKER, _ARGUMENTS}.intersection(names):
        return True
    if is_in_trainers_folder:
        return any(map(_is_usual_name, names))
    if not all(map(_is_usual_name, names)):
        return False
    # The other ranks write their random states while rank 0 still writes the model.
    is_before_rank_0 = "rng_state_0.pth" not in names and any(name.startswith("rng_state_") for name in names)
    # A whole model and nothing else is also what a program's own call of save_pretrained leaves.
    return is_before_rank_0 or not _has_whole_model(tree, checkpoint)


def _is_usual_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_READ_AT_RESUME, _RANDOM_STATE, _OTHER_NAMES))


def _has_whole_model(tree: Tree, checkpoint: Folder) -> bool:
    # DeepSpeed writes "latest" after all its shards.
    if "latest" in checkpoint.names or any(SHARD_INDEX in each.names for each in tree.subfolders(checkpoint)):
        return True
    for name in filter(_WEIGHTS.fullmatch, checkpoint.names):
        if _SHARD_OF_WEIGHTS.fullmatch(name):
            continue
        integrity = integrity_of(checkpoint.path / name)
        # The older format of torch.save does not show where it ends.
        if integrity is Integrity.WHOLE or (integrity is Integrity.UNKNOWN and name.endswith(".bin")):
            return True
    return False


def _is_whole(tree: Tree, checkpoint: Folder) -> bool:
    is_damaged = _damage(tree, checkpoint, ()) or _truncated_random_states(checkpoint)
    return not is_damaged and _has_weights(checkpoint)


def _damage(tree: Tree, checkpoint: Folder, earlier: Sequence[Folder]) -> str | None:
    """What keeps the Trainer from resuming from this folder, apart from the ranks' random states."""
    if _STATE not in checkpoint.names:
        return f"it lacks {_STATE}"
    if is_truncated(checkpoint.path / _STATE):
        return f"{_STATE} is truncated"
    # A save on SIGTERM can overwrite the whole checkpoint of the same step.
    for folder in (checkpoint, *tree.subfolders(checkpoint)):
        if has_unfinished_shards(folder):
            return f"the shards in {folder.path.name} are not all whole"
        for name in filter(_READ_AT_RESUME.fullmatch, folder.files):
            if is_truncated(folder.path / name):
                return f"{name} is truncated"
    if _MARKER in checkpoint.names and not _has_whole_model(tree, checkpoint):
        return f"it has {_MARKER}"
    # With load_best_model_at_end, the Trainer ends by deleting its last checkpoint.
    if not _has_weights(checkpoint) and any(map(_has_weights, earlier)):
        return "it lacks the model's weights"
    return None


def _has_weights(checkpoint: Folder) -> bool:
    """FSDP, DeepSpeed and named adapters keep them in subfolders."""
    return bool(checkpoint.folders) or any(map(_WEIGHTS.fullmatch, checkpoint.names))


def _truncated_random_states(checkpoint: Folder) -> list[str]:
    names = filter(_RANDOM_STATE.fullmatch, checkpoint.files)
    return [name for name in names if is_truncated(checkpoint.path / name)]
