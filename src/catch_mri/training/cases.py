"""The cases of a training run: find them, leave out the held-out ones, and fingerprint them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from catch_mri.core.config import Training, list_presets, load_config
from catch_mri.core.errors import ConfigError, InputError
from catch_mri.io.brats import (
    KNOWN_KINDS,
    Case,
    check_no_unused_images,
    find_cases,
    iterate_visible_files,
)
from catch_mri.io.files import compute_sha256, translate_read_errors
from catch_mri.training.packing import CONTRASTS, PACKED_SUFFIX, get_packed_path


def find_training_cases(root: Path) -> list[Case]:
    """The cases below `root`, as NIfTI files or as the files of `catch pack`."""
    paths = iterate_visible_files(root) if root.is_dir() else ()
    packed = [path for path in paths if path.name.endswith(PACKED_SUFFIX)]
    if not packed:
        cases = find_cases(root)
        check_no_unused_images(root, cases)
        return cases
    check_no_unused_images(root, [])
    by_id = {path.name.removesuffix(PACKED_SUFFIX): path.parent for path in packed}
    if len(by_id) < len(packed):
        raise InputError(f"{root} has two packed files of one case. Remove one.")
    return [Case(*item) for item in sorted(by_id.items())]


def check_packed_cases(cases: Sequence[Case], settings: Training) -> None:
    if settings.crops is None and any(get_packed_path(case).is_file() for case in cases):
        raise ConfigError("Packed files need settings with `training.crops`. Give the NIfTI files.")


def check_hold_out(cases: Sequence[Case], settings: Training) -> None:
    # A preset's list names the shipped model's subjects, which other data sets lack.
    known_ids = {case.id for case in cases}
    known_ids.update(*(load_config(name).training.hold_out for name in list_presets()))
    if unmatched := [case_id for case_id in settings.hold_out if case_id not in known_ids]:
        raise ConfigError(f"`training.hold_out` names no case in the data: {', '.join(unmatched)}.")


def remove_held_out(cases: Sequence[Case], settings: Training) -> list[Case]:
    if remaining := [case for case in cases if case.id not in settings.hold_out]:
        return remaining
    raise ConfigError("`training.hold_out` leaves no case to train on.")


def fingerprint_cases(cases: Sequence[Case]) -> str:
    """A digest of the masks' contents and the scans' sizes, which is quick for a large data set."""
    digest = hashlib.sha256()
    for case in cases:
        paths = {kind: path for kind in KNOWN_KINDS if (path := case.find_file(kind))}
        for kind, path in (paths or {"packed": get_packed_path(case)}).items():
            with translate_read_errors(path):
                is_scan = kind.startswith(CONTRASTS)
                identity = path.stat().st_size if is_scan else compute_sha256(path)
            digest.update(f"{case.id} {kind} {identity}\n".encode())
    return digest.hexdigest()
