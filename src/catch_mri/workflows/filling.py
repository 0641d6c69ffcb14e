"""Fill every scan of a person with one anatomy, and check the results."""

__lazy_modules__ = ["catch_mri.inference.guidance"]  # a single scan needs no SimpleITK

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from catch_mri.core.errors import ConfigError, InputError
from catch_mri.core.volume import Volume
from catch_mri.inference.engine import Fill
from catch_mri.inference.guidance import Guide, inpaint_with_guides
from catch_mri.inference.inpainter import Inpainter
from catch_mri.inputs.lesion import describe_mask_rule
from catch_mri.inputs.person import Person
from catch_mri.inputs.subject import Subject
from catch_mri.qc.checks import run_checks
from catch_mri.qc.results import Checks, reconcile_checks
from catch_mri.workflows.result import ScanResult


@contextmanager
def _require_float32() -> Iterator[None]:
    """Suspend a caller's autocast. As a decorator, `torch.autocast` shares state among threads."""
    if (dtype := torch.get_default_dtype()) != torch.float32:
        raise ConfigError(f"torch's default dtype is {dtype}. Set it to float32 for this call.")
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@_require_float32()
def fill_person(
    person: Person, inpainter: Inpainter, *, case_id: str = "", checks: bool = True
) -> tuple[ScanResult, ...]:
    """Fill the reference scan, then each other scan with the finished fills as its guides."""
    fills: dict[int, Fill] = {}
    for index in person.fill_order:
        guides = _list_guides(person, fills, index)
        # Each scan draws its own noise; the first draws what it would if it were filled alone.
        seed_label = f"{case_id}/{len(fills)}" if fills else case_id
        fills[index] = _fill_scan(person.subjects[index], guides, inpainter, seed_label)
    assessments = _check_fills(person, fills, inpainter) if checks else {}
    settings = describe_settings(inpainter, is_guided=person.guide is not None)
    return tuple(
        ScanResult(
            name=Path(subject.scan.name).name,
            subject=subject,
            filled=subject.scan.replace_voxels(subject.mask, fills[index].voxels)
            if subject.mask.any()
            else replace(subject.scan, stored=subject.scan.stored.copy(order="K")),
            fill=fills[index],
            mask_rule=describe_mask_rule(inpainter.options, subject.lesion),
            warnings=subject.warnings,
            settings=settings | _describe_registration(person),
            assessment=assessments.get(index),
            transform=None if index == person.fill_order[0] else person.transforms[index],
            mask_transforms={
                name: transform @ np.linalg.inv(person.transforms[index])
                for name, transform in person.mask_transforms.items()
                if name != subject.scan.name
            },
        )
        for index, subject in enumerate(person.subjects)
    )


def describe_settings(inpainter: Inpainter, *, is_guided: bool) -> dict[str, Any]:
    """The settings of a fill. A guide replaces the donor as the source of the anatomy."""
    if not is_guided:
        return inpainter.settings
    settings = {key: value for key, value in inpainter.settings.items() if key != "donor"}
    return settings | {"guide": "a scan without the lesion"}


def _list_guides(person: Person, fills: dict[int, Fill], target: int) -> list["Guide"]:
    """The user's guide and the finished fills, in the world space of the scan `target`."""
    to_target = person.transforms[target]
    guides = []
    if person.guide is not None:
        guides.append(Guide(Volume(person.guide.voxels, to_target @ person.guide.affine)))
    for index, fill in fills.items():
        affine = np.linalg.solve(person.transforms[index], person.subjects[index].volume.affine)
        guides.append(Guide(Volume(fill.voxels, to_target @ affine), fill.uncertainty))
    return guides


def _fill_scan(
    subject: Subject, guides: Sequence["Guide"], inpainter: Inpainter, seed_label: str
) -> Fill:
    volume, mask = subject.volume, subject.mask
    if not mask.any():
        return Fill(volume.voxels, np.zeros_like(volume.voxels), mean=volume.voxels)
    try:
        if guides:
            return inpaint_with_guides(volume, mask, guides, inpainter, seed_label)
        return inpainter.inpaint(volume, mask, case_id=seed_label)
    except InputError as error:
        raise InputError(f"{subject.scan.name}: {error}") from error


def _check_fills(person: Person, fills: dict[int, Fill], inpainter: Inpainter) -> dict[int, Checks]:
    assessments: dict[int, Checks] = {}
    reference, *others = person.fill_order
    # The scans on which masks were drawn are the likeliest to show the lesion.
    others.sort(key=lambda index: person.subjects[index].scan.name not in person.mask_transforms)
    for index in (reference, *others):
        subject, fill = person.subjects[index], fills[index]
        is_mask_settled = any(each.mask_status in ("ok", "voided") for each in assessments.values())
        unguided = None
        if assessments and not is_mask_settled and subject.mask.any():
            # Healthy tissue also differs from another scan's invented anatomy, so the search for
            # a lesion under the mask needs the unguided mean.
            unguided = inpainter.predict_mean(subject.volume, subject.mask)
        assessments[index] = run_checks(
            subject.volume, subject.mask, fill, drawn_mask=subject.drawn_mask, prediction=unguided
        )
    return dict(zip(assessments, reconcile_checks(list(assessments.values())), strict=True))


def _describe_registration(person: Person) -> dict[str, Any]:
    """Settings that are equal for all people processed alike, so they hold no file names."""
    settings = {
        "registration": person.registration,
        "anatomy": "shared by the person's scans" if len(person.subjects) > 1 else None,
    }
    return {key: value for key, value in settings.items() if value}
