"""The Python API."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from catch_mri.core.errors import CatchWarning, ConfigError
from catch_mri.core.options import OptionKeywords, Options
from catch_mri.inference.inpainter import Inpainter
from catch_mri.inputs.lesion import Masks
from catch_mri.inputs.person import pair_masks, read_person
from catch_mri.io.images import ImageSource
from catch_mri.workflows.filling import fill_person
from catch_mri.workflows.result import ScanResult

PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
FilePath = str | os.PathLike[str]


class ScanKeywords(OptionKeywords, total=False):
    mask_on: ImageSource | Sequence[ImageSource] | None
    guide: ImageSource | None
    transform: FilePath | None


def inpaint(scan: ImageSource, mask: Masks, **options: Unpack[ScanKeywords]) -> Any:
    """Replace the masked part of a brain MRI with plausible healthy tissue.

    `scan` is a path, a nibabel image or a SimpleITK image. `mask` is one of those, an array of the
    scan's shape, or a list of masks for their union. Neither is modified. The keywords are the
    options of `catch inpaint`, such as `fill="mean"`, `dilate=2` or `mask_on="flair.nii.gz"`.

    Returns a nibabel image, or a SimpleITK image if `scan` is one, with the scan's grid and its
    exact values outside the mask. The model stays loaded between calls.

    Raises `CatchError` for unusable input. Issues a `CatchWarning` for each warning and for each
    failed check, such as a mask with no lesion under it.
    """
    return inpaint_scan(scan, mask, **options).image


def inpaint_with_uncertainty(
    scan: ImageSource, mask: Masks, **options: Unpack[ScanKeywords]
) -> tuple[Any, Any]:
    """Like `inpaint`, and also return each voxel's standard deviation in the scan's units."""
    result = inpaint_scan(scan, mask, **options)
    return result.image, result.uncertainty


def inpaint_scan(
    scan: ImageSource,
    mask: Masks,
    *,
    mask_on: ImageSource | Sequence[ImageSource] | None = None,
    guide: ImageSource | None = None,
    transform: FilePath | None = None,
    **options: Unpack[OptionKeywords],
) -> ScanResult:
    """Like `inpaint`, but return a `ScanResult` with the mask as used, the verdict and a plot.

    `transform` is a file that replaces the registration of `mask_on`, or else of `guide`.
    """
    moving = _to_list(mask_on) or _to_list(guide)
    if transform is not None and len(moving) != 1:
        raise ConfigError("transform needs exactly one mask_on scan, or a guide.")
    transforms = [] if transform is None else [(moving[0], transform)]
    (result,) = inpaint_person(
        [scan], mask, mask_on=mask_on, guide=guide, transforms=transforms, **options
    )
    return result


def inpaint_person(
    scans: Sequence[ImageSource],
    masks: Masks,
    *,
    mask_on: ImageSource | Sequence[ImageSource] | None = None,
    guide: ImageSource | None = None,
    reference: ImageSource | None = None,
    transforms: Mapping[Any, FilePath] | Sequence[tuple[ImageSource, FilePath]] = (),
    **options: Unpack[OptionKeywords],
) -> tuple[ScanResult, ...]:
    """Fill one person's contrasts and visits with one anatomy, as `catch person` does.

    Returns one `ScanResult` for each of `scans`, in that order.
    """
    settings = Options(**options)
    pairs = transforms.items() if isinstance(transforms, Mapping) else transforms
    person = read_person(
        _to_list(scans),
        pair_masks(_to_list(masks), _to_list(mask_on)),
        settings,
        guide=guide,
        reference=reference,
        transforms=[(scan, Path(path)) for scan, path in pairs],
    )
    # These come first, so that a caller who turns them into errors does not wait for the fill.
    _issue_warnings([message for subject in person.subjects for message in subject.warnings])
    results = fill_person(person, Inpainter(settings))
    _issue_warnings([f"{each.scan.name}: {flag}" for each in results for flag in each.flags])
    return results


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _issue_warnings(messages: list[str]) -> None:
    # Python's default shows a text once per line of code, which would hide a loop's later scans.
    warnings.filterwarnings("always", category=CatchWarning, append=True)
    for message in dict.fromkeys(messages):
        warnings.warn(message, CatchWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
