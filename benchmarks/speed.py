"""Time and memory of each interface, as ratios to a floor measured in the same run.

DATA holds `bench`, `lesion`, `train` and `visits`. The floor is a process that imports torch, reads
the scan and the mask, and writes one file with nibabel. Run it on an idle machine with Linux, with
ANTs on the PATH. ONEDNN_MAX_CPU_ISA=AVX2 gives the times without bf16.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from timeit import timeit

import ants
import baselines
import harness
import nibabel as nib
import numpy as np
import speed_inputs
import torch
from inpainting.challenge_metrics_2023 import generate_metrics
from speed_inputs import Pair
from torch.utils.flop_counter import FlopCounterMode

import catch_mri
from catch_mri.core.config import WavUNetConfig
from catch_mri.core.devices import autocast
from catch_mri.evaluation.metrics import REFERENCE_KINDS
from catch_mri.io.brats import Case, find_cases
from catch_mri.io.images import read_volume
from catch_mri.models.networks import build_network
from catch_mri.models.weights import move_to_device

Command = Sequence[object]
CATCH = [sys.executable, "-m", "catch_mri"]
IO_BASELINE_SCRIPT = """
import sys, torch, nibabel as nib, numpy as np
scan, mask = map(nib.load, sys.argv[1:3])
voxels, _ = np.asarray(scan.dataobj), np.asarray(mask.dataobj)
nib.save(nib.Nifti1Image(voxels, scan.affine, scan.header), sys.argv[3])
"""
# A child's peak memory starts at its parent's, so a small process stands between us and it.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""
MEAN = "--fill", "mean"
COHORT_SIZE = 3
ROUND_COUNT = 7  # for the tumour, whose ratios are the headline
FASTWDM_TERA_MACS = 2 * 0.892


def time_process(*command: object) -> list[float]:
    """Seconds and gigabytes of a whole process."""
    line = [sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, command)]
    return list(map(float, subprocess.check_output(line).split()))


def time_processes(commands: Sequence[Command], round_count: int) -> np.ndarray:
    """Medians over rounds of all commands, so that drift does not enter their ratios."""
    rounds = [[time_process(*command) for command in commands] for _ in range(round_count)]
    return np.median(rounds, axis=0)


def time_warm_calls(calls: Sequence[Callable[[], object]], round_count: int) -> np.ndarray:
    """Median seconds of each call, after a first round that is not counted."""
    rounds = [[timeit(call, number=1) for call in calls] for _ in range(1 + round_count)]
    return np.median(rounds[1:], axis=0)


def print_timing(
    work: str, seconds: float, gigabytes: float = 0, *, of: float = 0, name: str = "floor"
) -> None:
    ratio = f"{seconds / of:.2f} × {name}" if of else ""
    harness.print_row(work, f"{seconds:.2f}", ratio, f"{gigabytes:.2f}" if gigabytes else "")


def compare_commands(group: str, commands: dict[str, Command], round_count: int) -> float:
    """Print each command's ratio to the first, and return the seconds of the first."""
    timings = time_processes(list(commands.values()), round_count)
    for label, timing in zip(commands, timings, strict=True):
        print_timing(f"{group}: {label}", *timing, of=timings[0, 0])
    return timings[0, 0]


class Benchmark:
    def __init__(self, data: Path, scratch: Path) -> None:
        self.data, self.scratch, self.out = data, scratch, scratch / "out.nii.gz"
        self.inputs = speed_inputs.write_inputs(data, scratch)
        self.tumour = self.inputs["120 ml tumour"]

    def build_floor_command(self, pair: Pair) -> Command:
        return sys.executable, "-c", IO_BASELINE_SCRIPT, *pair, self.out

    def build_inpaint_command(self, pair: Pair, *options: object) -> Command:
        return *CATCH, "inpaint", *pair, "-o", self.out, *options

    def time_inputs(self) -> None:
        for index, (name, pair) in enumerate(self.inputs.items()):
            round_count = ROUND_COUNT if pair == self.tumour else 1
            commands = {
                "floor": self.build_floor_command(pair),
                "`catch inpaint`": self.build_inpaint_command(pair),
                "`--fill mean`": self.build_inpaint_command(pair, *MEAN),
            }
            report = partial(print_timing, of=compare_commands(name, commands, round_count))
            (seconds,) = time_warm_calls([partial(catch_mri.inpaint, *pair)], round_count)
            report(f"{name}: warm `catch_mri.inpaint`", seconds)
            study = self.scratch / f"study-{index}"
            table = speed_inputs.write_cohort(study, pair, COHORT_SIZE)
            for command, *arguments in (
                ("batch", table, self.scratch / f"batch-{index}"),
                ("bids", study, study / "derivatives/catch", "participant"),
            ):
                seconds, gigabytes = time_process(*CATCH, command, *arguments)
                report(f"{name}: `catch {command}`, per scan", seconds / COHORT_SIZE, gigabytes)

    def time_features(self) -> None:
        guide = self.scratch / "guide.nii.gz"
        nib.save(catch_mri.inpaint(*self.tumour), guide)
        inpaint = partial(self.build_inpaint_command, self.tumour)
        scan, mask = self.inputs["Multiple sclerosis"]
        scans = (scan.with_name(f"{contrast}.nii.gz") for contrast in ("t1", "t2", "flair"))
        person = "person", *scans, "--mask", mask, "--mask-on", scan, "-o", self.scratch / "person"
        commands = {
            "floor": self.build_floor_command(self.tumour),
            "`catch --help`": (*CATCH, "--help"),
            "`--fill white`": inpaint("--fill", "white"),
            "`--uncertainty`": inpaint("--uncertainty", self.scratch / "sd.nii.gz"),
            "`--qc`": inpaint("--qc", self.scratch / "qc.html"),
            "`--guide`": inpaint("--guide", guide),
            "`catch person`": (*CATCH, *person),
        }
        compare_commands("Features", commands, round_count=2)

    def time_cohort(self) -> None:
        root, fills = self.data / "bench/glioma", self.scratch / "batch"
        cases = find_cases(root)
        pairs = [(case.require_file("t1n-voided"), case.require_file("mask")) for case in cases]
        commands = [ants.build_lesion_filling_command(*pair, self.out) for pair in pairs]
        peer = time_processes(commands, round_count=1).mean(axis=0)
        print_timing("ANTs `LesionFilling`, per case", *peer)
        seconds, memory = time_process(*CATCH, "batch", root, fills, *MEAN, "--no-qc")
        work = "`catch batch --fill mean --no-qc`, per case"
        print_timing(work, seconds / len(cases), memory, of=peer[0], name="that")
        official = time_official_evaluator(cases[len(cases) // 2], fills)
        print_timing("The `inpainting` package, one case", official)
        score = "score", fills, root, "-o", self.scratch / "scores.csv"
        seconds, memory = time_process(*CATCH, *score)
        work = "`catch score`, per case"
        print_timing(work, seconds / len(cases), memory, of=official, name="that")

    def time_peer_network(self) -> None:
        images = [nib.Nifti1Image(v.voxels, v.affine) for v in map(read_volume, self.tumour)]
        fill = partial(catch_mri.inpaint, *images, fill="mean", device="cpu")
        peer_pass, tera_macs = prepare_wavunet_pass()
        seconds, pass_seconds = time_warm_calls([fill, peer_pass], ROUND_COUNT)
        print_timing("120 ml tumour: warm `mean`, in memory", seconds)
        peer = pass_seconds * FASTWDM_TERA_MACS / tera_macs
        print_timing("Two passes of a WavUNet at fastWDM3D's cost", peer, of=seconds, name="that")

    def time_training(self) -> None:
        run = self.scratch / "run"
        train = "train", "fast", "--data", self.data / "train", "--out", run, "--steps", 21
        _, memory = time_process(*CATCH, *train)
        first, last = np.genfromtxt(run / "metrics.csv", delimiter=",", names=True)
        step = (last["seconds"] - first["seconds"]) / last["step"]
        waiting = last["share_waiting"] * step
        print_timing(
            "`catch train fast`, waiting for examples", waiting, memory, of=step, name="a step"
        )


def time_official_evaluator(case: Case, fills: Path) -> float:
    """Reading and scoring one case with the official evaluator, without its imports."""
    start = time.perf_counter()
    paths = fills / f"{case.id}-t1n-inference.nii.gz", *map(case.require_file, REFERENCE_KINDS)
    *scans, healthy = (torch.tensor(nib.load(path).get_fdata()).float()[None] for path in paths)
    generate_metrics(*scans, healthy.bool())
    return time.perf_counter() - start


def prepare_wavunet_pass() -> tuple[Callable[[], object], float]:
    """A pass of the paper's network in our precision, and its tera multiply-accumulates."""

    def build_pass(device: torch.device) -> Callable[[], object]:
        with device:
            network = move_to_device(build_network(WavUNetConfig()), device)
            inputs = *torch.randn(1, 17, 64, 64, 64).split([8, 9], dim=1), torch.ones(1)
        return torch.inference_mode()(partial(network, *inputs))

    with FlopCounterMode(display=False) as counter:  # it does not count oneDNN's operator
        build_pass(torch.device("meta"))()
    cpu_pass = autocast(baselines.CPU, "auto")(build_pass(baselines.CPU))
    return cpu_pass, counter.get_total_flops() / 2e12


def main() -> None:
    parts = ["inputs", "features", "cohort", "peer_network", "training"]
    parser = harness.build_parser(__doc__, weights=False)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:-1])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", catch_mri.CatchWarning)
    harness.print_heading("Work", "Seconds", "Ratio", "Peak GB")
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(arguments.data, Path(scratch))
        for part in arguments.only:
            getattr(benchmark, f"time_{part}")()


if __name__ == "__main__":
    main()
