"""Rigid registration between two scans of one head, in any contrasts.

A transform is a 4x4 matrix that maps RAS points in mm from the fixed scan to the moving scan. That
is the direction that resampling onto the fixed scan needs, and ITK's convention.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from numpy.typing import NDArray
from scipy import ndimage

from catch_mri.core.volume import Affine, Mask, Volume, Voxels
from catch_mri.io.itk import FLIP_LPS_RAS, to_itk_image

MAX_SPACING_MM = 2.0
MIN_GRID_SIDE = 64  # a small field of view is sampled more finely, to keep this many voxels
HEAD_THRESHOLD = 0.12  # in unit intensities
CRANIUM_HEIGHT_MM = 130.0  # below this, the jaw and neck move independently of the brain
INITIAL_PITCH_DEGREES = (0, -25, 25)
BLOCK_SIDE, PROBE_SHIFT, INTERIOR_MARGIN = 12, 2, 4  # in voxels, for `measure_agreement`
BIAS_SIGMA = 4.0  # voxels
MIN_AGREEMENT = 0.6


@dataclass(frozen=True, slots=True)
class PyramidLevel:
    shrink_factor: int
    margin: int  # voxels around the cranium that are sampled too; negative erodes it
    sample_count: int
    initial_step: float  # in voxels of this level
    final_step: float
    max_iterations: int


# The outline finds the head. It is left out afterwards, since two skull-stripped scans share the
# outline of one brain mask even where their anatomy is misaligned.
COARSE_LEVEL = PyramidLevel(3, 6, 5_000, 0.7, 0.03, 60)
FINE_LEVELS = (
    PyramidLevel(2, -3, 20_000, 0.4, 0.01, 50),
    PyramidLevel(1, -3, 80_000, 0.25, 0.005, 35),
)


@dataclass(frozen=True, slots=True)
class Head:
    """A scan as registration sees it: isotropic, in RAS order and in unit intensities."""

    volume: Volume
    cranium: Mask

    @property
    def points(self) -> NDArray[np.float64]:
        return apply_affine(self.volume.affine, np.argwhere(self.cranium))

    @property
    def centre(self) -> NDArray[np.float64]:
        """The centroid of the top 80 mm, which depends little on the field of view."""
        points = self.points
        return points[points[:, 2] > np.percentile(points[:, 2], 99.5) - 80].mean(axis=0)

    def mirror(self) -> "Head":
        """The head with left and right swapped."""
        return Head(Volume(self.volume.voxels[::-1].copy(), self.volume.affine), self.cranium[::-1])


def extract_head(scan: Volume) -> Head:
    orientation = io_orientation(scan.affine)
    voxels = apply_orientation(scan.voxels, orientation)
    affine = scan.affine @ inv_ornt_aff(orientation, scan.voxels.shape)
    spacing = voxel_sizes(affine)
    steps = min(MAX_SPACING_MM, (spacing * voxels.shape).max() / MIN_GRID_SIDE) / spacing
    volume = _subsample_volume(Volume(_normalise_intensities(voxels), affine), steps)

    tissue = ndimage.gaussian_filter(volume.voxels, 1.5) > HEAD_THRESHOLD
    tissue = np.dstack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(tissue, 2, 0)])
    labels, _ = ndimage.label(tissue)
    cranium = labels == np.bincount(labels[tissue], minlength=1).argmax()
    heights = apply_affine(volume.affine, np.argwhere(cranium))[:, 2]
    cranium[cranium.copy()] = heights > np.percentile(heights, 99.9) - CRANIUM_HEIGHT_MM
    return Head(volume, cranium)


def register_heads(fixed: Head, moving: Head) -> Affine:
    """Maximise mutual information. Check the result with `measure_agreement`: it may be wrong."""
    centre, offset = (
        apply_affine(FLIP_LPS_RAS, vector).tolist()
        for vector in (fixed.centre, moving.centre - fixed.centre)
    )
    starts = [sitk.Euler3DTransform(centre)]  # the headers' alignment
    starts += [
        sitk.Euler3DTransform(centre, np.radians(pitch), 0, 0, offset)
        for pitch in INITIAL_PITCH_DEGREES
    ]
    best = max(
        _optimise_transforms(fixed, moving, starts, COARSE_LEVEL),
        key=lambda transform: measure_agreement(fixed, moving, convert_to_matrix(transform)),
    )
    fixed, moving = _remove_bias_field(fixed), _remove_bias_field(moving)
    for level in FINE_LEVELS:
        (best,) = _optimise_transforms(fixed, moving, [best], level)
    return convert_to_matrix(best)


def measure_agreement(fixed: Head, moving: Head, transform: Affine) -> float:
    """The fraction of the head whose edges match better as transformed than shifted by 4 mm.

    Each block compares gradient directions regardless of sign, so the contrasts do not matter.
    Unlike a similarity, the fraction is high only where the fine anatomy is the same.
    """
    to_moving = np.linalg.solve(moving.volume.affine, transform @ fixed.volume.affine)
    shape = fixed.cranium.shape
    resampled, moving_cranium = (
        ndimage.affine_transform(array, to_moving, output_shape=shape, order=order, mode=mode)
        for array, order, mode in (
            (moving.volume.voxels, 1, "nearest"),
            (moving.cranium, 0, "constant"),
        )
    )
    interior = _grow_region(fixed.cranium & moving_cranium, -INTERIOR_MARGIN)
    points = np.argwhere(interior)
    if len(points) < 4 * BLOCK_SIDE**3:
        return 0.0
    blocks = np.ravel_multi_index(tuple((points // BLOCK_SIDE).T), shape)
    fixed_edges = _compute_edge_directions(fixed.volume.voxels, interior)[:, interior]
    moving_edges = _compute_edge_directions(resampled, interior)

    def score_blocks(shift: NDArray[np.int_] | int) -> NDArray[np.float64]:
        """The weighted mean of the squared cosine between the gradients."""
        edges = moving_edges[:, *(points + shift).T]
        weights = np.bincount(blocks, (fixed_edges**2).sum(axis=0) * (edges**2).sum(axis=0))
        return np.bincount(blocks, (fixed_edges * edges).sum(axis=0) ** 2) / (weights + 1e-9)

    shifts = PROBE_SHIFT * np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
    is_peak = score_blocks(0) > np.max([score_blocks(shift) for shift in shifts], axis=0)
    return float(np.average(is_peak, weights=np.bincount(blocks)))


def measure_displacement(head: Head, transform: Affine) -> float:
    """The RMS distance in mm by which `transform` moves the cranium."""
    points = head.points
    return float(np.sqrt(((apply_affine(transform, points) - points) ** 2).sum(axis=1).mean()))


def convert_to_matrix(transform: sitk.Transform) -> Affine:
    """The RAS matrix of any linear ITK transform, which acts on LPS points."""
    origin, *axes = (np.array(transform.TransformPoint(p)) for p in np.eye(4, 3, -1).tolist())
    return FLIP_LPS_RAS @ from_matvec((np.array(axes) - origin).T, origin) @ FLIP_LPS_RAS


def _optimise_transforms(
    fixed: Head, moving: Head, starts: list[sitk.Euler3DTransform], level: PyramidLevel
) -> list[sitk.Euler3DTransform]:
    factor = level.shrink_factor
    volumes = [_subsample_volume(head.volume, np.full(3, factor)) for head in (fixed, moving)]
    region = _grow_region(fixed.cranium, level.margin)[::factor, ::factor, ::factor]
    spacing = voxel_sizes(volumes[0].affine)[0]
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # the order of a threaded sum would change the result
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(to_itk_image(region.astype(np.uint8), volumes[0].affine))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(
        min(level.sample_count / max(int(region.sum()), 1), 1.0), seed=1
    )
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        level.initial_step * spacing, level.final_step * spacing, level.max_iterations, 0.6, 1e-9
    )
    # A rotation by 1 radian moves the points by about the head's radius.
    method.SetOptimizerScales([fixed.points.var(axis=0).sum()] * 3 + [1.0] * 3)
    images = [to_itk_image(volume.voxels, volume.affine) for volume in volumes]
    results = []
    for start in starts:
        transform = sitk.Euler3DTransform(start)
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(*images)
        except RuntimeError:  # the scans do not overlap from this start, so it stays as it is
            transform = start
        results.append(transform)
    return results


def _normalise_intensities(voxels: Voxels) -> Voxels:
    sample = voxels[::3, ::3, ::3]
    sample = sample[np.isfinite(sample)]
    # The minimum may be a padding value far below the air, so it does not set the range.
    low, high = np.percentile(sample[sample > sample.min(initial=np.inf)], [0.1, 99.5])
    low = max(sample.min(), low - 0.25 * (high - low), min(low, 0))
    return np.nan_to_num((voxels - low) / (high - low)).clip(0, 1).astype(np.float32)


def _remove_bias_field(head: Head) -> Head:
    """Divide by the local mean, since mutual information would align the scans' bias fields."""
    voxels, cranium = head.volume.voxels, head.cranium.astype(np.float32)
    total, weight = (ndimage.gaussian_filter(a, BIAS_SIGMA) for a in (voxels * cranium, cranium))
    flattened = (voxels * (weight + 1e-3) / (total + 1e-3)).clip(0, 2.5)
    return Head(Volume(flattened, head.volume.affine), head.cranium)


def _subsample_volume(volume: Volume, steps: NDArray) -> Volume:
    """Sample every `steps` voxels along each axis, with a triangular anti-aliasing kernel."""
    voxels = volume.voxels
    for axis in np.argsort(-steps):
        size, step = voxels.shape[axis], steps[axis]
        distances = np.abs(np.arange(0, size - 0.99, step)[:, None] - np.arange(size))
        weights = (1 - distances / max(step, 1)).clip(0).astype(np.float32)
        weights /= weights.sum(axis=1, keepdims=True)
        voxels = np.moveaxis(np.tensordot(weights, voxels, (1, axis)), 0, axis)
    return Volume(voxels, volume.affine @ np.diag([*steps, 1]))


def _grow_region(region: Mask, margin: int) -> Mask:
    extremum_filter = ndimage.maximum_filter if margin > 0 else ndimage.minimum_filter
    return extremum_filter(region, 2 * abs(margin) + 1, mode="constant")


def _compute_edge_directions(voxels: Voxels, region: Mask) -> Voxels:
    """The gradient, scaled to about unit length at edges and to less elsewhere."""
    gradient = np.stack(np.gradient(ndimage.gaussian_filter(voxels, 0.7)))
    norm = np.linalg.norm(gradient, axis=0)
    return gradient / np.hypot(norm, np.median(norm[region]) + 1e-9)
