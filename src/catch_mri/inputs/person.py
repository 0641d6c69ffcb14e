"""All scans of one person, aligned with each other and sharing the union of their masks."""

__lazy_modules__ = ["catch_mri.inputs.alignment"]  # a single scan needs no SimpleITK

import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel.affines import voxel_sizes

from catch_mri.core.errors import ConfigError, InputError
from catch_mri.core.options import MaskOptions
from catch_mri.core.volume import Affine, Volume
from catch_mri.inputs.alignment import Aligner
from catch_mri.inputs.lesion import Lesion, MaskInput, merge_lesions, rasterize_lesion, read_lesion
from catch_mri.inputs.subject import Subject, build_subject, read_scan
from catch_mri.io.grids import is_same_grid
from catch_mri.io.images import Image, ImageSource, read_frames, read_image

T1_NAME_PATTERN = re.compile(r"(?<![a-z0-9])(t1[wn]?|unit1|mprage)(?![a-z0-9])", re.IGNORECASE)
ENHANCED_NAME_PATTERN = re.compile(r"(?<![a-z0-9])(ce|gd|gad|post)(?![a-z0-9])", re.IGNORECASE)
MAX_AMBIGUITY_MM = 1.5  # between the scans on which a mask might have been drawn


@dataclass(frozen=True, slots=True)
class MaskSource:
    mask: MaskInput
    drawn_on: ImageSource | None = None  # None: the scan whose grid the mask has


@dataclass(frozen=True, slots=True)
class Person:
    """Transforms map RAS points of the reference scan to those of another scan."""

    subjects: tuple[Subject, ...]  # one for each scan to fill, in the order given
    transforms: tuple[Affine, ...]  # one for each subject
    fill_order: tuple[int, ...]  # indices of `subjects`; the reference comes first
    mask_transforms: Mapping[str, Affine]  # by name, for the scans on which masks were drawn
    registration: str  # how the scans were aligned; empty for a single scan
    guide: Volume | None = None  # in the reference's world space


def pair_masks(masks: Sequence[MaskInput], drawn_on: Sequence[ImageSource]) -> list[MaskSource]:
    """Pair masks with the scans on which they were drawn: none, one for all, or one for each."""
    if len(drawn_on) <= 1:
        return [MaskSource(mask, *drawn_on) for mask in masks]
    if len(drawn_on) != len(masks):
        raise ConfigError(
            f"There are {len(masks)} masks and {len(drawn_on)} --mask-on scans. Give one scan for "
            "all masks, or one for each, in the same order."
        )
    return list(map(MaskSource, masks, drawn_on))


def read_person(
    scans: Sequence[ImageSource],
    masks: Sequence[MaskSource],
    options: MaskOptions,
    *,
    guide: ImageSource | None = None,
    reference: ImageSource | None = None,
    transforms: Sequence[tuple[ImageSource, Path]] = (),
) -> Person:
    """Read and register the scans, and put the union of the masks on the grid of each.

    `transforms` pairs scans with the files that replace their registration to `reference`.
    """
    if not scans or not masks:
        raise ConfigError("Give at least one scan and one mask.")
    images = _read_scans(scans, masks, guide, options)
    keys = [_get_key(scan) for scan in scans]
    if guide is not None and _get_key(guide) in keys:
        raise ConfigError("The guide is also a scan to fill. It must be a scan without the lesion.")
    order = _sort_scans(keys, images, reference, has_transforms=bool(transforms))
    transform_paths = {_get_key(scan): Path(path) for scan, path in transforms}
    space = _align_scans(images, keys[order[0]], transform_paths)

    masks_by_scan: dict[Hashable, list[MaskInput]] = {}
    for mask in masks:
        key = (
            _find_mask_scan(mask.mask, [keys[index] for index in order], space)
            if mask.drawn_on is None
            else _get_key(mask.drawn_on)
        )
        masks_by_scan.setdefault(key, []).append(mask.mask)
    lesions = {key: read_lesion(each, images[key], options) for key, each in masks_by_scan.items()}
    person = Person(
        subjects=tuple(_build_aligned_subject(key, lesions, space, options) for key in keys),
        transforms=tuple(space.transforms[key] for key in keys),
        fill_order=order,
        mask_transforms={images[key].name: space.transforms[key] for key in lesions},
        registration=_describe_registration(len(images) - 1, len(transform_paths)),
    )
    if any(lesion.regions for lesion in lesions.values()) and not any(
        subject.mask.any() for subject in person.subjects
    ):
        names = ", ".join(images[key].name for key in keys)
        raise InputError(f"The lesion lies entirely outside the field of view of {names}.")
    if guide is None:
        return person
    image, transform = images[_get_key(guide)], space.transforms[_get_key(guide)]
    lesion = _merge_in_space(_get_key(guide), lesions, space)
    guide_mask, warnings = rasterize_lesion(lesion, image)
    if lesion.regions and not guide_mask.any():
        raise InputError(f"The lesion lies entirely outside the field of view of {image.name}.")
    return replace(
        person,
        subjects=tuple(replace(s, warnings=s.warnings + warnings) for s in person.subjects),
        guide=Volume(image.to_volume().voxels, np.linalg.solve(transform, image.affine)),
    )


@dataclass(frozen=True, slots=True)
class _CommonSpace:
    images: Mapping[Hashable, Image]
    transforms: Mapping[Hashable, Affine]
    warnings: tuple[str, ...] = ()
    measure_displacement: Callable[[Affine], float] | None = None  # None for a single scan

    def get_transform(self, source: Hashable, target: Hashable) -> Affine:
        if source == target:
            return np.eye(4)
        return self.transforms[target] @ np.linalg.inv(self.transforms[source])


def _describe_registration(moving_count: int, supplied_count: int) -> str:
    counts = {"rigid": moving_count - supplied_count, "a supplied transform": supplied_count}
    return " or ".join(method for method, count in counts.items() if count)


def _get_key(source: ImageSource) -> Hashable:
    """Equal for two spellings of one path."""
    return os.path.realpath(source) if isinstance(source, str | os.PathLike) else id(source)


def _read_scans(
    scans: Sequence[ImageSource],
    masks: Sequence[MaskSource],
    guide: ImageSource | None,
    options: MaskOptions,
) -> dict[Hashable, Image]:
    """Read each distinct scan once. An image without a file is named after its role."""
    roles = {
        **{f"scan {n}" if len(scans) > 1 else "the scan": s for n, s in enumerate(scans, start=1)},
        **{f"mask_on scan {n}": mask.drawn_on for n, mask in enumerate(masks, start=1)},
        "the guide": guide,
    }
    images = {}
    for role, source in roles.items():
        if source is not None and (key := _get_key(source)) not in images:
            images[key] = read_scan(read_image(source, role), options)
    return images


def _sort_scans(
    keys: list[Hashable],
    images: Mapping[Hashable, Image],
    reference: ImageSource | None,
    *,
    has_transforms: bool,
) -> tuple[int, ...]:
    """Indices, best scan first: the finest voxels, and a native T1 unless it is much coarser."""
    reference_key = None if reference is None else _get_key(reference)
    if reference is not None and reference_key not in keys:
        raise ConfigError(f"--reference {reference} is not one of the scans to fill.")
    if reference is None and has_transforms and len(keys) > 1:
        raise ConfigError("--transform needs --reference, the fixed scan of every transform.")

    def compute_rank(index: int) -> tuple[bool, float]:
        image = images[keys[index]]
        name = Path(image.name).name
        is_t1 = T1_NAME_PATTERN.search(name) and not ENHANCED_NAME_PATTERN.search(name)
        spacing = np.linalg.norm(np.maximum(voxel_sizes(image.affine), 1))  # the model's is 1 mm
        return keys[index] != reference_key, round(float(spacing) * (1 if is_t1 else 1.5), 2)

    return tuple(sorted(range(len(keys)), key=compute_rank))


def _align_scans(
    images: Mapping[Hashable, Image], reference: Hashable, transform_paths: Mapping[Hashable, Path]
) -> _CommonSpace:
    moving = [key for key in images if key != reference]
    for key, path in transform_paths.items():
        if key not in moving:
            raise ConfigError(f"The transform {path} is not for a scan that is registered.")
    transforms = {reference: np.eye(4)}
    if not moving:
        return _CommonSpace(images, transforms)
    aligner, warnings = Aligner(images[reference]), list[str]()
    for key in moving:
        if key in transform_paths:
            transforms[key], messages = aligner.read_transform(transform_paths[key], images[key])
            warnings += messages
        else:
            transforms[key] = aligner.register_scan(images[key])
    return _CommonSpace(images, transforms, tuple(warnings), aligner.measure_displacement)


def _find_mask_scan(mask: MaskInput, keys: list[Hashable], space: _CommonSpace) -> Hashable:
    """The scan that has the mask's grid. Several will do only if they are aligned anyway."""
    if len(keys) == 1 or space.measure_displacement is None:
        return keys[0]
    name, matches = "A mask array", []
    if isinstance(mask, np.ndarray):
        matches = [key for key in keys if sorted(space.images[key].shape) == sorted(mask.shape)]
    else:
        grid = read_frames(mask, "the mask")[0]
        name = grid.name
        for key in keys:
            image = space.images[key]
            if is_same_grid(grid.shape, grid.affine, image.shape, image.affine):
                matches.append(key)
    first, *others = matches or keys
    for other in others:
        offset = np.linalg.solve(space.transforms[first], space.transforms[other])
        if (offset_mm := space.measure_displacement(offset)) > MAX_AMBIGUITY_MM:
            raise InputError(
                f"{name} has the grid of {'several' if matches else 'none'} of the scans, and the "
                f"head moved by {offset_mm:.1f} mm between {space.images[first].name} and "
                f"{space.images[other].name}. Name the scan on which it was drawn with --mask-on."
            )
    return first


def _build_aligned_subject(
    key: Hashable, lesions: Mapping[Hashable, Lesion], space: _CommonSpace, options: MaskOptions
) -> Subject:
    subject = build_subject(space.images[key], _merge_in_space(key, lesions, space), options)
    return replace(subject, warnings=subject.warnings + space.warnings)


def _merge_in_space(
    key: Hashable, lesions: Mapping[Hashable, Lesion], space: _CommonSpace
) -> Lesion:
    """The union of the lesions, in the world space of the scan `key`."""
    return merge_lesions(
        lesion.apply_transform(space.get_transform(source, key))
        for source, lesion in lesions.items()
    )
