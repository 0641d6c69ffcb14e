"""Check one fill: is a lesion under the mask, and does the fill match its surroundings?"""

import hashlib
from collections.abc import Sequence

import numpy as np

from catch_mri.core.volume import Mask, Volume, compute_bounding_box
from catch_mri.inference.engine import Fill
from catch_mri.qc.brain import Brain
from catch_mri.qc.lesion_checks import check_lesions, compute_noise_band, sort_axes_by_spacing
from catch_mri.qc.mask_check import check_mask
from catch_mri.qc.results import Checks, Fault, LesionCheck

MAX_SCAN_NOISE = 0.08
NORMAL_MEDIAN_DEVIATION = 0.6745  # the median of |x| for a standard normal x
NOISE_SLICE_STEP = 8
FINGERPRINT_LENGTH = 16
FAULT_MESSAGES: dict[Fault, str] = {
    "bright": "The fill is brighter than its surroundings in {where}.",
    "dark": "The fill is darker than its surroundings in {where}.",
    "noisy": "The fill is noisier than its surroundings in {where}.",
    "smeared": "The fill is smeared, compared with the other hemisphere, in {where}.",
    "seam": "The intensity steps at the border of the fill in {where}.",
    "residual": "Lesion seems to remain outside the mask in {where}. Increase --dilate.",
}


def run_checks(
    volume: Volume,
    mask: Mask,
    fill: Fill,
    *,
    drawn_mask: Mask | None = None,
    prediction: Fill | None = None,
) -> Checks:
    """Check `fill` of `mask` in `volume`, the scan before filling. No argument is changed.

    `drawn_mask` is the mask before dilation, whose border follows the lesion more closely.
    `prediction` replaces `fill` as the healthy tissue against which the lesion is sought.
    """
    fingerprint = compute_fingerprint(mask, fill)
    if not mask.any():
        return Checks(fingerprint=fingerprint)
    brain = Brain.from_scan(volume, mask)
    box = compute_bounding_box(mask)
    if drawn_mask is None or not drawn_mask.any():
        drawn_mask = mask
    mask_check = check_mask(volume.voxels, drawn_mask, prediction or fill, brain)
    # A mean is smooth by construction, and so is a fill that no network made.
    is_sampled = fill.mean is not None and not np.array_equal(
        fill.mean[box][mask[box]], fill.voxels[box][mask[box]]
    )
    observed, filled, oriented_mask = map(brain.orient, (volume.voxels, fill.voxels, mask))
    lesions = check_lesions(observed, filled, oriented_mask, brain, expect_edges=is_sampled)

    error = None
    if fill.uncertainty is not None:
        error = float(np.sqrt(np.mean((fill.uncertainty[box][mask[box]] / brain.unit) ** 2)))
    noise = _measure_scan_noise(volume, mask, brain)
    flags = [mask_check.flag] if mask_check.flag else []
    if mask_check.status not in ("mirrored", "shifted"):  # which would explain any fault
        flags += _describe_faults(lesions)
    if noise is not None and noise > MAX_SCAN_NOISE:
        flags.append(
            f"The scan is very noisy: the noise SD is {noise:.0%} of the brain's intensity."
        )
    return Checks(error, noise, flags, mask_check, lesions, fingerprint)


def compute_fingerprint(mask: Mask, fill: Fill) -> str:
    """A digest of the mask, the filled voxels and a sample of the rest of the scan."""
    digest = hashlib.sha256(fill.voxels[::8, ::8, ::8].astype("<f4").tobytes())
    if mask.any():
        box = compute_bounding_box(mask)
        digest.update(np.array([side.start for side in box], "<i8").tobytes())
        digest.update(np.packbits(mask[box]).tobytes())
        digest.update(fill.voxels[box][mask[box]].astype("<f4").tobytes())
    # The letter keeps spreadsheets from reading a digest such as 12e4... as a number.
    return f"f{digest.hexdigest()[: FINGERPRINT_LENGTH - 1]}"


def _measure_scan_noise(volume: Volume, mask: Mask, brain: Brain) -> float | None:
    """Donoho's estimate in the deep brain, outside the mask."""
    box = list(brain.core_box)
    axis = sort_axes_by_spacing(brain.spacing)[-1]
    box[axis] = slice(box[axis].start, box[axis].stop, NOISE_SLICE_STEP)
    values = brain.normalize(brain.orient(volume.voxels)[*box])
    band = compute_noise_band(values, brain.spacing)
    is_tissue = (values > 0) & ~brain.orient(mask)[*box]
    return float(np.median(band[is_tissue]) / NORMAL_MEDIAN_DEVIATION) if is_tissue.any() else None


def _describe_faults(lesions: Sequence[LesionCheck]) -> list[str]:
    flags = []
    for fault, message in FAULT_MESSAGES.items():
        if affected := [lesion for lesion in lesions if fault in lesion.faults]:
            position = ", ".join(f"{value:z.0f}" for value in affected[0].position_mm)
            where = f"the {affected[0].volume_ml:.3g} ml lesion at RAS ({position}) mm"
            if len(affected) > 1:
                where = f"{len(affected)} of {len(lesions)} lesions, such as {where}"
            flags.append(message.format(where=where))
    return flags
