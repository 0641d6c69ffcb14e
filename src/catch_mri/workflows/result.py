"""`ScanResult`: everything about one filled scan, for the writers and for Python callers."""

__lazy_modules__ = ["PIL", "catch_mri.qc.picture"]

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import PIL.Image

from catch_mri.core.volume import Affine, Mask
from catch_mri.inputs.subject import Subject, build_uncertainty_image
from catch_mri.io.images import Image
from catch_mri.qc.picture import draw_comparison
from catch_mri.qc.results import Checks, ReviewCase

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import, and so load torch
    from catch_mri.inference.engine import Fill

Verdict = Literal["ok", "warning", "doubtful"]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False, repr=False)
class ScanResult:
    """One filled scan.

    `image`, `uncertainty` and `mask` are SimpleITK images if the scan was one, else nibabel images.
    Transforms are 4x4 matrices on RAS points in mm.
    """

    name: str
    subject: Subject
    filled: Image
    fill: "Fill"
    mask_rule: str  # as applied; `settings` has the rule as requested
    warnings: tuple[str, ...]
    settings: dict[str, Any]
    assessment: Checks | None  # None if the checks were not run
    transform: Affine | None  # from the reference scan to this one; None for the reference
    mask_transforms: Mapping[str, Affine]  # from this scan to those on which masks were drawn

    @property
    def image(self) -> Any:
        """The filled scan."""
        return self._export_image(self.filled)

    @property
    def uncertainty(self) -> Any:
        """Each voxel's standard deviation in the scan's units; 0 outside the mask."""
        return self._export_image(build_uncertainty_image(self.filled, self.fill.uncertainty))

    @property
    def mask(self) -> Any:
        """The mask as used, on the scan's grid."""
        return self._export_image(self.filled.with_values(self.used_mask.astype(np.uint8)))

    @property
    def scan(self) -> Image:
        return self.subject.scan

    @property
    def given_masks(self) -> tuple[Image, ...]:
        return self.subject.lesion.sources

    @property
    def used_mask(self) -> Mask:
        return self.subject.mask

    @property
    def given_volume_ml(self) -> float:
        return self.subject.given_volume_ml

    @property
    def used_volume_ml(self) -> float:
        return self.subject.volume_ml

    @property
    def flags(self) -> tuple[str, ...]:
        """The findings that make the verdict `doubtful`."""
        return tuple(self.assessment.flags) if self.assessment else ()

    @property
    def messages(self) -> tuple[str, ...]:
        return self.flags + self.warnings

    @property
    def verdict(self) -> Verdict:
        return "doubtful" if self.flags else "warning" if self.warnings else "ok"

    def plot(self) -> "PIL.Image.Image":
        """Three planes through the lesion, before and after filling. Notebooks display it."""
        return draw_comparison(
            self.subject.volume,
            self.used_mask,
            self.fill,
            self.assessment,
            has_orientation=self.scan.has_orientation,
        )

    def to_review_case(self) -> ReviewCase:
        return ReviewCase(
            self.name,
            self.verdict,
            scan=self.scan.name,
            masks=[mask.name for mask in self.given_masks],
            volume_ml=self.used_volume_ml,
            checks=self.assessment,
            warnings=self.warnings,
            settings=self.settings,
        )

    def __repr__(self) -> str:
        return f"<ScanResult {self.name}: {self.used_volume_ml:.3g} ml filled, {self.verdict}>"

    def _export_image(self, image: Image) -> Any:
        return image.to_simpleitk() if self.scan.is_simpleitk else image.to_nibabel()
