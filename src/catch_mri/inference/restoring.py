"""From a window on the model's grid back to a box (RAS) of the scan, in the scan's units."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from catch_mri.core.volume import Box, Mask, Volume, Voxels, composite_volumes
from catch_mri.imaging.geometry import Grid, Window, get_ras_spacing, to_ras
from catch_mri.imaging.intensity import IntensityScale
from catch_mri.inference.noise_matching import CONTEXT_VOXELS, add_matched_noise
from catch_mri.inference.outline import keep_foreground


@dataclass(frozen=True, slots=True)
class Restorer:
    scan: Volume
    ras_mask: Mask
    masked_foreground: Mask
    grid: Grid
    scale: IntensityScale

    def restore_fill(
        self, values: Tensor, window: Window, box: Box, noise_seed: int | None = None
    ) -> Voxels:
        """With `noise_seed`, the fill gets the noise of the scan around it."""
        unit = self.grid.restore(values, window, box)
        if noise_seed is not None:
            unit = self._match_noise(unit, box, noise_seed)
        return self.scale.from_unit(keep_foreground(unit, self.masked_foreground, box))

    def restore_uncertainty(self, values: Tensor, window: Window, box: Box) -> Voxels:
        return self.grid.restore(values, window, box) * (self.scale.high - self.scale.low)

    def _match_noise(self, patch: Voxels, box: Box, seed: int) -> Voxels:
        outer = tuple(slice(max(s.start - CONTEXT_VOXELS, 0), s.stop + CONTEXT_VOXELS) for s in box)
        inner = Window(tuple(side.start for side in outer), ()).to_relative_box(box)
        scan, mask = self.scan, self.ras_mask
        unit = np.nan_to_num(self.scale.to_unit(to_ras(scan.voxels, scan.affine)[outer]))
        unit[mask[outer]] = 0  # other windows' lesions must not count
        unit[inner] = composite_volumes(unit[inner], patch, mask[box])
        return add_matched_noise(unit, mask[outer], get_ras_spacing(scan.affine), seed)[inner]
