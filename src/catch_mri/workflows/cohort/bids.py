"""Plan a run on a BIDS dataset: pair each lesion mask with the scan it was drawn on."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import nibabel as nib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage

from catch_mri.core.errors import InputError
from catch_mri.io.grids import is_same_grid
from catch_mri.workflows.cohort.bids_files import ANATOMICAL_SUFFIXES, BidsFile, iterate_images
from catch_mri.workflows.cohort.bids_selection import BidsSelection
from catch_mri.workflows.cohort.derivatives import Derivatives, is_catch_derivative
from catch_mri.workflows.cohort.plan import Exclusion, Plan
from catch_mri.workflows.jobs import Job, MaskSource, ScanJob

CHOOSE_MASK = "Choose with --mask-pattern or --masks."


@dataclass(frozen=True, slots=True)
class PairingOptions:
    mask_pattern: str | None = None
    all_contrasts: bool = False
    longitudinal: bool = False
    skip_unmasked: bool = False


@dataclass(slots=True)
class SubjectFiles:
    scans: list[BidsFile] = field(default_factory=list)
    masks: list[BidsFile] = field(default_factory=list)
    candidates: list[BidsFile] = field(default_factory=list)  # masks by unrecognized names
    misspelled_scans: list[BidsFile] = field(default_factory=list)


def plan_bids(derivatives: Derivatives, selection: BidsSelection, options: PairingOptions) -> Plan:
    derivatives.check_directories()
    dataset = derivatives.dataset
    subjects = _collect_subjects(derivatives, selection, options.mask_pattern)
    scans = [scan for files in subjects.values() for scan in files.scans]
    selection.check_matches(scans)
    if not scans:
        raise InputError(f"{dataset} contains no sub-*/[ses-*/]anat/*_T1w.nii[.gz].")
    planners = [SubjectPlanner(files, selection, options) for files in subjects.values()]
    has_masks = any(files.masks for files in subjects.values())
    if options.mask_pattern and not has_masks and not selection.participants:
        raise InputError(f"No image in {dataset} matches --mask-pattern {options.mask_pattern}.")
    plan = Plan(
        dataset,
        [job for planner in planners for job in planner.iterate_jobs(derivatives)],
        [exclusion for planner in planners for exclusion in planner.iterate_exclusions()],
        [file.path for planner in planners for file in planner.list_unused_files()],
        is_complete=not (selection.participants or selection.sessions or selection.queries),
    )
    if not plan.case_names:
        raise InputError(f"{dataset} has no T1w or UNIT1 scan to fill. Try --all-contrasts.")
    # An array task may select only controls.
    is_all_skipped = not plan.jobs and all(each.status == "skipped" for each in plan.exclusions)
    if is_all_skipped and not selection.participants:
        raise InputError(
            f"No scan in {dataset} has a lesion mask.{_describe_candidates(plan.unused_files)}"
        )
    return plan


def _collect_subjects(
    derivatives: Derivatives, selection: BidsSelection, mask_pattern: str | None
) -> dict[str, SubjectFiles]:
    dataset = derivatives.dataset
    directories = [f"sub-{label}" for label in selection.participants]
    # catch's own masks may be dilated, and would compete with their originals.
    pipelines = [
        path for path in sorted(dataset.glob("derivatives/*")) if not is_catch_derivative(path)
    ]
    mask_roots = (
        [derivatives.mask_directory] if derivatives.mask_directory else [dataset, *pipelines]
    )
    subjects: dict[str, SubjectFiles] = defaultdict(SubjectFiles)
    for root in dict.fromkeys([dataset, *mask_roots]):
        images = list(iterate_images(root, directories))
        masks = set(
            _find_masks(
                images,
                mask_pattern,
                is_pipeline=root in pipelines and not derivatives.mask_directory,
            )
        )
        for image in images:
            files = subjects[image.entities["sub"]]
            if image in masks:
                files.masks += [image] if root in mask_roots else []
            elif root == dataset and image.is_scan:
                files.scans.append(image)
            elif root == dataset and image.is_misspelled_scan:
                files.misspelled_scans.append(image)
            elif root in mask_roots and (image.is_mask_candidate or image.is_lesion_mask):
                files.candidates.append(image)
        # An acute stroke is often outlined on the diffusion scan. Its patient is no control.
        for image in iterate_images(root, directories, "dwi") if root in mask_roots else ():
            if image.path.parent.name == "dwi" and (image.mentions_lesion or image.is_lesion_mask):
                subjects[image.entities["sub"]].candidates.append(image)
    return dict(sorted(subjects.items()))


def _find_masks(
    images: Sequence[BidsFile], pattern: str | None, is_pipeline: bool
) -> Iterator[BidsFile]:
    lateralized = {image.path.parent for image in images if image.entities.get("label") == "R"}
    for image in images:
        if pattern:
            is_mask = image.path.match(pattern)
        elif image.path.parent in lateralized and not image.mentions_lesion:
            is_mask = False  # beside label-R, label-L means "left"
        else:
            is_mask = image.is_lesion_mask or (image.is_plain_roi and not is_pipeline)
        if is_mask:
            yield image


def find_mask_owners(mask: BidsFile, scans: Sequence[BidsFile]) -> list[BidsFile]:
    """The scans that `mask` may have been drawn on. It may omit any of their entities but `space`.

    A name without a modality means the T1w, then the UNIT1, then any other scan.
    """
    acquisition = mask.acquisition
    if not any("res" in scan.entities for scan in scans):
        acquisition = frozenset(pair for pair in acquisition if pair[0] != "res")
    matches = [
        scan for scan in scans if scan.space == mask.space and acquisition <= scan.acquisition
    ]
    tiers = [(mask.modality,)] if mask.modality else [("T1w",), ("UNIT1",), ANATOMICAL_SUFFIXES]
    for suffixes in [] if mask.error_message else tiers:
        if owners := [scan for scan in matches if scan.suffix in suffixes]:
            return [scan for scan in owners if scan.acquisition == acquisition] or owners
    return []


class SubjectPlanner:
    """Groups one subject's scans, and finds each group's masks."""

    def __init__(
        self, files: SubjectFiles, selection: BidsSelection, options: PairingOptions
    ) -> None:
        self.options = options
        self.all_scans = files.scans
        self.candidates = list(filter(selection.includes_mask, files.candidates))
        self.misspelled_scans = list(filter(selection.includes_scan, files.misspelled_scans))
        # Pairing precedes selection, so that leaving out a mask's scan never gives it to another.
        owners = {mask: find_mask_owners(mask, files.scans) for mask in files.masks}
        self.owners = {
            mask: scans
            for mask, scans in owners.items()
            if selection.includes_mask(mask)
            and (not scans or any(map(selection.includes_scan, scans)))
        }
        scans = list(filter(selection.includes_scan, files.scans))
        self.targets = [scan for scan in scans if self._is_target(scan, scans)]
        groups = defaultdict(list)
        for scan in self.targets:
            groups[self._get_group_key(scan)].append(scan)
        self.groups = [(group, self._find_group_masks(group)) for group in groups.values()]
        used_masks = {mask for _, masks in self.groups for mask in masks}
        self.unused_masks = [mask for mask in self.owners if mask not in used_masks]

    def iterate_jobs(self, derivatives: Derivatives) -> Iterator[Job]:
        for scans, masks in self.groups:
            if not masks or self._find_error(scans, masks):
                continue
            drawn_on = {mask.path: self._get_drawn_on(mask, scans) for mask in masks}
            paths = [*drawn_on, *filter(None, drawn_on.values()), *(scan.path for scan in scans)]
            scan_jobs = [
                ScanJob(scan.case_name, scan.path, derivatives.plan_outputs(scan, paths))
                for scan in scans
            ]
            yield Job(
                scan_jobs[0].name, scan_jobs, [MaskSource(*each) for each in drawn_on.items()]
            )

    def iterate_exclusions(self) -> Iterator[Exclusion]:
        for scans, masks in self.groups:
            message = self._find_error(scans, masks)
            for name, scan in {scan.case_name: scan for scan in scans}.items():
                if message:
                    yield Exclusion(name, "failed", message, scan.path, [m.path for m in masks])
                elif not masks:
                    yield self._exclude_unmasked_scan(scan)
        for mask in filter(self._is_orphan, self.unused_masks):
            yield Exclusion(mask.case_name, "failed", self._explain_orphan(mask), masks=[mask.path])
        for scan in self.misspelled_scans:
            message = f"{scan.path} is not a BIDS name: its suffix must be T1w, not {scan.suffix}."
            yield Exclusion(scan.case_name, "failed", message, scan.path)

    def list_unused_files(self) -> list[BidsFile]:
        return [mask for mask in self.unused_masks if not self._is_orphan(mask)] + self.candidates

    def _is_target(self, scan: BidsFile, scans: Sequence[BidsFile]) -> bool:
        if self.options.all_contrasts or scan.suffix == "T1w":
            return True
        has_t1w = any(other.suffix == "T1w" and other.session == scan.session for other in scans)
        has_mask = any(scan in owners for owners in self.owners.values())
        return scan.suffix == "UNIT1" and (has_mask or not has_t1w)

    def _get_group_key(self, scan: BidsFile) -> tuple[str | None, ...]:
        if self.options.longitudinal:
            return (scan.space,)
        return (scan.space, scan.session) if self.options.all_contrasts else (scan.case_name,)

    def _find_group_masks(self, scans: Sequence[BidsFile]) -> list[BidsFile]:
        """By default a scan takes its own mask, or else one drawn on another contrast."""
        first, key = scans[0], self._get_group_key(scans[0])
        masks = [
            mask for mask, owners in self.owners.items() if key in map(self._get_group_key, owners)
        ]
        if masks or self.options.longitudinal or self.options.all_contrasts:
            return masks
        return [
            mask
            for mask, owners in self.owners.items()
            if any(_is_other_contrast(owner, first) for owner in owners)
        ]

    def _find_error(self, scans: Sequence[BidsFile], masks: Sequence[BidsFile]) -> str:
        for scan in scans:
            if scan.error_message:
                return scan.error_message
            if len(copies := [other for other in scans if other.case_name == scan.case_name]) > 1:
                return f"One scan has several files: {_join_paths(copies)}. Remove all but one."
        is_joint = self.options.longitudinal or self.options.all_contrasts
        for mask in masks:
            owners = self.owners[mask]
            if len({(owner.acquisition, owner.suffix) for owner in owners}) > 1:
                return (
                    f"{mask.path} fits several scans: {_join_paths(owners)}. "
                    "Add the session, run and modality of its own scan to its name."
                )
            rivals = [other for other in masks if not is_joint or self.owners[other] == owners]
            if len(rivals) > 1:
                scan = owners[0] if is_joint else scans[0]
                return f"{scan.path} has several lesion masks: {_join_paths(rivals)}. {CHOOSE_MASK}"
        return ""

    def _get_drawn_on(self, mask: BidsFile, scans: Sequence[BidsFile]) -> Path | None:
        """A mask whose name has no modality was drawn on the contrast whose grid it has."""
        owners = self.owners[mask]
        owner = scans[0] if scans[0] in owners else owners[0]
        contrasts = [scan for scan in self.all_scans if _is_other_contrast(scan, owner)]
        if contrasts and not mask.modality:
            owner = next((scan for scan in (owner, *contrasts) if _share_grid(mask, scan)), owner)
        return None if list(scans) == [owner] else owner.path

    def _exclude_unmasked_scan(self, scan: BidsFile) -> Exclusion:
        """A scan is no control while a file of its session looks like its lesion mask."""
        masks, candidates = (
            [file for file in files if file.session in (None, scan.session)]
            for files in (self.unused_masks, self.candidates)
        )
        message = f"{scan.path} has no lesion mask."
        message += _describe_candidates([file.path for file in masks + candidates])
        has_hint = not self.options.mask_pattern and any(f.mentions_lesion for f in candidates)
        if masks or has_hint:
            return Exclusion(scan.case_name, "failed", message, scan.path)
        if self.options.skip_unmasked:
            return Exclusion(scan.case_name, "skipped", message, scan.path)
        message += " If it has no lesion, pass --skip-unmasked."
        return Exclusion(scan.case_name, "failed", message, scan.path)

    def _is_orphan(self, mask: BidsFile) -> bool:
        """False for a session's additional mask: in a template space, or on another contrast."""
        targets = [scan for scan in self.targets if mask.session in (None, scan.session)]
        has_space = any(scan.space == mask.space for scan in targets)
        return not targets or bool(mask.error_message) or (has_space and not self.owners[mask])

    def _explain_orphan(self, mask: BidsFile) -> str:
        if owners := self.owners[mask]:
            return (
                f"{mask.path} was drawn on {owners[0].path}, whose session has no T1w scan. "
                "Pass --all-contrasts or --longitudinal."
            )
        return mask.error_message or f"{mask.path} matches no {mask.modality or 'T1w'} scan."


def _is_other_contrast(scan: BidsFile, target: BidsFile) -> bool:
    is_same_session = (scan.space, scan.session) == (target.space, target.session)
    return is_same_session and scan.suffix != target.suffix


def _share_grid(mask: BidsFile, scan: BidsFile) -> bool:
    """Reads only the headers. A file that cannot be read is reported by its job."""
    with suppress(OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError):
        first, second = (cast(SpatialImage, nib.load(file.path)) for file in (mask, scan))
        return is_same_grid(first.shape[:3], first.affine, second.shape[:3], second.affine)
    return False


def _join_paths(files: Iterable[BidsFile]) -> str:
    return " and ".join(str(file.path) for file in files)


def _describe_candidates(paths: Sequence[Path]) -> str:
    if not paths:
        return ""
    return (
        f" Unused candidates: {', '.join(map(str, paths))}. "
        "A mask must be in anat/ and have its scan's entities; "
        "--mask-pattern accepts any other name."
    )
