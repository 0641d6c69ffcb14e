"""Decide which values of a mask file are lesion: binary masks, label maps and soft masks."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from catch_mri.core.errors import InputError
from catch_mri.core.options import MaskOptions
from catch_mri.core.volume import Mask, compute_bounding_box, compute_voxel_volume_ml
from catch_mri.io.images import Image

DEFAULT_THRESHOLD = 0.5
ZERO_TOLERANCE = 1e-6  # interpolation leaves such values where a mask was zero
MAX_PROBABILITY = 1.5  # spline interpolation overshoots 1
PROBABILITY_FLOOR, SCALED_FLOOR = 0.1, 0.02  # of full scale; a network's background lies below
MIN_INTEGER_SCALE = 10  # integers below this are labels, however they are arranged
MIN_ATLAS_LABEL_COUNT = 10
MAX_LESION_ML = 900  # more than a hemisphere, less than a brain
MAX_ATLAS_ML = 500  # a larger map of many labels is a segmentation of the brain


@dataclass(frozen=True, slots=True)
class Selection:
    voxels: Mask  # on the grid of the mask file
    rule: str  # as applied, such as "mask > 127.5"
    warnings: tuple[str, ...] = ()
    labels: frozenset[int] = frozenset()  # all that the file holds, if `options.label` is set


def describe_requested_rule(options: MaskOptions) -> str:
    """The rule for any mask file. The default differs from a `threshold` of 0.5."""
    if options.label is None and options.threshold is None:
        return f"mask > {DEFAULT_THRESHOLD} (or half the maximum of a soft mask on another scale)"
    return _describe_rule(options)


def _describe_rule(options: MaskOptions) -> str:
    if options.label is not None:
        return "label " + ", ".join(map(str, _list_labels(options)))
    return f"mask > {DEFAULT_THRESHOLD if options.threshold is None else options.threshold}"


def select_lesion(frames: Sequence[Image], options: MaskOptions) -> Selection:
    """The union of the lesions in the frames of one mask file. It is empty only for all zeros."""
    selection = reduce(_merge_selections, (_select_frame(frame, options) for frame in frames))
    if not selection.voxels.any():
        for frame in frames:
            _check_is_blank(frame, options)
    if (
        options.label is None
        and options.threshold is None
        and any(map(_has_negative_label, frames))
    ):
        warning = f"{frames[0].name} has negative labels, which were not taken as lesion."
        return replace(selection, warnings=(*selection.warnings, warning))
    return selection


def _has_negative_label(mask: Image) -> bool:
    """A label above 127 wraps around in int8. A negative value in a corner is a background."""
    if mask.stored.dtype.kind != "i" or mask.is_scaled:
        return False
    return bool(mask.stored.min() < min(mask.stored[0, 0, 0], 0))


def _merge_selections(first: Selection, second: Selection) -> Selection:
    return Selection(
        first.voxels | second.voxels,
        second.rule if second.warnings else first.rule,
        tuple(dict.fromkeys(first.warnings + second.warnings)),
        first.labels | second.labels,
    )


def _get_zero_tolerance(mask: Image) -> float:
    """A scaled integer file may store 0 inexactly, by up to half a quantisation step."""
    return max(ZERO_TOLERANCE, abs(mask.slope) / 2 if mask.is_scaled else 0)


def _select_frame(mask: Image, options: MaskOptions) -> Selection:
    values, rule = mask.get_values(), _describe_rule(options)
    tolerance = _get_zero_tolerance(mask)
    if options.threshold is not None:
        threshold = tolerance if 0 <= options.threshold < tolerance else options.threshold
        return Selection(values > threshold, rule)
    is_float = values.dtype.kind == "f"
    voxels = values > tolerance if is_float else values > 0
    if not voxels.any():
        return Selection(voxels, rule)
    box = compute_bounding_box(voxels)
    is_positive, values = voxels[box].copy(order="K"), values[box]
    if options.label is not None:
        rounded = np.rint(values) if is_float else values
        voxels[box] &= np.isin(rounded, _list_labels(options))
        labels = np.unique(rounded[is_positive & np.isfinite(rounded)])
        return Selection(voxels, rule, labels=frozenset(map(int, labels[labels > 0])))
    threshold = _choose_threshold(mask, np.where(is_positive, values, 0))
    voxels[box] &= values > threshold
    rule = f"mask > {threshold:.4g}"
    if np.array_equal(voxels[box], is_positive):
        return Selection(voxels, rule)
    warning = f"{mask.name} is a soft mask: values above {threshold:.4g} were taken as lesion"
    return Selection(voxels, rule, (f"{warning} (see --threshold).",))


def _check_is_blank(mask: Image, options: MaskOptions) -> None:
    values = mask.get_values()
    if (nonzero := values[np.abs(values) > _get_zero_tolerance(mask)]).size:
        raise InputError(
            f"No voxel of {mask.name} satisfies '{_describe_rule(options)}': its values "
            f"run from {nonzero.min():.3g} to {nonzero.max():.3g}. Choose a --label or --threshold."
        )


def check_labels(present: Set[int], name: str, options: MaskOptions) -> tuple[str, ...]:
    """Return a warning that names the requested labels which are not `present`.

    That is an error if a present label was not requested, since it may be the intended one: BraTS,
    for example, renumbered the enhancing tumour from 4 to 3.
    """
    requested = set(_list_labels(options))
    if not present or not (missing := requested - present):
        return ()
    message = f"{name} has no label {_format_labels(missing)}; it has {_format_labels(present)}."
    if present - requested and not options.allow_missing_labels:
        raise InputError(f"{message} Correct --label, or give --allow-missing-labels.")
    return (message,)


def _list_labels(options: MaskOptions) -> tuple[int, ...]:
    return cast(tuple[int, ...], options.label or ())  # as `MaskOptions` converts it


def _format_labels(labels: Set[int]) -> str:
    return ", ".join(map(str, sorted(labels)[:12])) + (", ..." if len(labels) > 12 else "")


def _choose_threshold(mask: Image, values: NDArray[Any]) -> float:
    """Half the maximum for a soft mask on a scale above 1, and 0.5 for every other mask."""
    positive = values[(values > 0) & np.isfinite(values)]
    if not positive.size or positive.min() == (maximum := float(positive.max())):
        return DEFAULT_THRESHOLD
    if maximum <= MAX_PROBABILITY:
        _check_is_local(mask, positive > PROBABILITY_FLOOR)
        return DEFAULT_THRESHOLD
    # Values between 0 and the maximum: integers in a label map, even after interpolation.
    intermediate = positive[(positive >= 0.5) & (positive <= maximum - 0.5)]
    is_integer = np.abs(intermediate - np.rint(intermediate)) <= max(
        1e-3, _get_zero_tolerance(mask)
    )
    if maximum < MIN_INTEGER_SCALE and is_integer.sum() > 0.1 * is_integer.size:
        return DEFAULT_THRESHOLD
    if not _is_gradual(values, maximum):
        _check_is_no_atlas(mask, positive)
        return DEFAULT_THRESHOLD
    _check_is_local(mask, positive > SCALED_FLOOR * maximum)
    if is_integer.all() and not _rises_inward(values):
        raise InputError(
            f"{mask.name} holds values from {positive.min():g} to {maximum:g} that are neither "
            "labelled regions nor a soft mask. Select the lesion with --label or --threshold "
            "(--threshold 0 takes every value above 0)."
        )
    return maximum / 2


def _check_is_local(mask: Image, is_marked: Mask) -> None:
    """Half the maximum of a scan would select its fat and vessels, which pass for a lesion."""
    if np.count_nonzero(is_marked) * compute_voxel_volume_ml(mask.affine) > MAX_LESION_ML:
        raise InputError(
            f"{mask.name} has graded values throughout the head, as a scan does. Are the arguments "
            "swapped? If it is a mask, select the lesion with --label or --threshold."
        )


def _check_is_no_atlas(mask: Image, positive: NDArray[Any]) -> None:
    volume_ml = positive.size * compute_voxel_volume_ml(mask.affine)
    label_count = len(np.unique(np.rint(positive)))
    if label_count >= MIN_ATLAS_LABEL_COUNT and volume_ml > MAX_ATLAS_ML:
        raise InputError(
            f"{mask.name} is a label map of the brain, with {label_count} labels in "
            f"{volume_ml:.0f} ml. Select the lesion's labels with --label."
        )


def _is_gradual(values: NDArray[Any], maximum: float) -> bool:
    """Whether values change from voxel to voxel, or only ever in small steps.

    In a label map, neighbours are mostly equal, and a high label borders on the background.
    """
    padded, largest_step = np.pad(values, 1), 0.0
    for axis in range(3):
        rows = np.moveaxis(padded, axis, 0)
        lower, higher = np.minimum(rows[:-1], rows[1:]), np.maximum(rows[:-1], rows[1:])
        is_tail = (lower > 0) & (lower <= maximum / 2)
        if np.count_nonzero(is_tail & (lower != higher)) > 0.5 * np.count_nonzero(is_tail):
            return True
        largest_step = max(largest_step, float((higher - lower).max()))
    return largest_step <= maximum / 4


def _rises_inward(values: NDArray[Any]) -> bool:
    """Whether values grow from the boundary to the interior, as they do in a soft mask."""
    padded, rise_count, fall_count = np.pad(values, 1), 0, 0
    for axis in range(3):
        for direction in (1, -1):
            rows = np.moveaxis(padded, axis, 0)[::direction]
            is_boundary = (rows[:-2] == 0) & (rows[1:-1] > 0) & (rows[2:] > 0)
            boundary, interior = rows[1:-1][is_boundary], rows[2:][is_boundary]
            rise_count += int(np.count_nonzero(interior > boundary))
            fall_count += int(np.count_nonzero(interior < boundary))
    return rise_count > 3 * fall_count
