"""Measures a model's loss on the held-out rows, and reports it as the job's result."""

import argparse
import json
from pathlib import Path

import torch

from trainer.model import CHECKPOINT, loss_on, new_model, read_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", type=Path, required=True)
    options = parser.parse_args()

    model = new_model()
    model.load_state_dict(torch.load(options.model / CHECKPOINT)["model"])
    with torch.no_grad():
        loss = loss_on(model, read_rows(options.data / "held_out.json"))
    print("::result::" + json.dumps({"loss": loss.item()}))


if __name__ == "__main__":
    main()
