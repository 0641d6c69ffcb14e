"""A scan and its fill in RAS order, with intensities relative to the brain rather than the head."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from numpy.typing import NDArray

from catch_mri.core.config import Encoding
from catch_mri.core.errors import InputError
from catch_mri.core.volume import Affine, Box, Mask, Volume, Voxels, compute_bounding_box
from catch_mri.imaging.geometry import get_ras_spacing
from catch_mri.imaging.intensity import BACKGROUND_LEVEL, IntensityScale, measure_scale

SAMPLE_SPACING_MM = 4.0
CRANIUM_HEIGHT_MM = 90.0  # below the vertex; further down, neck and shoulders widen the head
# An ellipsoid inside the brain, in fractions of the head's width (x, z) and length (y).
CORE_DEPTH = 0.45
CORE_RADII = np.array([0.33, 0.33, 0.22])
HEAD_HEIGHT_MM = 180.0
HEAD_LEVEL = 0.3  # above the noise of the background
MIN_SAMPLES = 20  # along each axis, and in the core
MIN_WINDOW_TOP = 1.35  # leaves room for a lesion that is brighter than any healthy tissue


@dataclass(frozen=True, slots=True)
class Brain:
    """The geometry and intensity scale of one scan. All indices have their axes in RAS order."""

    orientation: NDArray[np.float64]  # from the stored axes to RAS
    ras_affine: Affine
    spacing: NDArray[np.float64]
    scale: IntensityScale
    bright_level: float  # the 90th percentile of the deep brain, on `scale`
    window_top: float  # the top of the grey window, as a multiple of `bright_level`
    head_box: Box
    core_box: Box  # inside the brain, with or without a skull

    @classmethod
    def from_scan(cls, scan: Volume, mask: Mask) -> Self:
        """Voxels under `mask` count as head, but their values are ignored."""
        spacing = get_ras_spacing(scan.affine)
        orientation = io_orientation(scan.affine)
        voxels, mask = (
            apply_orientation(scan.voxels, orientation),
            apply_orientation(mask, orientation),
        )
        steps = np.minimum(
            np.rint(SAMPLE_SPACING_MM / spacing), np.array(mask.shape) // MIN_SAMPLES
        )
        steps = steps.clip(1).astype(int)
        lattice = tuple(slice(None, None, step) for step in steps)
        samples = np.ascontiguousarray(voxels[lattice])
        try:
            scale = measure_scale(samples, mask[lattice], Encoding(scale="robust"))
        except InputError:  # a blank scan, which is copied if its mask is empty
            scale = IntensityScale(0.0, 1.0, 1.0)
        values = np.nan_to_num(scale.to_unit(samples))
        tissue = (values > BACKGROUND_LEVEL) & ~mask[lattice]
        if not tissue.any():
            values, tissue = np.ones_like(values), np.ones_like(tissue)
        head = mask[lattice] | (values > HEAD_LEVEL * values[tissue].max().clip(max=1))
        core = _locate_core(head, tissue, steps * spacing)
        if np.count_nonzero(core) < MIN_SAMPLES:
            core = tissue
        bright_level, brightest = np.percentile(values[core], [90, 99.5]).tolist()

        # The page shows this box: the head without the neck, and every masked voxel.
        starts, stops = _find_bounds(head, steps, margin=2)
        starts[2] = max(starts[2], stops[2] - int(HEAD_HEIGHT_MM / spacing[2]))
        if mask.any():
            mask_starts, mask_stops = _find_bounds(mask, 1, margin=8)
            starts, stops = np.minimum(starts, mask_starts), np.maximum(stops, mask_stops)
        return cls(
            orientation,
            scan.affine @ inv_ornt_aff(orientation, scan.voxels.shape),
            spacing,
            scale,
            bright_level,
            max(1.1 * brightest / bright_level, MIN_WINDOW_TOP),
            tuple(map(slice, starts.tolist(), np.minimum(stops, mask.shape).tolist())),
            tuple(map(slice, *_find_bounds(core, steps, margin=0))),
        )

    @property
    def unit(self) -> float:
        """One normalized unit in the scan's own units."""
        return (self.scale.high - self.scale.low) * self.bright_level

    def orient(self, array: NDArray) -> NDArray:
        """A view of an array on the scan's grid with its axes in RAS order."""
        return apply_orientation(array, self.orientation)

    def normalize(self, voxels: Voxels) -> Voxels:
        """A copy in which background and non-finite voxels are 0 and bright tissue is 1."""
        values = self.scale.to_unit(voxels)
        values[np.isnan(values)] = 0
        values /= self.bright_level
        return values

    def apply_window(self, voxels: Voxels) -> NDArray[np.uint8]:
        """Grey levels for display."""
        levels = self.normalize(voxels)
        levels *= 255 / self.window_top
        return np.rint(levels.clip(0, 255, out=levels), out=levels).astype(np.uint8)


def find_central_voxel(mask: Mask) -> list[int]:
    """A voxel of `mask` on its widest axial slice; a centroid could fall outside the mask."""
    z = mask.sum(axis=(0, 1)).argmax()
    section = mask[:, :, z]
    chords = np.outer(section.sum(axis=1), section.sum(axis=0)) * section
    return [int(index) for index in (*np.unravel_index(chords.argmax(), chords.shape), z)]


def _find_bounds(samples: Mask, steps: NDArray[np.int_] | int, margin: int) -> NDArray[np.int_]:
    """The start and stop indices, as two rows, of a mask that was sampled every `steps` voxels."""
    box = compute_bounding_box(samples, margin)
    return np.array([[side.start for side in box], [side.stop for side in box]]) * steps


def _locate_core(head: Mask, tissue: Mask, spacing: NDArray[np.float64]) -> Mask:
    points = np.argwhere(head) * spacing
    vertex = np.percentile(points[:, 2], 99.9)
    cranium = points[points[:, 2] > vertex - CRANIUM_HEIGHT_MM, :2]
    low, high = np.percentile(cranium, [0.5, 99.5], axis=0)
    width, length = np.maximum(high - low, 1)
    centre = [*(low + high) / 2, vertex - CORE_DEPTH * width]
    radii = CORE_RADII * [width, length, width]
    core = np.zeros_like(head)
    core[tissue] = np.linalg.norm((np.argwhere(tissue) * spacing - centre) / radii, axis=1) < 1
    return core
