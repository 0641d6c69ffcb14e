"""Interpolate between a weights file and its fine-tuned successor.

A short fine-tune raises the error on the data that it was not aimed at. A blend keeps most of its
gain and little of that loss.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from catch_mri.models.weights import load_model, save_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("initial", "tuned", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--fraction", type=float, default=0.6, help="the weight of `tuned`")
    arguments = parser.parse_args()
    initial, tuned = (
        load_model(path, torch.device("cpu")) for path in (arguments.initial, arguments.tuned)
    )
    for weight, start in zip(tuned.network.parameters(), initial.network.parameters(), strict=True):
        weight.lerp_(start, 1 - arguments.fraction)
    *earlier, last = tuned.history
    blend = {"fraction": arguments.fraction, "after_run": len(initial.history)}
    blended = replace(tuned, history=[*earlier, last | {"blend": blend}])
    save_model(blended, arguments.output, torch.float16)


if __name__ == "__main__":
    main()
