"""The part of a lesion that a tight mask misses, which a fill would continue inward.

Healthy tissue beside a mask is as often brighter as darker than the tissue a little farther out.
A lesion's rim is darker, or brighter, all the way round.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from catch_mri.core.volume import Box, compute_bounding_box
from catch_mri.imaging.filters import average_pool, compute_local_mean, dilate_voxels, resize_volume

RIM_RATIOS = 0.95, 1.08  # of a dark and a bright rim to the tissue farther out
WIDE_RIM_RATIOS = 0.97, 1.03  # the same, three voxels from the mask
MIN_SURFACE_FRACTION = 0.6  # of the mask's surface nearby; healthy surfaces seldom reach it
SURFACE_SIGMA = 10.0  # voxels
TISSUE_LEVEL = 0.2  # unit intensity; dark CSF and background do not count
MARGIN = 10  # voxels from the mask, beyond which nothing is read
GAIN_SIGMA = 8.0  # voxels over which a rim's gain is taken to be constant
GAIN_RANGE = (0.4, 2.5)  # undoing more darkening would mostly raise the noise
GAIN_ERROR = 0.07  # unit intensity; how far a rim may still be off with its gain undone


@dataclass(frozen=True, slots=True)
class Rims:
    """All tensors cover `box`."""

    box: Box
    region: Tensor
    shells: list[Tensor]  # the mask, and its successive dilations
    observed: Tensor

    def correct_intensities(self, predicted: Tensor, uncertainty: Tensor) -> Tensor:
        """Healthy rims, 0 elsewhere, from the network's prediction of them and its SD.

        A certain prediction, as in white matter, is kept and measures the lesion's gain. Where it
        is uncertain, as at a ventricle's wall, the observed rim is used with that gain undone.
        """
        observed_weight = 1 - 1 / (1 + (uncertainty / GAIN_ERROR) ** 4)
        level = predicted.clamp(min=TISSUE_LEVEL)
        excess = self.observed / level - 1
        precision = (predicted > TISSUE_LEVEL) / (uncertainty / level + 0.01) ** 2
        corrected = predicted * self.region
        for inner, outer in pairwise(self.shells):
            shell = self.region & outer & ~inner
            gain = (1 + _compute_mean(excess, shell * precision, GAIN_SIGMA)).clamp(*GAIN_RANGE)
            corrected += shell * observed_weight * (self.observed / gain - predicted)
        return corrected


def find_rims(voided: Tensor, unknown: Tensor) -> Rims | None:
    """The voxels within about four of `unknown` that seem to belong to its lesion."""
    if not unknown.any():  # a small component can vanish when a fine scan is resampled
        return None
    box = compute_bounding_box(unknown.cpu().numpy(), MARGIN)
    voided, mask = voided[box], unknown[box]
    cube = dilate_voxels(mask, corners=True)
    shells = [mask, dilate_voxels(mask), cube, dilate_voxels(cube)]
    shells.append(dilate_voxels(shells[-1], corners=True))
    tissue = (voided > TISSUE_LEVEL) & ~mask
    extended = dilate_voxels(shells[-1])
    beyond = dilate_voxels(extended) & ~shells[-1] & tissue
    ratio = voided / _compute_mean(voided, beyond, 2.5).clamp(min=TISSUE_LEVEL)
    # Among dense small components, too little tissue is left to compare with.
    has_reference = _compute_mean(beyond, torch.ones_like(voided), 2.5) > 0.02

    def find_deviant_surface(shell: Tensor, dark_ratio: float, bright_ratio: float) -> Tensor:
        dark, bright = (
            _compute_mean(deviant & has_reference, shell & tissue, SURFACE_SIGMA)
            for deviant in (ratio < dark_ratio, ratio > bright_ratio)
        )
        return torch.maximum(dark, bright) > MIN_SURFACE_FRACTION

    candidates = extended & ~mask & (voided > 0) & find_deviant_surface(shells[1], *RIM_RATIOS)
    if not candidates.any():
        return None
    is_wide = find_deviant_surface(shells[-1] & ~shells[-2], *WIDE_RIM_RATIOS)
    region = candidates & (shells[-1] | is_wide)
    return Rims(box, region, [*shells, extended], voided) if region.any() else None


def _compute_mean(values: Tensor, weight: Tensor, sigma: float) -> Tensor:
    """The local mean, computed at half resolution."""
    total, cell_weight = (average_pool(v.float()) for v in (values * weight, weight))
    mean = compute_local_mean(total / cell_weight.clamp(min=1e-9), cell_weight, sigma / 2)
    return resize_volume(mean, values.shape)
