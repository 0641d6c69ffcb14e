"""The grid that the model works on, and windows into it. Each step can be inverted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from nibabel.affines import voxel_sizes
from nibabel.orientations import apply_orientation, io_orientation
from numpy.typing import NDArray
from torch import Tensor

from catch_mri.core.config import Geometry
from catch_mri.core.errors import InputError
from catch_mri.core.volume import (
    Affine,
    Box,
    Mask,
    Volume,
    compute_bounding_box,
    find_occupied_indices,
)
from catch_mri.imaging.filters import apply_axis_matrices, build_resize_matrix

SPACING_TOLERANCE = 0.15  # heads differ in size by this much, and resampling would only blur
MAX_WINDOW_VOXELS = 384**3


def to_ras(array: NDArray, affine: Affine) -> NDArray:
    """A view of `array` with its axes swapped and flipped to RAS. Writing to it writes through."""
    return apply_orientation(array, io_orientation(affine))


def get_ras_spacing(affine: Affine) -> NDArray[np.float64]:
    """The voxel's sides in the order of `to_ras`."""
    return voxel_sizes(affine)[np.argsort(io_orientation(affine)[:, 0])]


@dataclass(frozen=True, slots=True)
class Grid:
    """A scan's shape in RAS order, as stored and as the model sees it."""

    native_shape: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def from_volume(cls, scan: Volume, spacing: float | None) -> Self:
        native = to_ras(scan.voxels, scan.affine).shape
        if spacing is None:
            return cls(native, native)
        shape = tuple(
            size if abs(zoom - 1) <= SPACING_TOLERANCE else max(round(size * zoom), 1)
            for size, zoom in zip(native, get_ras_spacing(scan.affine) / spacing, strict=True)
        )
        return cls(native, shape)

    def allocate_zeros(self) -> Tensor:
        """NumPy leaves the zeroing to the kernel, which skips the pages that stay untouched."""
        return torch.from_numpy(np.zeros(self.shape, np.float32))

    def resample(self, array: NDArray) -> Tensor:
        """A native RAS array on the model's grid, in float32."""
        resampled = self.allocate_zeros()
        self.add_resampled(resampled, array, (0, 0, 0))
        return resampled

    def add_resampled(self, total: Tensor, array: NDArray, origin: Sequence[int]) -> None:
        """Add to `total` the part of a native RAS array that starts at `origin`."""
        nonzero = array.astype(bool, copy=False)
        if not nonzero.any():
            return
        box = compute_bounding_box(nonzero)  # most of a mask or a stripped scan is empty
        # torch refuses negative strides, and copies across axes much faster than NumPy.
        flipped = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
        part = torch.from_numpy(np.flip(array[box], flipped)).contiguous().flip(flipped).float()
        matrices = map(build_resize_matrix, self.native_shape, self.shape)
        source = tuple(slice(s.start + at, s.stop + at) for s, at in zip(box, origin, strict=True))
        target, blocks = _find_support([None if m is None else m.T for m in matrices], source)
        total[target] += apply_axis_matrices(part, [None if m is None else m.T for m in blocks])

    def locate_box(self, box: Box) -> Box:
        """The model's voxels that `restore` reads for a box of native voxels."""
        return _find_support(self._build_native_matrices(), box)[0]

    def restore(self, values: Tensor, window: "Window", box: Box) -> NDArray[np.floating]:
        """A window's values at a box of native voxels."""
        source, blocks = _find_support(self._build_native_matrices(), box)
        return apply_axis_matrices(values[window.to_relative_box(source)], blocks).cpu().numpy()

    def _build_native_matrices(self) -> list[Tensor | None]:
        return list(
            map(partial(build_resize_matrix, antialias=False), self.shape, self.native_shape)
        )


def _find_support(matrices: Sequence[Tensor | None], rows: Box) -> tuple[Box, list[Tensor | None]]:
    """The columns that these rows of each axis's matrix touch, and the blocks where they meet."""
    columns, blocks = list(rows), list(matrices)
    for axis, matrix in enumerate(matrices):
        if matrix is not None:
            touched = matrix[rows[axis]].any(0).nonzero()
            columns[axis] = slice(int(touched[0]), int(touched[-1]) + 1)
            blocks[axis] = matrix[rows[axis], columns[axis]]
    return tuple(columns), blocks


@dataclass(frozen=True, slots=True)
class Window:
    """A box that may reach past the volume, so that cropping and padding are one operation."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def from_box(cls, box: Box, volume: tuple[int, ...], geometry: Geometry, stride: int) -> Self:
        if geometry.window == "volume":
            box = tuple(slice(0, size) for size in volume)
        lengths = [side.stop - side.start for side in box]
        min_sizes = (max(length + 2 * geometry.margin, geometry.size) for length in lengths)
        shape = tuple(-(-size // stride) * stride for size in min_sizes)
        if math.prod(shape) > MAX_WINDOW_VOXELS:
            raise InputError(
                f"The model would have to fill a box of {'x'.join(map(str, shape))} voxels, which "
                "is larger than any head. Check the mask, and the voxel size in the header."
            )
        start = tuple(
            side.start - (size - length) // 2
            for side, size, length in zip(box, shape, lengths, strict=True)
        )
        return cls(start, shape)

    def extract(self, volume: Tensor, padding: str) -> Tensor:
        """A copy of this window of `volume`."""
        overhanging = []
        for axis, (start, size) in enumerate(zip(self.start, self.shape, strict=True)):
            if 0 <= start <= volume.shape[axis] - size:
                volume = volume.narrow(axis, start, size)
            else:
                overhanging.append((axis, torch.arange(start, start + size, device=volume.device)))
        volume = volume.clone(memory_format=torch.contiguous_format)
        for axis, indices in overhanging:
            nearest = indices.clamp(0, volume.shape[axis] - 1)
            volume = volume.index_select(axis, nearest)
            if padding == "zeros":
                volume.index_fill_(axis, (indices != nearest).nonzero()[:, 0], 0)
        return volume

    def shift(self, voxels: int) -> "Window":
        return Window(tuple(start + voxels for start in self.start), self.shape)

    def to_relative_box(self, box: Box) -> Box:
        """A box of the volume as a box of this window."""
        return tuple(
            slice(side.start - start, side.stop - start)
            for side, start in zip(box, self.start, strict=True)
        )

    @property
    def to_volume(self) -> Affine:
        affine = np.eye(4)
        affine[:3, 3] = self.start
        return affine


def plan_windows(
    mask: Mask, grid: Grid, geometry: Geometry, stride: int
) -> list[tuple[Box, Window]]:
    """Disjoint boxes that together hold a native RAS mask, each with the window that fills it."""

    def frame_region(region: Box) -> tuple[Box, Window]:
        box = tuple(
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(region, compute_bounding_box(mask[region]), strict=True)
        )
        return box, Window.from_box(grid.locate_box(box), grid.shape, geometry, stride)

    def count_voxels(parts: list[tuple[Box, Window]]) -> int:
        return sum(math.prod(window.shape) for _, window in parts)

    pending = [frame_region(tuple(slice(0, size) for size in mask.shape))]
    done: list[tuple[Box, Window]] = []
    while pending:
        whole = pending.pop()
        cuts = _split_at_gaps(mask, whole[0]) if geometry.window == "groups" else ()
        cheapest = min([[whole], *(list(map(frame_region, cut)) for cut in cuts)], key=count_voxels)
        (done if len(cheapest) == 1 else pending).extend(cheapest)
    return done


def _split_at_gaps(mask: Mask, box: Box) -> Iterator[list[Box]]:
    """For each axis along which the mask has a gap, the two sides of its widest one."""
    for axis, side in enumerate(box):
        hits = side.start + find_occupied_indices(mask[box], axis)
        if (steps := np.diff(hits)).max(initial=1) > 1:
            at = int(hits[steps.argmax() + 1])
            halves = slice(side.start, at), slice(at, side.stop)
            yield [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
