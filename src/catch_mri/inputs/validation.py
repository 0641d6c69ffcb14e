"""Refuse a scan that is no MRI of a human head, and a mask that cannot be its lesion."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import NDArray
from scipy import ndimage

from catch_mri.core.errors import InputError
from catch_mri.core.volume import Mask, Voxels, compute_voxel_volume_ml
from catch_mri.imaging.intensity import estimate_foreground
from catch_mri.inputs.morphology import dilate_by_voxels
from catch_mri.inputs.placement import Placement
from catch_mri.inputs.thresholding import MAX_LESION_ML
from catch_mri.io.images import Image

SAMPLES_PER_AXIS = 64  # at most; the checks read a strided sample of the scan
MAX_MASK_LEVELS, MIN_SCAN_LEVELS = 8, 33  # distinct values
MAX_TISSUE_FRACTION = 0.75
MAX_BACKGROUND_FRACTION = 0.5  # of a mask whose placement is assumed

# An adult brain measures about 135 x 170 x 120 mm.
MIN_HEAD_WIDTH_MM, MIN_HEAD_LENGTH_MM, MAX_HEAD_LENGTH_MM = 80, 120, 300
MIN_HEAD_HEIGHT_MM = 60  # along an axis where the field of view cuts one side off
# With fewer voxels across, at voxel sizes that are usual, an image is a patch or a phantom.
MIN_HEAD_VOXELS, MIN_PHANTOM_SPACING_MM = 64, 0.5

AIR_HU, BRAIN_HU, BONE_HU = -500, (-10, 70), 300  # upper limit, range, lower limit
CT_OFFSETS = (0, 1024)  # unsigned files store Hounsfield units plus 1024
OVERRIDE_HINT = "--allow-atypical-scan skips this check."


@dataclass(frozen=True, slots=True)
class ScanSample:
    voxels: Voxels
    strides: NDArray[np.intp]

    @classmethod
    def from_image(cls, image: Image) -> "ScanSample":
        strides = -(-np.array(image.shape) // SAMPLES_PER_AXIS)
        stored = image.stored[tuple(slice(None, None, stride) for stride in strides)]
        with np.errstate(over="ignore"):
            return cls((stored * image.slope + image.intercept).astype(np.float32), strides)

    def subsample(self, mask: Mask) -> Mask:
        return mask[tuple(slice(None, None, stride) for stride in self.strides)]

    def count_levels(self) -> int:
        return len(np.unique(self.voxels[::2, ::2]))

    def find_tissue(self) -> Mask:
        """The foreground, without the voxels that noise lifts above the background."""
        foreground = estimate_foreground(_denoise(self.voxels), np.zeros(self.voxels.shape, bool))
        return ndimage.uniform_filter(foreground.astype(np.float32), 3) > 0.4


def _denoise(voxels: Voxels) -> Voxels:
    """A median of three along each axis, which keeps a flat background's exact value."""
    for axis, size in enumerate(voxels.shape):
        before, after = (voxels.take(np.arange(size) + step, axis, mode="clip") for step in (-1, 1))
        voxels = np.fmax(np.fmin(before, after), np.fmin(np.fmax(before, after), voxels))
    return voxels


def check_scan(scan: Image) -> None:
    """Refuse a CT, and a head whose size contradicts the header's voxel size."""
    sample = ScanSample.from_image(scan)
    if any(_is_ct(sample.voxels - offset) for offset in CT_OFFSETS):
        raise InputError(
            f"{scan.name} holds Hounsfield units (air at -1000, brain near 30, bone above "
            f"{BONE_HU}), so it is a CT. The model fills MRI only. {OVERRIDE_HINT}"
        )
    # A mask in the scan's position gets the more useful message of `check_argument_order`.
    if sample.count_levels() > MAX_MASK_LEVELS:
        _check_head_size(scan, sample)


def _is_ct(voxels: Voxels) -> bool:
    """Air, bone, and soft tissue at the centre. A padded MRI can imitate only the first."""
    is_head = voxels > AIR_HU
    if not 0.05 < is_head.mean() < 0.95:
        return False
    points = np.argwhere(is_head)
    distances = np.linalg.norm((points - points.mean(axis=0)) / (points.std(axis=0) + 1e-6), axis=1)
    values = voxels[is_head]
    low, high = np.percentile(values[distances <= np.percentile(distances, 10)], [25, 75])
    return bool(BRAIN_HU[0] < low <= high < BRAIN_HU[1] and np.mean(values > BONE_HU) > 0.01)


def _check_head_size(scan: Image, sample: ScanSample) -> None:
    tissue = sample.find_tissue()
    if not tissue.any():
        return
    spacing = voxel_sizes(scan.affine)
    counts, end_counts = np.transpose([_measure_extent(tissue, axis) for axis in range(3)])
    counts = counts * sample.strides
    if counts.max() < MIN_HEAD_VOXELS and spacing.max() >= MIN_PHANTOM_SPACING_MM:
        return
    extents = counts * spacing
    complete = extents[end_counts == 2]
    if len(complete) < 2:  # a crop, whose extent says nothing about the head
        return
    if (
        complete.min() < MIN_HEAD_WIDTH_MM
        or not MIN_HEAD_LENGTH_MM <= complete.max() <= MAX_HEAD_LENGTH_MM
        or (extents[end_counts == 1] < MIN_HEAD_HEIGHT_MM).any()
    ):
        raise InputError(
            f"The head in {scan.name} measures {'x'.join(f'{size:.0f}' for size in extents)} mm "
            f"with the header's voxel size of {'x'.join(f'{size:.3g}' for size in spacing)} mm, "
            "which is implausible for a human head. Correct the voxel size if it is wrong; the "
            f"model knows no other species. {OVERRIDE_HINT}"
        )


def _measure_extent(tissue: Mask, axis: int) -> tuple[int, int]:
    """The number of slices with tissue along `axis`, and how many ends of the head they show.

    Towards an end of the head the cross-section tapers; at a cut it stays large. A single end
    counts only if the widest section is in view too.
    """
    areas = np.count_nonzero(tissue, axis=tuple(other for other in range(3) if other != axis))
    occupied = np.flatnonzero(areas > 0.02 * areas.max())
    areas = areas[occupied[0] : occupied[-1] + 1]
    is_end = areas[[0, -1]] < 0.4 * areas.max()
    if is_end.sum() == 1 and (areas if is_end[0] else areas[::-1]).argmax() > 0.8 * len(areas):
        return len(areas), 0
    return len(areas), int(is_end.sum())


def check_argument_order(scan: Image, mask: Image) -> None:
    if (
        ScanSample.from_image(mask).count_levels() >= MIN_SCAN_LEVELS
        and ScanSample.from_image(scan).count_levels() <= MAX_MASK_LEVELS
    ):
        raise InputError(
            f"{scan.name} looks like a mask and {mask.name} like a scan. "
            "Are they swapped? The scan comes first."
        )


def check_overlap(
    scan: Image, mask_name: str, points: NDArray[np.float64], placement: Placement
) -> None:
    """Refuse a lesion that misses the head. `points` are its voxel coordinates in the mask file.

    The lesion's own intensity is no evidence: it is 0 in a voided scan, and often in a stripped
    one. So the head includes whatever its tissue encloses or touches.
    """
    sample = ScanSample.from_image(scan)
    tissue = sample.find_tissue()
    if not tissue.any():
        raise InputError(f"{scan.name} shows no tissue: all of it is background.")
    enclosing_axis_count = sum(
        np.logical_or.accumulate(tissue, axis)
        & np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
        for axis in range(3)
    )
    head = dilate_by_voxels(np.asarray(enclosing_axis_count) >= 2, 1)
    positions = apply_affine(np.linalg.solve(scan.affine, placement.affine), points)
    is_in_view = ((positions >= -0.5) & (positions < np.subtract(scan.shape, 0.5))).all(axis=1)
    indices = np.rint(positions / sample.strides).clip(0, np.subtract(head.shape, 1)).astype(int)
    background_fraction = 1 - np.mean(is_in_view & head[tuple(indices.T)])
    if background_fraction == 1:
        raise InputError(
            f"{mask_name} lies entirely in the background of {scan.name}, outside the head. If it "
            f"was drawn on another scan, give that scan as --mask-on. {OVERRIDE_HINT}"
        )
    if placement.is_assumed and background_fraction > MAX_BACKGROUND_FRACTION:
        raise InputError(
            f"{background_fraction:.0%} of {mask_name} falls outside the head in {scan.name}, and "
            "the headers do not confirm that they are aligned. Give --mask-on with the scan that "
            "it was drawn on, or confirm the placement with --mask-alignment."
        )


def check_coverage(scan: Image, mask_name: str, mask: Mask) -> None:
    """Refuse a mask that leaves too little of the brain."""
    sample = ScanSample.from_image(scan)
    sampled_hole = sample.subsample(mask)
    if (~sampled_hole & np.isfinite(sample.voxels)).any():
        tissue = estimate_foreground(sample.voxels, sampled_hole)
        covered_count = np.count_nonzero(tissue & sampled_hole)
        covered_ml = covered_count * sample.strides.prod() * compute_voxel_volume_ml(scan.affine)
        if covered_count < MAX_TISSUE_FRACTION * tissue.sum() and covered_ml <= MAX_LESION_ML:
            return
    raise InputError(
        f"{mask_name} covers most of the brain in {scan.name}. Is it a brain mask, inverted, or "
        "swapped with the scan? If it is a label map, select the lesion with --label."
    )
