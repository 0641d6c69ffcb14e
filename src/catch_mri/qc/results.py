"""What the checks found, as plain values that a cohort stores in its records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

MaskStatus = Literal["ok", "voided", "mirrored", "shifted", "no lesion"]
Fault = Literal["bright", "dark", "noisy", "smeared", "seam", "residual"]
VERDICTS = ("skipped", "ok", "warning", "doubtful", "failed")  # by increasing review priority
WRONG_MASK_PRIORITY = 100.0  # above any lesion's severity


@dataclass(frozen=True, slots=True)
class MaskCheck:
    """Whether a lesion lies under the mask. The measures are None for a voided scan."""

    status: MaskStatus
    outlier_fraction: float | None = None  # of masked voxels, over 2 SD from the mean fill
    score: float | None = None  # how well the mask's border fits the scan, as a z-score
    best_score: float | None = None  # the same for the best shifted or mirrored placement
    shift_mm: list[float] | None = None  # of that placement, along the axes closest to R, A, S

    @property
    def flag(self) -> str:
        """The warning for a wrong mask, or an empty string."""
        if self.status == "mirrored":
            return (
                "The mask fits the scan better when mirrored left to right. "
                "Check the orientation of the mask."
            )
        if self.status == "shifted":
            return (
                f"The mask fits the scan better when shifted {_describe_shift(self.shift_mm)}. "
                "Check that the mask is registered to this scan."
            )
        if self.status == "no lesion":
            return (
                "No lesion is visible under the mask. "
                "Check that the mask belongs to this scan and is registered to it."
            )
        return ""


@dataclass(frozen=True, slots=True)
class LesionCheck:
    """One connected component of the mask. A measure is None if it has too few voxels."""

    volume_ml: float
    position_mm: list[float]  # of `centre`, in the scan's RAS coordinates
    centre: list[int]  # a voxel of the lesion, indexed with the axes in RAS order
    bounds: list[list[int]]  # the first and last index along each of those axes
    intensity: float | None = None  # the fill's quartiles beyond the range of its surroundings
    noise_ratio: float | None = None  # fill over surroundings
    edge_ratio: float | None = None  # fill over contralateral tissue
    seam: float | None = None  # the step across the border, minus the step just outside it
    residual: float | None = None  # the fraction of the rim outside that looks like the lesion
    faults: list[Fault] = field(default_factory=list)
    severity: float = 0.0  # the largest measure as a multiple of its limit


@dataclass(frozen=True, slots=True)
class Checks:
    """All checks of one scan. Intensities are fractions of the brain's bright tissue."""

    error: float | None = None  # the RMS error that the network expects in the mask
    noise: float | None = None  # the scan's noise SD
    flags: list[str] = field(default_factory=list)  # any flag makes the verdict doubtful
    mask: MaskCheck | None = None
    lesions: list[LesionCheck] = field(default_factory=list)  # the worst first
    fingerprint: str = ""  # identifies the fill; empty in records of format 1

    @property
    def mask_status(self) -> str:
        return self.mask.status if self.mask else ""

    @property
    def lesion_count(self) -> int:
        return len(self.lesions)

    @property
    def flagged_lesion_count(self) -> int:
        return sum(bool(lesion.faults) for lesion in self.lesions)

    @property
    def priority(self) -> float:
        """Orders cases of one verdict; the highest is reviewed first."""
        if self.mask and self.mask.flag in self.flags:
            return WRONG_MASK_PRIORITY
        return max((lesion.severity for lesion in self.lesions), default=self.error or 0.0)


@dataclass(frozen=True, slots=True)
class ReviewCase:
    """One row of the review page."""

    name: str
    verdict: str
    scan: str = ""
    masks: Sequence[str] = ()
    volume_ml: float | None = None
    checks: Checks | None = None
    warnings: Sequence[str] = ()
    error_message: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    thumbnail: bytes = b""  # the JPEG of a format 1 record, which has no slices


def reconcile_checks(checks: Sequence[Checks]) -> list[Checks]:
    """Drop "no lesion" flags if another scan of the same subject shows the lesion.

    A lesion may be invisible in one contrast or at one visit. A mask that fits a scan better
    elsewhere stays flagged, since that points to a failed registration.
    """
    if not any(check.mask_status == "ok" for check in checks):
        return list(checks)
    return [
        replace(
            check,
            flags=[flag for flag in check.flags if flag != check.mask.flag],
            mask=replace(check.mask, status="ok"),
        )
        if check.mask and check.mask.status == "no lesion"
        else check
        for check in checks
    ]


def _describe_shift(shift_mm: Sequence[float] | None) -> str:
    directions = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))
    return ", ".join(
        f"{abs(distance):.0f} mm {names[distance > 0]}"
        for distance, names in zip(shift_mm or (), directions, strict=False)
        if distance
    )
