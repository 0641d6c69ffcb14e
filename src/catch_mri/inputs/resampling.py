"""Resample a binary mask to another grid without losing small lesions."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from catch_mri.core.volume import Affine, Mask, allocate_sparse, compute_bounding_box
from catch_mri.inputs.morphology import dilate_by_voxels
from catch_mri.io.grids import Shape, is_same_grid, list_corners


def crop_mask(mask: Mask, affine: Affine) -> tuple[Mask, Affine]:
    """A non-empty mask within its bounding box, and the affine of that box."""
    box = compute_bounding_box(mask)
    return mask[box].copy(order="K"), affine @ from_matvec(np.eye(3), [side.start for side in box])


def resample_mask(mask: Mask, mask_affine: Affine, target_affine: Affine, shape: Shape) -> Mask:
    """Nearest-neighbour resampling. A lesion between the target's voxel centres keeps a voxel."""
    resampled = allocate_sparse(shape, bool, "F")
    if not mask.any():
        return resampled
    mask, to_target = crop_mask(mask, np.linalg.solve(target_affine, mask_affine))
    corners = apply_affine(to_target, list_corners(mask.shape))
    start = np.floor(corners.min(axis=0)).clip(0, shape).astype(int)
    stop = np.ceil(corners.max(axis=0) + 1).clip(0, shape).astype(int)
    if (start >= stop).any():
        return resampled
    offset = np.rint(to_target[:3, 3]).astype(int)
    is_inside = (offset >= 0).all() and (offset + mask.shape <= shape).all()
    translation = from_matvec(np.eye(3), offset)
    if is_inside and is_same_grid(mask.shape, to_target, mask.shape, translation):
        resampled[tuple(map(slice, offset, offset + mask.shape))] = mask
    else:
        to_window = from_matvec(np.eye(3), -start) @ to_target
        window_shape = tuple(stop - start)
        resampled[tuple(map(slice, start, stop))] = _interpolate(mask, to_window, window_shape)
    return resampled


def compute_outside_fraction(
    mask: Mask, mask_affine: Affine, target_affine: Affine, shape: Shape
) -> float:
    """The fraction of a non-empty mask that lies outside the target's field of view."""
    to_target = np.linalg.solve(target_affine, mask_affine)
    corners = apply_affine(to_target, list_corners(mask.shape))
    if ((corners > -0.51) & (corners < np.subtract(shape, 0.49))).all():
        return 0.0
    return 1 - len(map_voxels(mask, to_target, shape)) / np.count_nonzero(mask)


def map_voxels(mask: Mask, to_target: Affine, shape: Shape) -> np.ndarray:
    """The nearest target index of each mask voxel in the target's field of view, as (n, 3)."""
    indices = []
    for index, plane in enumerate(mask):  # by plane, which bounds the float64 temporaries
        points = np.insert(np.argwhere(plane), 0, index, axis=1)
        nearest = np.floor(apply_affine(to_target, points) + 0.5).astype(np.int32)
        indices.append(nearest[((nearest >= 0) & (nearest < shape)).all(axis=1)])
    return np.concatenate(indices)


def _interpolate(mask: Mask, to_target: Affine, shape: Shape) -> Mask:
    components, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    sampled = ndimage.affine_transform(
        components, np.linalg.inv(to_target), output_shape=shape, order=0, mode="grid-constant"
    )
    resampled = sampled > 0
    # Restore what fell between the target's voxel centres: thin parts, then whole components.
    indices = map_voxels(mask, to_target, shape)
    lost_indices = indices[~dilate_by_voxels(resampled, 1)[tuple(indices.T)]]
    lost_components = mask & ~np.isin(components, np.unique(sampled[resampled]))
    resampled[tuple(lost_indices.T)] = True
    resampled[tuple(map_voxels(lost_components, to_target, shape).T)] = True
    return resampled
