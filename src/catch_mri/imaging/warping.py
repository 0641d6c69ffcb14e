"""Weighted non-linear registration of a donor onto a window, by Lucas-Kanade steps."""

import numpy as np
import torch
from torch import Tensor

from catch_mri.imaging.filters import (
    average_pool,
    build_affine_grid,
    compute_local_mean,
    gaussian_blur,
    resize_volume,
    sample_trilinear,
)

DAMPING = 0.0002  # weighted squared slope per voxel below which the warp hardly moves
DIFFUSION = 0.35  # times σ: smoothing of the whole field in each step, which bounds its Jacobian
MAX_STEP = 0.7  # cells
BIAS_SIGMA = 12.0


def fit_warp(
    target: Tensor, weight: Tensor, donor: Tensor, smoothness: float, iteration_count: int
) -> Tensor:
    """Displacements (3, X, Y, Z) in voxels that lay `donor` (value, validity) on `target`.

    `smoothness` is the Gaussian σ, in voxels, over which a displacement is taken to be constant.
    `iteration_count` steps run at a quarter, and then at half the resolution.
    """
    pyramid = [torch.cat([target[None], weight[None], donor])]
    for _ in range(2):
        pyramid.append(average_pool(pyramid[-1]))
    displacement = target.new_zeros(3, 1, 1, 1)
    for halvings in (2, 1):
        cell, sigma = 2**halvings, smoothness * halvings
        fixed, fixed_weight, total, valid = pyramid[halvings]
        value = total / valid.clamp(min=0.1)
        slopes = [slope / cell for slope in torch.gradient(value)]
        moving = torch.stack([value, (gaussian_blur(valid, 0.7) > 0.9).float(), *slopes])
        points = build_affine_grid(np.eye(4), value.shape, value.device)
        displacement = resize_volume(displacement, value.shape)
        for _ in range(iteration_count):
            moved = sample_trilinear(moving, points + displacement.movedim(0, -1) / cell, "border")
            usable, slope, residual = moved[1] * fixed_weight, moved[2:], fixed - moved[0]
            tissue = usable * (fixed > 0.1)
            residual -= (moved[0] > 0.1) * compute_local_mean(residual, tissue, BIAS_SIGMA / cell)
            sums = gaussian_blur(
                usable * torch.cat([residual * slope, slope.square()]), sigma / cell
            )
            step = sums[:3] / (sums[3:] + 0.25 * sums[3:].sum(0) + DAMPING)
            displacement = gaussian_blur(displacement, DIFFUSION * sigma / cell)
            displacement += step.clamp(-MAX_STEP * cell, MAX_STEP * cell)
    return resize_volume(displacement, target.shape)


def compose_warp(points: Tensor, displacement: Tensor) -> Tensor:
    """The sampling `points` (X, Y, Z, 3) of an image, after `fit_warp` has moved that image."""
    grid = build_affine_grid(np.eye(4), points.shape[:3], points.device)
    moved = grid + displacement.movedim(0, -1)
    return sample_trilinear(points.movedim(-1, 0), moved, "border").movedim(0, -1)
