"""Blurring, resampling and sampling of tensors whose last three axes are space."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from catch_mri.core.volume import Affine


def apply_axis_matrices(volume: Tensor, matrices: Sequence[Tensor | None]) -> Tensor:
    """Apply one (new size, old size) matrix to each spatial axis; None leaves an axis alone."""
    x, y, z = (None if matrix is None else matrix.to(volume) for matrix in matrices)
    if x is not None:
        volume = (x @ volume.flatten(-2)).unflatten(-1, volume.shape[-2:])
    if y is not None:
        volume = y @ volume
    return volume if z is None else volume @ z.T


def build_gaussian_matrix(
    size: int, sigma: float, radius: int | None = None, device: torch.device | None = None
) -> Tensor:
    """A Gaussian cut at `radius` (4σ by default), with SciPy's `reflect` border."""
    radius = int(4 * sigma + 0.5) if radius is None else radius
    offsets = torch.arange(-radius, radius + 1, device=device)
    kernel = torch.softmax(-0.5 * (offsets / sigma) ** 2, dim=0)
    sources = (torch.arange(size, device=device)[:, None] + offsets) % (2 * size)
    sources = torch.minimum(sources, 2 * size - 1 - sources)
    return kernel.new_zeros(size, size).scatter_add_(1, sources, kernel.expand(size, -1))


def gaussian_blur(volume: Tensor, sigma: float) -> Tensor:
    return apply_axis_matrices(
        volume, [build_gaussian_matrix(size, sigma) for size in volume.shape[-3:]]
    )


def build_resize_matrix(old: int, new: int, antialias: bool = True) -> Tensor | None:
    """Linear interpolation between two grids that span the same length."""
    if old == new:
        return None
    centres = (torch.arange(new) + 0.5) * (old / new) - 0.5
    width = max(old / new, 1) if antialias else 1
    weights = (1 - (centres[:, None] - torch.arange(old)).abs() / width).clamp(min=0)
    return weights / weights.sum(dim=1, keepdim=True)


def resize_volume(volume: Tensor, shape: Sequence[int]) -> Tensor:
    return apply_axis_matrices(volume, list(map(build_resize_matrix, volume.shape[-3:], shape)))


def average_pool(volume: Tensor) -> Tensor:
    """Average each 2×2×2 cell; an odd side ends in a thinner cell."""
    for axis in (-3, -2, -1):
        if volume.shape[axis] % 2:
            volume = torch.cat([volume, volume.narrow(axis, -1, 1)], axis)
        volume = torch.add(*volume.unflatten(axis, (-1, 2)).unbind(axis))
    return volume / 8


def build_affine_grid(affine: Affine, shape: Sequence[int], device: torch.device) -> Tensor:
    """Where `affine` sends every index of a grid, as (X, Y, Z, 3)."""
    matrix = torch.as_tensor(affine[:3], dtype=torch.float32).to(device)
    x, y, z = (
        torch.arange(size, device=device)[:, None] * matrix[:, axis]
        for axis, size in enumerate(shape)
    )
    return (x[:, None] + y + matrix[:, 3])[:, :, None] + z


def sample_trilinear(volume: Tensor, points: Tensor, padding: str = "zeros") -> Tensor:
    """Trilinear values of a (C, X, Y, Z) volume at (..., 3) indices, as (C, ...)."""
    sizes = points.new_tensor(volume.shape[1:])
    # On a CPU, grid_sample shares nothing but a batch among its threads.
    batch = math.gcd(len(points), torch.get_num_threads()) if volume.is_cpu else 1
    grid = torch.addcmul(1 / sizes - 1, points, 2 / sizes).reshape(batch, 1, 1, -1, 3)
    # grid_sample lists coordinates last first.
    reversed_axes = volume.permute(0, 3, 2, 1).expand(batch, -1, -1, -1, -1)
    values = F.grid_sample(reversed_axes, grid, padding_mode=padding, align_corners=False)
    return values.transpose(0, 1).reshape(len(volume), *points.shape[:-1])


def interpolate_holes(volume: Tensor, known: Tensor) -> Tensor:
    """Fill the gaps of (B, 1, X, Y, Z) from a pyramid of averages of the known voxels."""
    if max(volume.shape[-3:]) == 1:
        return volume * known
    weight = average_pool(known.to(volume.dtype))
    coarse = interpolate_holes(average_pool(volume * known) / weight.clamp(min=1 / 8), weight > 0)
    enlarged = resize_volume(coarse, [2 * size for size in coarse.shape[-3:]])
    x, y, z = volume.shape[-3:]
    return torch.where(known, volume, enlarged[..., :x, :y, :z])


def compute_local_mean(values: Tensor, weight: Tensor, sigma: float) -> Tensor:
    total, total_weight = gaussian_blur(torch.stack([values * weight, weight]), sigma)
    return total / total_weight.clamp(min=1e-9)


def sharpen_volume(volume: Tensor, amount: float) -> Tensor:
    """Convolve each axis with (−amount, 1 + 2·amount, −amount)."""
    matrices = []
    for size in volume.shape[-3:]:
        box_filter = build_gaussian_matrix(size, math.inf, radius=1)
        matrices.append(torch.lerp(torch.eye(size), box_filter, -3 * amount))
    return apply_axis_matrices(volume, matrices)


def find_halo(voided: Tensor, unknown: Tensor, source: Tensor, radius: int) -> Tensor:
    """The voxels within `radius` of `source`, except for the outline of a stripped brain."""
    return dilate_by_radius(source, radius) & ~dilate_voxels((voided == 0) & ~unknown)


def dilate_by_radius(mask: Tensor, radius: int) -> Tensor:
    """Add each voxel within a Euclidean distance of `radius` voxels."""
    squared_distance = ~mask * mask.new_tensor(radius**2 + 1, dtype=torch.int16)
    for axis in (-3, -2, -1):
        source, size = squared_distance.clone(), mask.shape[axis]
        for step in range(1, min(radius + 1, size)):
            for start, source_start in ((0, step), (step, 0)):
                shifted = source.narrow(axis, source_start, size - step) + step**2
                squared_distance.narrow(axis, start, size - step).clamp_(max=shifted)
    return squared_distance <= radius**2


def dilate_voxels(mask: Tensor, corners: bool = False) -> Tensor:
    """Dilate by one voxel: across faces, or with `corners` by the whole 3×3×3 cube."""
    dilated = mask.clone()
    for axis in (-3, -2, -1):
        source, length = dilated.clone() if corners else mask, mask.shape[axis] - 1
        dilated.narrow(axis, 1, length).logical_or_(source.narrow(axis, 0, length))
        dilated.narrow(axis, 0, length).logical_or_(source.narrow(axis, 1, length))
    return dilated
