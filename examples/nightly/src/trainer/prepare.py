"""Writes one day's rows for training, and the held-out rows on which every model is judged."""

import argparse
import json
import math
import random
from pathlib import Path

FEATURES = 4


def measurements(seed: str, count: int) -> list[list[float]]:
    """Replace this with your query. Each row has the features and then the target."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        features = [generator.gauss(0, 1) for _ in range(FEATURES)]
        target = math.sin(features[0]) + features[1] / 2 + generator.gauss(0, 0.05)
        rows.append([*features, target])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--day", required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()

    (options.output / "train.json").write_text(json.dumps(measurements(options.day, 512)))
    # The held-out rows are the same every day, so that the losses of two nights can be compared.
    (options.output / "held_out.json").write_text(json.dumps(measurements("held out", 256)))


if __name__ == "__main__":
    main()
