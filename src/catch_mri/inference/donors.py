"""Real anatomy for a fill: the contralateral hemisphere, or a template where that is masked too.

Deep in a large mask the mean fill is a blur, since no sulcus there is certain. A donor is warped
onto what is observed or certain, and then copied whole, so that the result has one anatomy.
"""

from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from torch import Tensor

from catch_mri.core.volume import Affine, compute_bounding_box
from catch_mri.imaging.filters import (
    average_pool,
    build_affine_grid,
    gaussian_blur,
    resize_volume,
    sample_trilinear,
    sharpen_volume,
)
from catch_mri.imaging.geometry import Window
from catch_mri.imaging.intensity import MIN_FOREGROUND_LEVEL
from catch_mri.imaging.template import load_template, match_intensities
from catch_mri.imaging.warping import compose_warp, fit_warp
from catch_mri.inference.conditioning import ConditioningBuilder

MARGIN = 12  # voxels around the mask to which a donor is fitted
MAX_DISPLACEMENT = 16
MIN_CORE_VOXELS = 100
MIN_SAMPLE_COUNT = 200
SEAM_VOXEL_COUNTS = 10_000, 25_000  # of a small and a large mask
TISSUE_LEVEL = 0.1  # unit intensities
OUTLINE_LEVEL = 0.25  # above this the mean shows brain, whatever the donor's outline
# The tissue around a mask has this fraction of the contralateral edge strength.
HEALTHY_EDGE_RATIO, SWOLLEN_EDGE_RATIO = 0.96, 0.89


@dataclass(frozen=True, slots=True)
class DonorSettings:
    """Lengths are Gaussian σ in voxels. All were tuned on scans outside the benchmark."""

    is_template: bool
    sharpening: float  # undoes the blur of trilinear sampling, and of averaging
    unsharp_amount: float  # the same for detail of a sulcus's width
    certain_sd: float  # where the mean's SD is this, it pulls the warp half as hard as the scan
    warp_sigmas: tuple[float, ...]  # of successive warps, which are composed
    iteration_count: int  # for each warp
    gain_sigma: float
    gain_sd: float  # as `certain_sd`, for the gain
    seam_sigmas: tuple[float, float]  # for SEAM_VOXEL_COUNTS; in a small mask the mean is sharp
    max_deviation: float | None  # from the mean, in SDs
    min_ratio: float  # to the mean, so that a misplaced ventricle wall is not drawn as background


MIRROR = DonorSettings(
    is_template=False,
    sharpening=0.11,
    unsharp_amount=0.0,
    certain_sd=0.05,
    warp_sigmas=(4.0,),  # a freer warp lowers the error, but visibly distorts real cortex
    iteration_count=8,
    gain_sigma=9.0,
    gain_sd=0.03,
    seam_sigmas=(2.0, 1.3),
    max_deviation=None,
    min_ratio=0.1,
)
TEMPLATE = DonorSettings(
    is_template=True,
    sharpening=0.1,
    unsharp_amount=0.5,
    certain_sd=0.1,
    warp_sigmas=(3.0, 2.0, 2.0),
    iteration_count=4,
    gain_sigma=5.0,
    gain_sd=0.08,
    seam_sigmas=(2.0, 2.0),
    max_deviation=2.2,
    min_ratio=0.45,
)


def transplant_anatomy(
    conditioning: ConditioningBuilder, window: Window, mean: Tensor, uncertainty: Tensor
) -> Tensor:
    """`mean` is a window (X, Y, Z) with the mean fill, and `uncertainty` is that fill's SD."""
    scan, mirror = conditioning.scan, conditioning.mirror
    mask = window.extract(scan.unknown, conditioning.padding)
    if mirror is None or not _has_core(mask):
        return mean
    to_scan = mirror.reflection @ window.to_volume
    filled, remainder = _transplant(
        scan.voided, scan.unknown, to_scan, mean, uncertainty, mask, MIRROR
    )
    if not _has_core(remainder) or (to_template := conditioning.to_template) is None:
        return filled
    template = load_template().to(mean.device)
    to_template = to_template @ window.to_volume
    completed, _ = _transplant(
        template, template < 0.05, to_template, filled, uncertainty, remainder, TEMPLATE
    )
    # Where the template fits a fissure badly, its intensity curve is flat and would erase it.
    is_sharper = _measure_edges(completed, remainder) > _measure_edges(filled, remainder)
    return completed if is_sharper else filled


def _measure_edges(volume: Tensor, region: Tensor) -> Tensor:
    """The mean gradient magnitude in `region`."""
    return torch.stack([slope[region] for slope in torch.gradient(volume)]).norm(dim=0).mean()


def _has_core(mask: Tensor) -> bool:
    """Whether a mask is thick enough to show more than the seam."""
    core_cell_count = (gaussian_blur(average_pool(mask.float()), 1.0) > 0.85).sum()
    return bool(8 * core_cell_count >= MIN_CORE_VOXELS)


def _transplant(
    donor: Tensor,
    donor_unknown: Tensor,
    to_donor: Affine,
    window: Tensor,
    uncertainty: Tensor,
    window_mask: Tensor,
    settings: DonorSettings,
) -> tuple[Tensor, Tensor]:
    """Return the window with the donor's anatomy, and the part of the mask that the donor lacks."""
    box = compute_bounding_box(window_mask.cpu().numpy(), MARGIN)
    mean, mask = window[box], window_mask[box]
    variance = (uncertainty[box] * mask).square()
    to_donor = to_donor @ from_matvec(np.eye(3), [side.start for side in box])
    source, to_source = _crop_donor(donor, donor_unknown, to_donor, mean.shape, settings)
    weight = settings.certain_sd**2 / (settings.certain_sd**2 + variance)

    def sample_donor(points: Tensor) -> Tensor:
        sampled = sample_trilinear(source, points, "border")
        if settings.is_template:
            sparse = np.s_[::2, ::2, ::2]
            usable = (sampled[1][sparse] > 0.9) & ~mask[sparse] & (mean[sparse] > 0)
            if usable.sum() < MIN_SAMPLE_COUNT:
                return torch.zeros_like(sampled)
            pairs = sampled[0][sparse][usable], mean[sparse][usable]
            sampled[0] = match_intensities(*pairs, sampled[0]) * sampled[1]
        return sampled

    points = build_affine_grid(to_source, mean.shape, mean.device)
    aligned = sample_donor(points)
    # Fitting a donor to swollen tissue, or to the mean that continues it, would close its sulci.
    swollen = 0.0 if settings.is_template else _estimate_swelling(mean, aligned, mask)
    warp_weight = weight * (1 - 0.9 * swollen)
    for index, sigma in enumerate(settings.warp_sigmas):
        displacement = fit_warp(mean, warp_weight, aligned, sigma, settings.iteration_count)
        displacement *= 1 - 0.5 * swollen
        if index:
            points = compose_warp(points, displacement)
        else:  # the points are still affine, which needs no resampling
            points += displacement.movedim(0, -1) @ points.new_tensor(to_source[:3, :3].T)
        aligned = sample_donor(points)
    value, valid = aligned[0], aligned[1] > 0.9

    # The two differ in bias field. A gain, unlike an offset, keeps a background empty.
    trust = valid * (mean > TISSUE_LEVEL) * (value > TISSUE_LEVEL) * (1 - 0.99 * swollen)
    trust = trust / (variance + settings.gain_sd**2)
    cells = average_pool(torch.stack([mean * trust, value * trust]))
    numerator, denominator = gaussian_blur(cells, settings.gain_sigma / 2) + 1e-3
    value = value.clamp(min=0) * resize_volume(numerator / denominator, mean.shape).clamp(0.6, 1.6)

    if settings.max_deviation:
        limit = settings.max_deviation * gaussian_blur(uncertainty[box], 1.0)
        value = value.clamp(mean - limit, mean + limit)

    # A background beside the mask needs no seam, but the donor's must not replace brain.
    is_empty, is_brain = value < TISSUE_LEVEL / 2, mean > OUTLINE_LEVEL
    is_background = is_empty & (gaussian_blur(is_empty.float(), 1.5) > 0.3)  # unlike a dark sulcus
    floor = (settings.min_ratio * mean).maximum(mean.clamp(max=MIN_FOREGROUND_LEVEL))
    value = torch.where(is_background & ~is_brain, value, value.maximum(floor))
    region = valid & (mask | (mean == 0)) & ~(is_background & is_brain)
    seam_sigma = float(np.interp(int(mask.sum()), SEAM_VOXEL_COUNTS, settings.seam_sigmas))
    depth = (2 * gaussian_blur(region.float(), seam_sigma) - 1).clamp(min=0) * region
    filled, remainder = window.clone(), torch.zeros_like(window_mask)
    filled[box] = torch.lerp(mean, value, mask * depth * depth * (3 - 2 * depth))
    remainder[box] = mask & (gaussian_blur((mask & ~valid).float(), 4.0) > 0.12)
    return filled, remainder


def _crop_donor(
    donor: Tensor, unknown: Tensor, to_donor: Affine, shape: torch.Size, settings: DonorSettings
) -> tuple[Tensor, Affine]:
    """The sharpened values and the validity of the part that a box of `shape` can read."""
    corners = apply_affine(to_donor, np.argwhere(np.ones((2, 2, 2))) * shape)
    last = np.array(donor.shape) - 1
    low = (corners.min(0) - MAX_DISPLACEMENT).astype(int).clip(0, last)
    high = (corners.max(0) + MAX_DISPLACEMENT).astype(int).clip(0, last)
    box = tuple(map(slice, low, high + 1))
    values = sharpen_volume(donor[box], settings.sharpening)
    if settings.unsharp_amount:
        values = values.lerp(gaussian_blur(values, 2.0), -settings.unsharp_amount)
    source = torch.stack([values, (~unknown[box]).float()])
    return source, from_matvec(np.eye(3), -low) @ to_donor


def _estimate_swelling(scan: Tensor, contralateral: Tensor, mask: Tensor) -> Tensor | float:
    """From 0 to 1 in and around the mask, by how far oedema and mass effect have effaced sulci."""
    own, other, valid, coverage = average_pool(torch.stack([scan, *contralateral, mask.float()]))
    nearness = gaussian_blur(coverage, 2.0)
    tissue = (coverage == 0) & (valid > 0.99) & (own > TISSUE_LEVEL) & (other > TISSUE_LEVEL)
    ring = (gaussian_blur(tissue.float(), 0.6) > 0.93) & (nearness > 0.03)
    if ring.sum() < MIN_SAMPLE_COUNT:
        return 0.0
    own_edges, other_edges = (_measure_edges(cells, ring) for cells in (own, other))
    deficit = HEALTHY_EDGE_RATIO - own_edges / other_edges.clamp(min=1e-6)
    severity = (deficit / (HEALTHY_EDGE_RATIO - SWOLLEN_EDGE_RATIO)).clamp(0, 1)
    return severity * resize_volume((8 * nearness).clamp(max=1), scan.shape)
