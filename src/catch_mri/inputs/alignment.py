"""Find the transform between two scans, by registration or from a file, and verify it."""

from pathlib import Path

import numpy as np

from catch_mri.core.errors import InputError
from catch_mri.core.volume import Affine
from catch_mri.inputs.registration import (
    MIN_AGREEMENT,
    Head,
    extract_head,
    measure_agreement,
    measure_displacement,
    register_heads,
)
from catch_mri.inputs.transform_files import IDENTITY, read_transform
from catch_mri.io.grids import is_same_grid
from catch_mri.io.images import Image

MAX_IGNORED_DISPLACEMENT_MM = 0.5  # between scans on one grid, which then need no interpolation
MAX_MIRRORED_AGREEMENT = 0.9  # a brain agrees with its own mirror image in up to about 80%
MIN_MIRROR_GAIN = 0.05


class Aligner:
    """Aligns scans to one reference scan. Transforms map the reference's points to theirs."""

    def __init__(self, reference: Image) -> None:
        self.reference = reference
        self.head = _extract_head(reference)

    def register_scan(self, scan: Image) -> Affine:
        head = _extract_head(scan)
        transform, agreement = self._register_head(head)
        if problem := self._describe_mirroring(scan, head, agreement):
            raise InputError(problem)
        if agreement < MIN_AGREEMENT:
            raise InputError(
                f"Registration of {scan.name} to {self.reference.name} failed: their anatomy "
                f"matches in {agreement:.0%} of the head, and {MIN_AGREEMENT:.0%} is required. "
                "Are they of one person, with correct orientations? Otherwise give a --transform."
            )
        reference = self.reference
        if (
            is_same_grid(scan.shape, scan.affine, reference.shape, reference.affine)
            and self.measure_displacement(transform) <= MAX_IGNORED_DISPLACEMENT_MM
        ):
            return np.eye(4)
        return transform

    def read_transform(self, path: Path, scan: Image) -> tuple[Affine, tuple[str, ...]]:
        """The user's transform and its warnings. It is refused if a better one is evident."""
        head = _extract_head(scan)
        transform = np.eye(4) if path == IDENTITY else read_transform(path, self.reference, scan)
        if (agreement := measure_agreement(self.head, head, transform)) >= MIN_AGREEMENT:
            mirroring = self._describe_mirroring(scan, head, agreement)
            return transform, (mirroring,) if mirroring else ()
        problem = (
            f"With the transform {path}, {scan.name} matches {self.reference.name} in only "
            f"{agreement:.0%} of the head."
        )
        registered, registered_agreement = self._register_head(head)
        if registered_agreement < MIN_AGREEMENT:
            return transform, (f"{problem} Check the alignment.",)
        if (error_mm := self.measure_displacement(np.linalg.solve(registered, transform))) < 2:
            return transform, ()
        raise InputError(
            f"{problem} It is {error_mm:.1f} mm from a registration that matches. Is it inverted? "
            f"{self.reference.name} must be its fixed (reference) image. Or omit --transform."
        )

    def measure_displacement(self, transform: Affine) -> float:
        return measure_displacement(self.head, transform)

    def _register_head(self, head: Head) -> tuple[Affine, float]:
        """The transform and its agreement."""
        transform = register_heads(self.head, head)
        return transform, measure_agreement(self.head, head, transform)

    def _describe_mirroring(self, scan: Image, head: Head, agreement: float) -> str:
        """A message if `scan` matches better with left and right swapped, else an empty string."""
        if agreement > MAX_MIRRORED_AGREEMENT:
            return ""
        _, best = self._register_head(head.mirror())
        if best < max(MIN_AGREEMENT, agreement + MIN_MIRROR_GAIN):
            return ""
        return (
            f"{scan.name} matches {self.reference.name} in {agreement:.0%} of the head, but in "
            f"{best:.0%} with left and right swapped. Correct the orientation in one's header."
        )


def _extract_head(scan: Image) -> Head:
    volume = scan.to_volume()
    sample = volume.voxels[::3, ::3, ::3]
    if len(np.unique(sample[np.isfinite(sample)])) < 3:
        raise InputError(f"{scan.name} is blank or binary, so it cannot be registered as a scan.")
    return extract_head(volume)
