"""From mask files to a lesion in world space, and from there to the voxels of a scan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray

from catch_mri.core.errors import InputError
from catch_mri.core.options import MaskOptions
from catch_mri.core.volume import Affine, Mask, compute_bounding_box, compute_voxel_volume_ml
from catch_mri.inputs import thresholding, validation
from catch_mri.inputs.morphology import dilate_mask
from catch_mri.inputs.placement import place_mask
from catch_mri.inputs.resampling import compute_outside_fraction, crop_mask, resample_mask
from catch_mri.inputs.slice_gaps import close_slice_gaps
from catch_mri.io.headers import format_shape
from catch_mri.io.images import Image, ImageSource, read_frames

MaskInput = ImageSource | NDArray[Any]
Masks = MaskInput | Sequence[MaskInput]

MAX_POINT_COUNT = 20_000  # of a lesion's voxels, for measuring offsets and overlap


@dataclass(frozen=True, slots=True)
class Region:
    """The lesion of one mask file, at that file's resolution and cropped to its bounding box."""

    name: str
    voxels: Mask
    affine: Affine


@dataclass(frozen=True, slots=True)
class Lesion:
    """The union of regions in one world space. It has no region if every mask is empty."""

    regions: tuple[Region, ...]
    sources: tuple[Image, ...]  # the mask files as given; the first frame of a 4D file
    rules: tuple[str, ...]  # how each was binarised
    warnings: tuple[str, ...]

    @property
    def name(self) -> str:
        return ", ".join(source.name for source in self.sources)

    @property
    def rule(self) -> str:
        return " or ".join(dict.fromkeys(self.rules))

    def apply_transform(self, matrix: Affine) -> "Lesion":
        """Move the lesion by a 4x4 matrix that maps RAS points in mm. Nothing is resampled."""
        regions = tuple(replace(region, affine=matrix @ region.affine) for region in self.regions)
        return replace(self, regions=regions)


def merge_lesions(lesions: Iterable[Lesion]) -> Lesion:
    """The union of lesions that are in one world space."""
    regions: list[Region] = []
    sources: list[Image] = []
    rules: list[str] = []
    warnings: list[str] = []
    for lesion in lesions:
        regions += lesion.regions
        sources += lesion.sources
        rules += lesion.rules
        warnings += lesion.warnings
    return Lesion(tuple(regions), tuple(sources), tuple(rules), tuple(dict.fromkeys(warnings)))


def read_lesion(masks: Masks, scan: Image, options: MaskOptions, *, is_mri: bool = True) -> Lesion:
    """Read masks that were drawn on `scan`, and place their union in its world space.

    With `is_mri` false, `scan` is only a grid, such as a label volume, and its values are not read.
    """
    sources = list(masks) if isinstance(masks, list | tuple) else [masks]
    lesions, labels = [], set[int]()
    for index, source in enumerate(sources, start=1):
        frames = _read_mask(source, "the mask" if len(sources) == 1 else f"mask {index}", scan)
        if is_mri:
            validation.check_argument_order(scan, frames[0])
        selection = thresholding.select_lesion(frames, options)
        labels |= selection.labels
        lesions.append(_place_selection(selection, frames[0], scan, options, is_mri=is_mri))
    lesion = merge_lesions(lesions)
    label_warnings = thresholding.check_labels(labels, lesion.name, options)
    return replace(lesion, warnings=lesion.warnings + label_warnings)


def rasterize_lesion(lesion: Lesion, scan: Image) -> tuple[Mask, tuple[str, ...]]:
    """The lesion on the grid of `scan`, and a warning for each region that extends beyond it."""
    masks, warnings = [], []
    for region in lesion.regions:
        arguments = (region.voxels, region.affine, scan.affine, scan.shape)
        masks.append(resample_mask(*arguments))
        if fraction := compute_outside_fraction(*arguments):
            warnings.append(
                f"{100 * fraction:.3g}% of {region.name} lies outside the field of view of "
                f"{scan.name}."
            )
    mask = reduce(np.logical_or, masks) if masks else np.zeros(scan.shape, bool, order="F")
    return mask, tuple(warnings)


def find_lesion(masks: Masks, target: Image, options: MaskOptions) -> tuple[Mask, tuple[str, ...]]:
    """The dilated lesion on the grid of `target`, which need not be a scan, and the warnings."""
    lesion = read_lesion(masks, target, options, is_mri=False)
    mask, warnings = rasterize_lesion(lesion, target)
    return dilate_mask(mask, target.affine, options), lesion.warnings + warnings


def describe_mask_rule(options: MaskOptions, lesion: Lesion | None = None) -> str:
    """Every mask option that changes a result, with the threshold applied to `lesion` if given."""
    parts = [
        lesion.rule if lesion else thresholding.describe_requested_rule(options),
        options.mask_alignment and f"aligned by {options.mask_alignment}",
        options.keep_slice_gaps and "slice gaps kept",
        options.dilate and f"dilated by {options.dilate}",
        options.dilate_mm and f"dilated by {options.dilate_mm:g} mm",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _read_mask(source: Any, name: str, scan: Image) -> tuple[Image, ...]:
    if not isinstance(source, np.ndarray):
        return read_frames(source, name)
    # An array has the axis order in which the caller sees the scan: z, y, x in SimpleITK.
    expected_shape = scan.shape[::-1] if scan.is_simpleitk else scan.shape
    if source.ndim == 4 and source.shape[0 if scan.is_simpleitk else -1] == 1:
        source = source[0] if scan.is_simpleitk else source[..., 0]
    if source.shape != expected_shape or source.dtype.kind not in "buif":
        raise InputError(
            f"An array as {name} must be boolean or real and have the shape of {scan.name}, "
            f"{format_shape(expected_shape)}; it is {source.dtype} of {format_shape(source.shape)}."
        )
    values = source.T if scan.is_simpleitk else source
    values = values.astype(np.uint8 if values.dtype == bool else np.float32)
    return (replace(scan.with_values(values), name=name),)


def _place_selection(
    selection: thresholding.Selection,
    mask: Image,
    scan: Image,
    options: MaskOptions,
    *,
    is_mri: bool,
) -> Lesion:
    if not selection.voxels.any():
        return Lesion((), (mask,), (selection.rule,), (f"{mask.name} is empty.",))
    points = _sample_points(selection.voxels)
    placement = place_mask(mask, scan, points, options.mask_alignment)
    voxels, affine = crop_mask(selection.voxels, placement.affine)
    if compute_outside_fraction(voxels, affine, scan.affine, scan.shape) == 1:
        raise InputError(
            f"{mask.name} lies entirely outside the field of view of {scan.name}. If it was drawn "
            "on another scan, give that scan as --mask-on."
        )
    if is_mri and not options.allow_atypical_scan:
        validation.check_overlap(scan, mask.name, points, placement)
    warnings = selection.warnings + placement.warnings
    closed = voxels if options.keep_slice_gaps else close_slice_gaps(voxels, voxel_sizes(affine))
    if added_count := np.count_nonzero(closed) - np.count_nonzero(voxels):
        warnings += (
            f"{mask.name} was drawn on every nth slice. Interpolating the slices between added "
            f"{added_count * compute_voxel_volume_ml(affine):.3g} ml (see --keep-slice-gaps).",
        )
    return Lesion((Region(mask.name, closed, affine),), (mask,), (selection.rule,), warnings)


def _sample_points(mask: Mask) -> NDArray[np.float64]:
    """The coordinates of evenly chosen voxels of a non-empty mask."""
    box = compute_bounding_box(mask)
    points = np.argwhere(mask[box])
    points = points[:: len(points) // MAX_POINT_COUNT + 1] + [side.start for side in box]
    return points.astype(np.float64)
