"""Time and memory of `catch batch` on 1,000 cases, as ratios to 100 cases in the same run.

The scans are small and synthetic and the network is tiny, so that the cohort's own overhead shows.
Commands run on one thread and write the review page. On a shared machine, read the CPU times.
"""

import argparse
import resource
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import harness
import nibabel as nib
import numpy as np
import torch
from speed import CATCH, time_process

from catch_mri.core.config import load_config, override_settings
from catch_mri.models.networks import build_network
from catch_mri.models.weights import Model, save_model

SCAN_SHAPE = (24, 28, 22)


@dataclass(frozen=True, slots=True)
class Measurement:
    wall_seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def write_tiny_weights(path: Path) -> None:
    config = override_settings(
        load_config("paper").model,
        geometry={"window": "hole", "size": 16},
        network={"kind": "wavunet", "base": 4, "multipliers": [1], "groups": 2},
        fills={"mean": {"steps": 1, "members": 1}},
        default_fill="mean",
    )
    torch.manual_seed(0)
    save_model(Model(build_network(config.network), config), path)


def write_cases(root: Path, case_count: int) -> None:
    """Noisy ellipsoids with a spherical mask, and in each directory an image that no case uses."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, side) for side in SCAN_SHAPE), indexing="ij")
    radius = np.sqrt(x**2 + y**2 + z**2)
    mask = ((x - 0.35) ** 2 + y**2 + z**2 < 0.25**2).astype(np.uint8)
    rng = np.random.default_rng(0)
    for index in range(case_count):
        tissue = np.where(radius < 0.7, 100, 65) + rng.normal(size=SCAN_SHAPE)
        scan = np.where(radius < 0.88, tissue, 0).astype(np.float32)
        directory = root / f"case-{index:05d}"
        directory.mkdir(parents=True)
        for kind, voxels in {"t1n": scan, "mask": mask, "atlas": mask}.items():
            path = directory / f"{directory.name}-{kind}.nii.gz"
            nib.save(nib.Nifti1Image(voxels, np.eye(4)), path)


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_batch(case_directory: Path, weights_path: Path) -> Measurement:
    output_directory = case_directory.with_suffix(".filled")
    options = "--weights", weights_path, "--fill", "mean", "--device", "cpu", "--threads", 1
    start = get_child_cpu_seconds()
    wall_seconds, gigabytes = time_process(
        "env", "OMP_NUM_THREADS=1", *CATCH, "batch", case_directory, output_directory, *options
    )
    return Measurement(wall_seconds, get_child_cpu_seconds() - start, gigabytes)


def print_measurements(label: str, measurements: dict[int, Measurement]) -> None:
    """`measurements` has one case and then the two cohorts, by case count."""
    single = measurements[1]
    for case_count, measurement in measurements.items():
        cells = [f"{value:.2f}" for value in astuple(measurement)]
        # Without the start-up, which would hide a cost that grows faster than linearly.
        added_ms = 1000 * (measurement.cpu_seconds - single.cpu_seconds)
        per_case = f"{added_ms / (case_count - 1):.1f}" if case_count > 1 else ""
        harness.print_row(label, f"{case_count:,}", *cells, per_case)
    _, small, large = map(astuple, measurements.values())
    harness.print_row(label, "Ratio", *(f"{ratio:.2f} ×" for ratio in np.divide(large, small)), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100, help="the size of the smaller cohort")
    small_count = parser.parse_args().cases
    if small_count < 2:
        parser.error(f"--cases is {small_count}; expected at least 2.")
    harness.print_heading("Run", "Cases", "Wall s", "CPU s", "Peak GB", "CPU ms per added case")
    with tempfile.TemporaryDirectory() as scratch:
        weights_path = Path(scratch, "tiny.safetensors")
        write_tiny_weights(weights_path)
        roots = {count: Path(scratch, str(count)) for count in (1, small_count, 10 * small_count)}
        for case_count, root in roots.items():
            write_cases(root, case_count)
        for label in ("First", "Rerun"):  # the rerun finds every case unchanged
            measurements = {n: measure_batch(root, weights_path) for n, root in roots.items()}
            print_measurements(label, measurements)


if __name__ == "__main__":
    main()
