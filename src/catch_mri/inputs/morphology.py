"""Dilate a mask, by voxels or by a distance in mm."""

import math

from nibabel.affines import voxel_sizes
from scipy import ndimage

from catch_mri.core.options import MaskOptions
from catch_mri.core.volume import Affine, Mask, allocate_sparse_like, compute_bounding_box

DISTANCE_TOLERANCE_MM = 1e-3  # a voxel size of 1.0000001 mm is within 1 mm


def dilate_mask(mask: Mask, affine: Affine, options: MaskOptions) -> Mask:
    if options.dilate_mm:
        return dilate_by_mm(mask, affine, options.dilate_mm)
    return dilate_by_voxels(mask, options.dilate)


def dilate_by_voxels(mask: Mask, iterations: int) -> Mask:
    """Dilate with a 3x3x3 cube, `iterations` times."""
    if not iterations or not mask.any():
        return mask
    box = compute_bounding_box(mask, iterations)
    dilated = allocate_sparse_like(mask, bool)
    dilated[box] = ndimage.maximum_filter(mask[box], 2 * iterations + 1, mode="constant")
    return dilated


def dilate_by_mm(mask: Mask, affine: Affine, radius_mm: float) -> Mask:
    """Add each voxel whose centre is within `radius_mm` of the centre of a mask voxel."""
    if not mask.any():
        return mask
    spacing = voxel_sizes(affine)
    box = compute_bounding_box(mask, math.ceil(radius_mm / spacing.min()))
    distances = ndimage.distance_transform_edt(~mask[box], sampling=spacing)
    dilated = allocate_sparse_like(mask, bool)
    dilated[box] = distances <= radius_mm + DISTANCE_TOLERANCE_MM
    return dilated
