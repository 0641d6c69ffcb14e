"""Writers: pure functions from a `ScanResult` and a path to the bytes of output files."""

__lazy_modules__ = ["catch_mri.qc.page", "catch_mri.qc.picture", "catch_mri.qc.slices"]

from pathlib import Path

import numpy as np

from catch_mri.inputs.subject import build_uncertainty_image
from catch_mri.inputs.transform_files import format_itk_transform
from catch_mri.io.files import FileContents
from catch_mri.io.images import serialize_image
from catch_mri.qc.page import render_page
from catch_mri.qc.picture import render_picture
from catch_mri.qc.results import Checks
from catch_mri.qc.slices import encode_slices
from catch_mri.workflows.result import ScanResult


def serialize_filled_scan(result: ScanResult, path: Path) -> FileContents:
    return serialize_image(result.filled, path)


def serialize_used_mask(result: ScanResult, path: Path) -> FileContents:
    return serialize_image(result.filled.with_values(result.used_mask.view(np.uint8)), path)


def serialize_uncertainty(result: ScanResult, path: Path) -> FileContents:
    return serialize_image(build_uncertainty_image(result.filled, result.fill.uncertainty), path)


def serialize_transform(result: ScanResult, path: Path) -> FileContents:
    """The registration of this scan (moving) to the reference scan (fixed)."""
    transform = np.eye(4) if result.transform is None else result.transform
    return {path: format_itk_transform(transform).encode()}


def serialize_mask_transform(result: ScanResult, path: Path) -> FileContents:
    """The registration of the one scan on which the masks were drawn (moving) to this scan."""
    transform = next(iter(result.mask_transforms.values()), np.eye(4))
    return {path: format_itk_transform(transform).encode()}


def serialize_qc_report(result: ScanResult, path: Path) -> FileContents:
    """A picture for a `.png` path, else the review page."""
    if path.suffix.lower() != ".png":
        slices = {result.name: serialize_slices(result)}
        return {path: render_page([result.to_review_case()], slices=slices)}
    picture = render_picture(
        result.to_review_case(),
        result.subject.volume,
        result.used_mask,
        result.fill,
        mask_rule=result.mask_rule,
        has_orientation=result.scan.has_orientation,
    )
    return {path: picture}


def serialize_slices(result: ScanResult) -> bytes:
    """The voxels that the review page shows."""
    return encode_slices(
        result.subject.volume,
        result.used_mask,
        result.fill,
        result.assessment or Checks(),
        has_orientation=result.scan.has_orientation,
    )
