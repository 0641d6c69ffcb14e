"""Voxels with their affine, and helpers for masks."""

import math
import mmap
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

Voxels = NDArray[np.floating]
Mask = NDArray[np.bool_]
Affine = NDArray[np.float64]
Box = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class Volume:
    voxels: Voxels
    affine: Affine


def composite_volumes(observed: Voxels, generated: Voxels, mask: Mask) -> Voxels:
    """Fill `mask` and keep every other voxel exactly."""
    return np.where(mask, generated, observed)


def allocate_sparse(shape: tuple[int, ...], dtype: DTypeLike, order: Literal["C", "F"]) -> NDArray:
    """Zeros that take memory only where they are written. np.zeros would take whole huge pages."""
    try:
        pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"Cannot allocate an array of shape {shape}.") from error
    return np.ndarray(shape, dtype, pages, order=order)


def allocate_sparse_like(array: NDArray, dtype: DTypeLike) -> NDArray:
    return allocate_sparse(array.shape, dtype, "F" if array.flags.fnc else "C")


def find_occupied_indices(mask: Mask, axis: int) -> NDArray[np.intp]:
    """The indices along `axis` at which the mask holds anything."""
    others = tuple(other for other in range(mask.ndim) if other != axis)
    # NumPy vectorises a reduction only along positive strides.
    forward = np.flip(mask, tuple(other for other in others if mask.strides[other] < 0))
    return np.flatnonzero(forward.any(axis=others))


def compute_bounding_box(mask: Mask, margin: int = 0) -> Box:
    """The box around a non-empty mask, widened by `margin` as far as the array allows."""
    box = [slice(None)] * mask.ndim
    # Largest stride first: each axis narrows the region that the next one reads.
    for axis in np.argsort(np.abs(mask.strides))[::-1].tolist():
        hits = find_occupied_indices(mask[tuple(box)], axis)
        box[axis] = slice(
            max(int(hits[0]) - margin, 0), min(int(hits[-1]) + 1 + margin, mask.shape[axis])
        )
    return tuple(box)


def compute_voxel_volume_ml(affine: Affine) -> float:
    return float(abs(np.linalg.det(affine[:3, :3]))) / 1000
