"""A scan's own intensity units to and from the model's, where background is 0 and tissue near 1."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from catch_mri.core.config import Encoding
from catch_mri.core.errors import InputError
from catch_mri.core.volume import Mask, Voxels

ROBUST_CLIP_MAX = 2.5  # headroom above the 97th percentile for vessels and fat
SAMPLE_VOXEL_COUNT = 300_000
BACKGROUND_LEVEL = 0.1  # unit values below this are not tissue
EMPTY_LEVEL = 0.04  # and below this, a flat background is drawn exactly
MIN_FOREGROUND_LEVEL = 1.25 * EMPTY_LEVEL  # the darkest value of a fill inside the brain
MAX_BLENDED_PADDING = -100  # scanners pad with -1000 or less; z-scores stay above this
MIN_FLAT_FRACTION = 0.1  # of all voxels, for one value to count as a flat background


@dataclass(frozen=True, slots=True)
class IntensityScale:
    """`low` becomes 0 and `high` becomes 1; unit values are clipped to [0, `clip_max`]."""

    low: float
    high: float
    clip_max: float
    # The value of a flat background. NaN stands for infinity too; in z-scores it is mid-grey.
    background_value: float | None = None
    padding_value: float | None = None  # outside the field of view, such as -3024

    def to_unit(self, voxels: Voxels) -> Voxels:
        """Voxels that are not finite, and not the background, come out as NaN."""
        unit = np.subtract(voxels, self.low, dtype=voxels.dtype)
        unit /= self.high - self.low
        unit[np.isinf(unit)] = np.nan
        for value in {self.background_value, self.padding_value}:
            if value is not None and value != self.low:
                unit[~np.isfinite(voxels) if np.isnan(value) else voxels == value] = 0
        return np.clip(unit, 0, self.clip_max, out=unit).astype(np.float32, copy=False)

    def from_unit(self, unit: Voxels) -> Voxels:
        voxels = self.low + unit.astype(np.float64) * (self.high - self.low)
        if self.background_value is not None and np.isfinite(self.background_value):
            voxels[unit < EMPTY_LEVEL] = self.background_value
        return voxels


def measure_scale(voxels: Voxels, mask: Mask, encoding: Encoding) -> IntensityScale:
    """The scale of a whole scan. Nothing in `mask` counts."""
    if encoding.scale == "max":
        visible = ~mask & np.isfinite(voxels)
        scale = IntensityScale(0.0, float(voxels.max(where=visible, initial=0)), clip_max=1.0)
    else:
        scale = _measure_robust_scale(voxels, mask)
    if not scale.high > scale.low:
        raise InputError("No tissue is visible outside the mask.")
    return scale


def estimate_foreground(voxels: Voxels, mask: Mask) -> Mask:
    """The voxels above the background, by the scale of those outside `mask`."""
    scale = _measure_robust_scale(voxels, mask)
    if not scale.high > scale.low:
        return np.zeros(voxels.shape, bool)
    return scale.to_unit(voxels) > BACKGROUND_LEVEL


def _measure_robust_scale(voxels: Voxels, mask: Mask) -> IntensityScale:
    stride = max(round((voxels.size / SAMPLE_VOXEL_COUNT) ** (1 / 3)), 1)
    sparse, corners = np.s_[::stride, ::stride, ::stride], np.ix_(*[[0, -1]] * 3)
    sample, corner_values = voxels[sparse].astype(np.float64), voxels[corners][~mask[corners]]
    is_visible = np.isfinite(sample) & ~mask[sparse]
    values = sample[is_visible]
    if padding := _find_padding(sample, is_visible):
        scale = _measure_unpadded_scale(*map(padding.remove_from, (values, corner_values)))
        if scale.background_value == padding.air_level and np.mean(values == scale.low) < 0.01:
            return replace(scale, background_value=padding.value)  # it is the only background
        return replace(scale, padding_value=padding.value)
    scale = _measure_unpadded_scale(values, corner_values)
    if values.size < (1 - MIN_FLAT_FRACTION) * np.count_nonzero(~mask[sparse]):
        if scale.background_value is None:
            return _measure_unpadded_scale(values, np.array([np.nan]))
        return replace(scale, padding_value=np.nan)
    return scale


@dataclass(frozen=True, slots=True)
class _Padding:
    value: float
    air_level: float  # what the padding replaced

    def remove_from(self, values: Voxels) -> Voxels:
        """Resampling blends a negative padding into the voxels beside it."""
        is_padding = values < self.air_level if self.value < 0 else values == self.value
        return np.where(is_padding, self.air_level, values)


def _find_padding(sample: NDArray[np.float64], is_visible: Mask) -> _Padding | None:
    """An extreme, repeated value that lies far from the rest of the scan."""
    values = sample[is_visible]
    minimum, maximum = float(values.min(initial=0)), float(values.max(initial=0))
    for extreme in filter(None, (minimum, maximum)):
        # Far below the scan's range, a value that resampling has blended is padding too.
        is_far = extreme < min(-4 * maximum, MAX_BLENDED_PADDING) and maximum > 0
        is_padding = sample < extreme / 4 if is_far else sample == extreme
        if np.count_nonzero(is_padding & is_visible) <= 0.001 * values.size:
            continue
        # Leaving out the blended border also hides a dark surface, so the gap must then be wider.
        for width, min_gap in ((1, 1), (3, 3)):
            others = sample[is_visible & ~ndimage.maximum_filter(is_padding, width)]
            if padding := _measure_padding(extreme, others, min_gap):
                return padding
    return None


def _measure_padding(value: float, others: NDArray[np.float64], min_gap: float) -> _Padding | None:
    """None unless `value` is far from `others`: below them, by `min_gap` times their span."""
    if others.size == 0:
        return None
    darkest, brightest = np.percentile(others, [0.1, 99.9])
    span = brightest - min(darkest, 0)
    is_signed = darkest < -0.05 * span
    if not is_signed and value.is_integer() and value < -1:  # no normalised scan's background
        min_gap = 0.1
    if span == 0 or darkest - min_gap * span < value < brightest + 2 * span:
        return None
    return _Padding(value, float(np.float32(darkest)) if is_signed else 0.0)


def _measure_unpadded_scale(values: Voxels, corner_values: Voxels) -> IntensityScale:
    """From the background's level to the foreground's 97th percentile."""
    if values.size == 0:
        return IntensityScale(0.0, 0.0, ROBUST_CLIP_MAX)
    low, background = float(np.percentile(values, 0.1)), None
    corner = float(np.sort(corner_values)[corner_values.size // 2]) if corner_values.size else low
    others = values[values != corner]
    if not np.isfinite(corner):
        low, background = min(low, 0.0), np.nan
    elif 0 < others.size < (1 - MIN_FLAT_FRACTION) * values.size:
        darkest, first_decile, brightest = np.percentile(others, [0.1, 10, 99])
        low = background = corner
        if first_decile < corner:  # the background of a z-scored brain
            low, values = float(darkest - 0.1 * (brightest - darkest)), others

    above = values[values > low]
    if above.size == 0:
        return IntensityScale(low, low, ROBUST_CLIP_MAX)
    foreground = above[above >= low + BACKGROUND_LEVEL * (np.percentile(above, 99) - low)]
    return IntensityScale(low, float(np.percentile(foreground, 97)), ROBUST_CLIP_MAX, background)
