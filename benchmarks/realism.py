"""Can a fill be told from real brain? DATA holds `bench/large`, `bench/midline` and `train/glioma`.

Detectability is the area under the ROC curve of a small classifier that tells fill from truth, on
subjects that it did not learn from: 0.5 is chance. For real tumours, the contralateral hemisphere
stands in for the truth. The other figures are ratios to the truth.
"""

from collections import defaultdict
from typing import NamedTuple

import baselines
import harness
import numpy as np
import torch
from nibabel.affines import voxel_sizes
from scipy import ndimage
from torch import nn

from catch_mri.core.volume import Mask, Volume, Voxels, compute_bounding_box
from catch_mri.io.brats import Case, find_cases, read_mask
from catch_mri.io.images import read_volume

SETS = {"large": "bench/large", "midline": "bench/midline", "tumours": "train/glioma"}
RATIO_NAMES = ("Intensity", "CSF", "White matter", "Pial area", "Grey-white area", "Edges")
SAMPLING_OPTIONS = "steps", "samples", "seed"
SMOOTHING_MM = 0.8  # so that noise tells nothing
PATCH_COUNT, PATCH_SIDE, PATCH_SPACING_MM = 400, 14, 1.5


class Trial(NamedTuple):
    subject_id: str
    scan: Volume
    truth: Voxels
    mask: Mask
    brain: Mask
    spacing: np.ndarray


def load_trial(case: Case) -> Trial | None:
    """None for a tumour that is small, or whose contralateral region is mostly tumour too."""
    scan = read_volume(case.require_file("t1n"))
    voxels, spacing = scan.voxels, voxel_sizes(scan.affine)
    if not case.find_file("seg"):
        mask, brain = (read_mask(case, kind, scan) for kind in ("mask", "brain"))
        voided = Volume(voxels * ~mask, scan.affine)
        return Trial(case.id.rsplit("-", 1)[0], voided, voxels, mask, brain, spacing)
    tumour = read_mask(case, "seg", scan)
    shift = round(2 * ndimage.center_of_mass(voxels > 0)[0]) - len(voxels) + 1
    healthy = (voxels > 0) & ~ndimage.binary_dilation(tumour, iterations=5)
    truth, contralateral = (np.roll(array[::-1], shift, axis=0) for array in (voxels, healthy))
    brain = (voxels > 0) & contralateral
    if (tumour & brain).sum() <= max(30_000, 0.6 * tumour.sum()):
        return None
    return Trial(case.id, scan, truth, tumour, brain, spacing)


def compute_otsu_thresholds(values: np.ndarray) -> tuple[float, float]:
    """The two thresholds that maximise the between-class variance of three classes."""
    counts, edges = np.histogram(values, 256)
    centres = (edges[:-1] + edges[1:]) / 2
    count, total = np.cumsum(counts), np.cumsum(counts * centres)
    low, high = np.triu_indices(255, 1)
    totals, sizes = (
        np.stack(
            [cumulative[low], cumulative[high] - cumulative[low], cumulative[-1] - cumulative[high]]
        )
        for cumulative in (total, count)
    )
    best = (totals**2 / np.maximum(sizes, 1)).sum(axis=0).argmax()
    return centres[low[best]], centres[high[best]]


def measure_fill(trial: Trial, fill: Voxels) -> list[float]:
    """The ratios, at least 3 mm inside mask and brain; the fraction of tissue lost; the MSE."""
    _, _, truth, mask, brain, spacing = trial
    visible = ndimage.binary_erosion(brain, iterations=2) & ~mask
    samples = ndimage.gaussian_filter(truth, SMOOTHING_MM / spacing)[visible][::7]
    low, high = compute_otsu_thresholds(samples.clip(None, np.percentile(samples, 99.5)))
    box = compute_bounding_box(mask, 6)
    deep = (
        np.minimum(*(ndimage.distance_transform_edt(a[box], spacing) for a in (mask, brain))) >= 3
    )

    def measure_volume(voxels: Voxels) -> np.ndarray:
        smooth = ndimage.gaussian_filter(voxels[box], SMOOTHING_MM / spacing)
        areas = [
            sum(
                (np.diff(smooth > level, axis=axis, append=False) & deep).sum() / spacing[axis]
                for axis in range(3)
            )
            for level in (low, high)
        ]
        edges = np.linalg.norm(np.gradient(smooth, *spacing), axis=0)[deep].mean()
        values = smooth[deep]
        return np.array([values.mean(), (values < low).sum(), (values > high).sum(), *areas, edges])

    top = np.percentile(truth[::2, ::2, ::2][~mask[::2, ::2, ::2]], 99.5)
    mse = np.square((fill[mask].clip(0, top) - truth[mask].clip(0, top)) / top).mean()
    lost = (fill[mask & brain & (truth > low)] < 0.3 * low).mean()
    return [*measure_volume(fill) / measure_volume(truth), lost, mse]


def sample_patches(trial: Trial, fill: Voxels, rng: np.random.Generator) -> np.ndarray:
    """The same 21 mm cubes of truth and fill, each mostly inside the mask."""
    _, _, truth, mask, brain, spacing = trial
    box, step = compute_bounding_box(mask, 14), PATCH_SPACING_MM / spacing
    coverage = ndimage.uniform_filter(
        (mask & brain)[box].astype(np.float32), np.round(PATCH_SIDE * step).astype(int)
    )
    centres = np.argwhere(coverage >= min(0.7, 0.9 * coverage.max()))
    offsets = np.indices((PATCH_SIDE,) * 3).reshape(3, 1, -1) - PATCH_SIDE / 2
    points = centres[rng.integers(len(centres), size=PATCH_COUNT)].T[:, :, None]
    points = points + offsets * step[:, None, None] + rng.random((3, PATCH_COUNT, 1))
    top = float(np.percentile(truth[brain & ~mask], 97))
    smoothed = (
        ndimage.gaussian_filter(v[box] / top, SMOOTHING_MM / spacing) for v in (truth, fill)
    )
    patches = [ndimage.map_coordinates(v, points, order=1, mode="nearest") for v in smoothed]
    return np.stack(patches, 1).reshape(PATCH_COUNT, 2, *[PATCH_SIDE] * 3)


def measure_detectability(subjects: list[np.ndarray], seed: int, step_count: int = 500) -> float:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(subjects))
    halves = [torch.from_numpy(np.concatenate([subjects[i] for i in order[k::2]])) for k in (0, 1)]

    def normalise(pairs: torch.Tensor) -> torch.Tensor:
        return 5 * (pairs - pairs.mean((-1, -2, -3), keepdim=True)).flatten(0, 1)[:, None]

    areas, labels = [], torch.tensor([0.0, 1.0]).repeat(32)
    for training, test in (halves, halves[::-1]):
        classifier = nn.Sequential(
            *(nn.Conv3d(1, 16, 4, 2), nn.GELU(), nn.Conv3d(16, 32, 3), nn.GELU()),
            *(nn.Conv3d(32, 32, 3), nn.GELU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()),
            nn.Linear(32, 1),
        )
        optimiser = torch.optim.AdamW(classifier.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=step_count)
        for _ in range(step_count):
            pairs = training[rng.integers(len(training), size=32)]
            pairs = pairs.permute(0, 1, *(2 + rng.permutation(3)))
            pairs = pairs.flip([axis for axis in (2, 3, 4) if rng.random() < 0.5])
            logits = classifier(normalise(pairs * torch.exp(0.15 * torch.randn(32, 1, 1, 1, 1))))
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels).backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            real, filled = classifier(normalise(test)).reshape(-1, 2).T
        areas.append((filled[:, None] > real).float().mean().item())
    return float(np.mean(areas))


def main() -> None:
    parser = harness.build_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--method", default="anatomy", help="a fill, or `mirror`")
    for name in SAMPLING_OPTIONS:
        parser.add_argument(f"--{name}", type=int, help="as for `catch inpaint`")
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in SAMPLING_OPTIONS}
    columns = "Cases", "Detectability", *RATIO_NAMES, "Lost, worst", "MSE", "Voxels made background"
    harness.print_heading("Masks", *columns)
    for name in arguments.sets:
        rng, rows, patches, background_count = np.random.default_rng(0), [], defaultdict(list), 0
        for trial in filter(None, map(load_trial, find_cases(arguments.data / SETS[name]))):
            fill = baselines.apply_method(
                arguments.method, trial.scan, trial.mask, arguments.weights, **options
            )
            rows.append(measure_fill(trial, fill))
            patches[trial.subject_id].append(sample_patches(trial, fill, rng))
            background_count += np.count_nonzero((fill == 0) & (trial.scan.voxels > 0))
        subjects = [np.concatenate(each) for each in patches.values()]
        detectability = np.mean([measure_detectability(subjects, seed) for seed in range(3)])
        *ratios, lost, mse = np.transpose(rows)
        figures = (f"{figure:.3f}" for figure in (detectability, *np.nanmedian(ratios, axis=1)))
        errors = f"{lost.max():.4f}", f"{mse.mean():.4f}", background_count
        harness.print_row(name, len(rows), *figures, *errors)


if __name__ == "__main__":
    main()
