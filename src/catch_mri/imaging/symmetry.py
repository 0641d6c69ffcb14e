"""The other hemisphere as a donor: fit a scan's affine mirror, and look through it.

The donor is kept at half size, since no mirror aligns to better than two voxels.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine, from_matvec
from numpy.typing import NDArray
from torch import Tensor

from catch_mri.core.volume import Affine
from catch_mri.imaging.filters import (
    average_pool,
    build_affine_grid,
    gaussian_blur,
    sample_trilinear,
)

TILT_ANGLES = np.radians(np.arange(-48, 49, 8))
MIDPLANE_OFFSETS = (-12, -6, 0, 6, 12)  # of the midplane from the centroid, in voxels
ROBUST_LOSS_SCALE = 0.1  # differences well past this are anatomy or disease, and pull no harder
SEARCH_LOSS_SCALE = 0.25  # the same for the search, which goes by outline and ventricles
CANDIDATE_COUNT = 4
FIT_POINT_COUNT = 8000
POSITION_UNIT = 64  # voxels


@dataclass(frozen=True, slots=True)
class Mirror:
    cells: (
        Tensor  # (2, X/2, Y/2, Z/2): the voided scan, and the fraction of each cell that is known
    )
    reflection: Affine  # a voxel to its contralateral voxel
    centre: NDArray[np.float64]

    def sample_contralateral(self, to_volume: Affine, shape: tuple[int, ...]) -> Tensor:
        """Five channels on a window's cells: contralateral value, its validity, and position."""
        cells, device = [size // 2 for size in shape], self.cells.device
        to_contralateral = self.reflection @ to_volume @ _build_upscaling_affine(2)
        reflected = build_affine_grid(
            np.linalg.inv(_build_upscaling_affine(2)) @ to_contralateral, cells, device
        )
        value, known = sample_trilinear(self.cells.float(), reflected)

        # Position is measured along the window's own axes: from the midplane, then the centroid.
        from_volume = np.linalg.inv(to_volume)
        position = _build_upscaling_affine(2)
        position[1:3, 3] -= apply_affine(from_volume, self.centre)[1:]
        position[0] = (position[0] - (from_volume @ to_contralateral)[0]) / 2
        position_channels = build_affine_grid(position / POSITION_UNIT, cells, device).unbind(-1)
        return torch.stack([value / known.clamp(min=0.1), known, *position_channels])


def flip_contralateral(view: Tensor) -> Tensor:
    """The views (B, 5, X, Y, Z) of windows flipped left to right."""
    flipped = view.flip(-3)
    flipped[:, 2] *= -1
    return flipped


def fit_mirror(voided: Tensor, unknown: Tensor) -> Mirror:
    """Search for the midplane at 1/8 size, then refine an affine at 1/8 and 1/4 size."""
    cells = torch.stack([average_pool(voided), 1 - average_pool(unknown.view(torch.uint8))])
    quarter = average_pool(cells).cpu()
    fine, coarse = _PyramidLevel(quarter, 4), _PyramidLevel(average_pool(quarter), 8)
    # The mask is taken for tissue, or it would push the centroid away from itself.
    tissue = (quarter[0] > 0.15) | (quarter[1] < 0.5)
    indices = tissue.nonzero().numpy() if tissue.any() else np.zeros((1, 3))
    centre = apply_affine(_build_upscaling_affine(4), indices.mean(axis=0))

    planes = _build_candidate_reflections(centre)
    # The search is too coarse to trust its minimum, so the best few are all refined.
    starts = planes[coarse.compute_costs(planes).argsort()[:CANDIDATE_COUNT].numpy()]
    refined = np.stack([coarse.refine_reflection(start, centre) for start in starts])
    best = refined[int(coarse.compute_costs(refined).argmin())]
    return Mirror(cells, fine.refine_reflection(best, centre), centre)


def _build_upscaling_affine(factor: int) -> Affine:
    """Indices of cells `factor` voxels wide to voxel indices."""
    return from_matvec(factor * np.eye(3), np.full(3, (factor - 1) / 2))


def _build_candidate_reflections(centre: NDArray[np.float64]) -> Affine:
    """One for each plane of the search, as (N, 4, 4)."""
    yaw, roll, offset = (
        a.ravel() for a in np.meshgrid(TILT_ANGLES, TILT_ANGLES, MIDPLANE_OFFSETS, indexing="ij")
    )
    normal = np.stack([np.cos(yaw) * np.cos(roll), np.sin(yaw) * np.cos(roll), np.sin(roll)], 1)
    plane = np.column_stack([normal, -(normal @ centre + offset)])
    return np.eye(4) - 2 * np.pad(normal, ((0, 0), (0, 1)))[:, :, None] * plane[:, None]


class _PyramidLevel:
    """One level of the pyramid, with the known points on which mirrors are compared."""

    def __init__(self, cells: Tensor, factor: int) -> None:
        total, known = gaussian_blur(cells, 0.6)
        value = total / known.clamp(min=0.05)
        padded = F.pad(value[None], (1,) * 6, mode="replicate")[0]
        slopes = [slope[1:-1, 1:-1, 1:-1] / factor for slope in torch.gradient(padded)]
        self.fields = torch.stack([value, (known > 0.7).float(), *slopes])
        self.factor = factor
        indices = ((value > 0.05) & (known > 0.7)).nonzero()
        indices = indices[:: len(indices) // FIT_POINT_COUNT + 1]
        self.values = value[tuple(indices.T)]
        self.points = indices * factor + (factor - 1) / 2

    def compute_costs(self, reflections: Affine) -> Tensor:
        few = slice(None, None, len(self.points) // 600 + 1)
        value, known = self._sample_reflected(self.fields[:2], reflections, self.points[few])
        squared = (value - self.values[few]) ** 2
        # A masked point costs as much as a typical match, so the mask does not bias the fit.
        cost = known * squared / (squared + SEARCH_LOSS_SCALE**2) + (1 - known) * 0.15
        return cost.sum(dim=-1)

    def refine_reflection(self, reflection: Affine, centre: NDArray[np.float64]) -> Affine:
        """Reweighted Gauss-Newton, held near its start where the scan says little."""
        to_basis = from_matvec(np.eye(3) / POSITION_UNIT, -centre / POSITION_UNIT)
        basis = F.pad(
            (self.points - torch.from_numpy(centre).float()) / POSITION_UNIT, (0, 1), value=1
        )
        change, stiffness, refined = np.zeros(12), 0.001, reflection
        for _ in range(10):
            value, known, *slopes = self._sample_reflected(self.fields, refined, self.points)
            residual = value - self.values
            weight = known / (1 + (residual / ROBUST_LOSS_SCALE) ** 2)
            jacobian = (torch.stack(slopes, 1)[:, :, None] * basis[:, None]).flatten(1)
            weighted = (jacobian * weight[:, None]).T
            hessian = (weighted @ jacobian).numpy() + stiffness * np.eye(12)
            change -= np.linalg.solve(hessian, (weighted @ residual).numpy() + stiffness * change)
            refined = reflection + np.vstack([change.reshape(3, 4), np.zeros(4)]) @ to_basis
        return refined

    def _sample_reflected(self, fields: Tensor, reflections: Affine, points: Tensor) -> Tensor:
        matrix = torch.from_numpy(
            np.linalg.inv(_build_upscaling_affine(self.factor)) @ reflections
        ).float()
        reflected = points @ matrix[..., :3, :3].mT + matrix[..., None, :3, 3]
        return sample_trilinear(fields, reflected, padding="border")
