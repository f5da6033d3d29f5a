"""The model, its loss and its checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.prepare import FEATURES

CHECKPOINT = "model.pt"


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 1))


def read_rows(path: Path) -> torch.Tensor:
    return torch.tensor(json.loads(path.read_text()))


def loss_on(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(rows[:, :FEATURES]), rows[:, FEATURES:])


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    path = folder / CHECKPOINT
    return torch.load(path) if path.exists() else None


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    """The file gets its name only once it is whole, so an eviction cannot spoil the last checkpoint."""
    partial = folder / f"{CHECKPOINT}.partial"
    torch.save(state, partial)
    partial.replace(folder / CHECKPOINT)
