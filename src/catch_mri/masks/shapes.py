"""The weighted mixture's shapes: real tumours, blobs and ellipsoids, not yet placed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from catch_mri.core.volume import Mask
from catch_mri.masks.bank import MIN_VOLUME, Component
from catch_mri.masks.morphology import crop_to_bounding_box, extract_filled_components, is_connected

Family = Literal["tumour", "blob", "ellipsoid", "supplied"]

FAMILY_PROBABILITIES: dict[Family, float] = {"tumour": 0.80, "blob": 0.15, "ellipsoid": 0.05}
MAX_VOLUME = 225_070
VOLUME_TOLERANCE = 0.2
MAX_SHAPES = 128
SHAPES_PER_VOLUME = 8


@dataclass(frozen=True, slots=True)
class Shape:
    mask: Mask  # cropped to its bounding box
    family: Family


def draw_shapes(bank: Sequence[Component], rng: np.random.Generator) -> Iterator[Shape]:
    """Draw a family once, then yield the acceptable ones among 128 of its shapes.

    The target volume is redrawn every `SHAPES_PER_VOLUME` shapes, since it may not fit the case.
    Without usable tumours in `bank`, the family is a blob or an ellipsoid.
    """
    volumes = [
        component.volume for component in bank if MIN_VOLUME <= component.volume <= MAX_VOLUME
    ]
    families = [family for family in FAMILY_PROBABILITIES if volumes or family != "tumour"]
    probabilities = np.array([FAMILY_PROBABILITIES[family] for family in families])
    family = families[rng.choice(len(families), p=probabilities / probabilities.sum())]
    for _ in range(MAX_SHAPES // SHAPES_PER_VOLUME):
        volume = rng.choice(volumes) if volumes else draw_log_uniform(MIN_VOLUME, MAX_VOLUME, rng)
        yield from _draw_shapes_of_volume(int(volume), family, bank, rng)


def _draw_shapes_of_volume(
    volume: int, family: Family, bank: Sequence[Component], rng: np.random.Generator
) -> Iterator[Shape]:
    min_volume = max((1 - VOLUME_TOLERANCE) * volume, MIN_VOLUME)
    max_volume = min((1 + VOLUME_TOLERANCE) * volume, MAX_VOLUME)
    candidates = [
        component
        for component in bank
        if abs(component.volume - volume) <= VOLUME_TOLERANCE * volume
    ]
    for _ in range(SHAPES_PER_VOLUME):
        if family == "tumour":
            mask = candidates[rng.integers(len(candidates))].shape
        else:
            mask = draw_blob(volume, rng) if family == "blob" else draw_ellipsoid(volume, rng)
        mask = transform_mask(flip_randomly(mask, rng), _draw_linear_transform(rng))
        if min_volume <= np.count_nonzero(mask) <= max_volume and is_connected(mask):
            yield Shape(mask, family)


def draw_ellipsoid(volume: int, rng: np.random.Generator) -> Mask:
    return _compute_ellipsoidal_radius(volume, _draw_axis_factors(0.55, 1.8, rng), extent=1) <= 1


def draw_blob(volume: int, rng: np.random.Generator) -> Mask:
    """Draw an ellipsoid whose surface is displaced by smooth noise."""
    sigma, irregularity = rng.uniform(1.5, 3.5), rng.uniform(0.18, 0.38)
    factors = _draw_axis_factors(0.65, 1.55, rng)
    radius = _compute_ellipsoidal_radius(volume, factors, extent=1 + 1.5 * irregularity)
    noise = ndimage.gaussian_filter(rng.standard_normal(radius.shape, np.float32), sigma)
    level = radius - irregularity * (noise - noise.mean()) / noise.std()
    return crop_to_bounding_box(
        extract_filled_components(level < np.partition(level, volume, axis=None)[volume])
    )


def flip_randomly(mask: Mask, rng: np.random.Generator) -> Mask:
    return np.flip(mask, tuple(np.flatnonzero(rng.random(3) < 0.5)))


def transform_mask(mask: Mask, matrix: NDArray[np.float64]) -> Mask:
    """Apply a linear map to a non-empty mask, by nearest neighbour, and crop the result."""
    extent = _find_row_endpoints(mask) @ matrix.T
    start = np.floor(extent.min(axis=0) - 1)
    size = np.ceil(extent.max(axis=0) + 2 - start).astype(int)
    inverse = np.linalg.inv(matrix)
    # The padding keeps the outer half of the edge voxels, which SciPy would cut off.
    transformed = ndimage.affine_transform(
        np.pad(mask, 1), inverse, inverse @ start + 1, size, order=0
    )
    return crop_to_bounding_box(transformed)


def _find_row_endpoints(mask: Mask) -> NDArray[np.intp]:
    """Return the first and last voxel of each row, which have the mask's convex hull."""
    i, j = np.nonzero(mask.any(axis=2))
    rows = mask[i, j]
    first, last = rows.argmax(axis=1), mask.shape[2] - 1 - rows[:, ::-1].argmax(axis=1)
    return np.concatenate([np.column_stack([i, j, first]), np.column_stack([i, j, last])])


def _draw_linear_transform(rng: np.random.Generator) -> NDArray[np.float64]:
    rotation = Rotation.from_euler("xyz", rng.uniform(-np.pi, np.pi, 3)).as_matrix()
    scales = rng.uniform(0.9, 1.1, 3) if rng.random() < 0.2 else np.ones(3)
    return np.diag(scales) @ rotation


def _compute_ellipsoidal_radius(
    volume: int, factors: NDArray[np.float64], extent: float
) -> NDArray[np.float32]:
    """Return a field that is 1 on the ellipsoid's surface, on a grid that reaches `extent`."""
    radii = factors * np.cbrt(volume / (4 / 3 * np.pi * factors.prod()))
    half_widths = np.ceil(extent * radii)
    axes = [
        np.arange(-half_width, half_width + 1) / r
        for half_width, r in zip(half_widths, radii, strict=True)
    ]
    x, y, z = np.ix_(*(axis.astype(np.float32) for axis in axes))
    return np.sqrt(x**2 + y**2 + z**2)


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_axis_factors(low: float, high: float, rng: np.random.Generator) -> NDArray[np.float64]:
    return np.array([draw_log_uniform(low, high, rng) for _ in range(3)])
