"""Keep the outline of a skull-stripped brain where a lesion reaches it.

A mask that touches the background could also reach past the brain, so a network would draw part
of it as background. The scan itself tells which: its background has one exact value.
"""

import numpy as np
import torch

from catch_mri.core.volume import (
    Box,
    Mask,
    Volume,
    Voxels,
    allocate_sparse_like,
    compute_bounding_box,
)
from catch_mri.imaging.conform import Conformed
from catch_mri.imaging.filters import compute_local_mean, dilate_voxels, gaussian_blur
from catch_mri.imaging.geometry import to_ras
from catch_mri.imaging.intensity import EMPTY_LEVEL, MIN_FOREGROUND_LEVEL, IntensityScale

SURFACE_SIGMA = 16  # voxels over which the intensity of the brain's surface is averaged


def find_masked_foreground(scan: Volume, mask: Mask, scale: IntensityScale) -> Mask:
    """The masked voxels (RAS) that are not a flat background; none in a voided scan."""
    foreground = allocate_sparse_like(mask, bool)
    if scale.background_value is not None:
        box = compute_bounding_box(mask)
        foreground[box] = mask[box] & (scale.to_unit(scan.voxels[box]) > 0)
    return to_ras(foreground, scan.affine)


def seal_outline(scan: Conformed, masked_foreground: Mask) -> None:
    """Show the masked part of the brain's surface in `scan`, as bright as the surface around it."""
    if not masked_foreground.any():
        return
    box = scan.grid.locate_box(compute_bounding_box(masked_foreground, margin=SURFACE_SIGMA))
    voided, unknown = scan.voided[box], scan.unknown[box]
    background = (voided == 0) & ~unknown
    if not (dilate_voxels(unknown) & background).any():
        return
    inside = unknown & (scan.grid.resample(masked_foreground)[box].to(voided.device) > 0.5)
    # Single zeros lie inside a brain too, and a cavity that stripping removed is not its surface.
    exterior = background & (gaussian_blur(background.float(), 1.5) > 0.3)
    for _ in range(2):
        exterior = dilate_voxels(exterior) & (voided == 0) & ~inside
    surface = dilate_voxels(exterior) & ~exterior
    level = compute_local_mean(voided, (surface & (voided > 0)).float(), SURFACE_SIGMA)
    seal = surface & inside & (level > EMPTY_LEVEL)
    shown = seal | (exterior & dilate_voxels(seal, corners=True))
    scan.voided[box], scan.unknown[box] = torch.where(seal, level, voided), unknown & ~shown


def keep_foreground(unit: Voxels, masked_foreground: Mask, box: Box) -> Voxels:
    """`unit` is the fill of `box`. No voxel of the brain becomes background."""
    return np.where(masked_foreground[box], np.maximum(unit, MIN_FOREGROUND_LEVEL), unit)
