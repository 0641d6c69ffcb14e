"""A scan and its mask as the model sees them, in training and in use alike."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from catch_mri.core.config import ModelConfig
from catch_mri.core.volume import Box, Mask, Volume, Voxels
from catch_mri.imaging.geometry import Grid, to_ras
from catch_mri.imaging.intensity import IntensityScale, measure_scale

# A resampled voxel that draws more than this from the mask is unknown.
UNKNOWN_FRACTION_THRESHOLD = 0.25
SLAB_VOXELS = 2**22


@dataclass(frozen=True, slots=True)
class Conformed:
    voided: Tensor  # RAS, on `grid`, in unit intensities, 0 where unknown
    unknown: Tensor  # the mask, and stray voxels that are not finite
    grid: Grid
    scale: IntensityScale


def conform_volume(
    scan: Volume, mask: Mask, config: ModelConfig, device: torch.device
) -> Conformed:
    grid = Grid.from_volume(scan, config.geometry.spacing)
    voxels, ras_mask = (to_ras(array, scan.affine) for array in (scan.voxels, mask))
    scale = measure_scale(voxels, ras_mask, config.encoding)
    voided, hidden = grid.allocate_zeros(), grid.allocate_zeros()
    for slab in _split_into_slabs(voxels):
        unit = scale.to_unit(voxels[slab])
        unknown = np.isnan(unit)
        unknown |= ras_mask[slab]
        np.copyto(unit, 0, where=unknown)
        for total, array in ((voided, unit), (hidden, unknown)):
            grid.add_resampled(total, array, [side.start for side in slab])
    voided, hidden = voided.to(device), hidden.to(device)
    if grid.shape != grid.native_shape:
        voided = torch.where(hidden > UNKNOWN_FRACTION_THRESHOLD, 0, voided / (1 - hidden))
    return Conformed(voided, hidden > UNKNOWN_FRACTION_THRESHOLD, grid, scale)


def _split_into_slabs(voxels: Voxels) -> Iterator[Box]:
    """Along the axis with the largest stride, so that no copy of a large scan is made."""
    axis = int(np.argmax(np.abs(voxels.strides)))
    thickness = max(SLAB_VOXELS * voxels.shape[axis] // voxels.size, 1)
    box = [slice(0, None)] * 3
    for start in range(0, voxels.shape[axis], thickness):
        box[axis] = slice(start, start + thickness)
        yield tuple(box)
