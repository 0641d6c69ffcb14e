"""Write cases in the five-file layout of the local-synthesis challenge."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from catch_mri.core.errors import InputError, OutputError
from catch_mri.core.progress import track_progress
from catch_mri.io.brats import Case, check_no_unused_images, find_cases
from catch_mri.io.files import check_outputs, translate_read_errors, write_files
from catch_mri.io.images import read_image, serialize_image
from catch_mri.masks.bank import MIN_VOLUME, Component
from catch_mri.masks.case_masks import SUPPLIED_KINDS, CaseMasks, build_bank, load_case_masks
from catch_mri.masks.challenge import draw_supplied_mask

FILE_KINDS = ("t1n", *SUPPLIED_KINDS)


def export_cases(
    data_directory: Path,
    output_directory: Path,
    *,
    seed: int,
    min_lesion_volume: int,
    overwrite: bool,
) -> list[Case]:
    """Export every case below `data_directory`, each of which needs `t1n` and `seg`."""
    cases = find_cases(data_directory)
    check_no_unused_images(data_directory, cases)
    inputs = [case.require_file(kind) for case in cases for kind in ("t1n", "seg")]
    outputs = [
        _get_export_path(output_directory, case, kind) for case in cases for kind in FILE_KINDS
    ]
    check_outputs(outputs, inputs)
    if not overwrite and (existing := next(filter(Path.exists, outputs), None)):
        raise OutputError(f"{existing} exists. Choose another directory, or pass --overwrite.")
    all_masks = [
        load_case_masks(case, min_lesion_volume=min_lesion_volume)
        for case in track_progress(cases, "Reading labels")
    ]
    if not (bank := build_bank(all_masks)):
        raise InputError(
            f"No case in {data_directory} has a lesion of {MIN_VOLUME} voxels or more, "
            "whose shape the healthy holes need."
        )
    for case, case_masks in zip(cases, track_progress(all_masks, "Writing masks"), strict=True):
        export_case(case, case_masks, bank, output_directory, seed, copied_kinds=["brain"])
    return cases


def export_case(
    case: Case,
    case_masks: CaseMasks,
    bank: Sequence[Component],
    output_directory: Path,
    seed: int,
    copied_kinds: Sequence[str],
) -> None:
    """Draw the healthy hole, write the five files, and copy those of `copied_kinds` that exist.

    `t1n` appears last, so it marks a complete case.
    """
    scan = read_image(case.require_file("t1n"))
    healthy = np.asfortranarray(draw_supplied_mask(case_masks, bank, seed))  # NIfTI's order
    unhealthy = np.asfortranarray(case_masks.unhealthy.unpack())
    mask = healthy | unhealthy
    images = {
        "t1n": scan,
        "t1n-voided": scan.replace_voxels(mask, np.zeros(mask.shape, np.float32)),
        "mask": scan.with_values(mask.view(np.uint8)),
        "mask-healthy": scan.with_values(healthy.view(np.uint8)),
        "mask-unhealthy": scan.with_values(unhealthy.view(np.uint8)),
    }
    contents: dict[Path, bytes] = {}
    for kind, image in images.items():
        contents |= serialize_image(image, _get_export_path(output_directory, case, kind))
    for source in filter(None, map(case.find_file, copied_kinds)):
        with translate_read_errors(source):
            contents[output_directory / case.id / source.name] = source.read_bytes()
    write_files(contents)


def _get_export_path(output_directory: Path, case: Case, kind: str) -> Path:
    return output_directory / case.id / f"{case.id}-{kind}.nii.gz"
