"""Plan a run on BraTS case directories, or on a table of scan and mask paths."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from catch_mri.core.errors import ConfigError, InputError
from catch_mri.io.brats import find_cases, list_unused_images
from catch_mri.io.json_files import escape_surrogates
from catch_mri.workflows.cohort.manifest import (
    LONGITUDINAL_MESSAGE,
    Row,
    group_rows,
    name_rows,
    read_rows,
)
from catch_mri.workflows.cohort.plan import Exclusion, Plan
from catch_mri.workflows.cohort.resume_cache import CACHE_DIRECTORY
from catch_mri.workflows.jobs import Job, MaskSource, ScanJob, Writer
from catch_mri.workflows.sidecars import ImageKind, plan_image_outputs
from catch_mri.workflows.writers import serialize_transform


@dataclass(frozen=True, slots=True)
class BatchOutputs:
    directory: Path
    uncertainty: bool = False
    used_mask: bool = False
    images_only: bool = False

    def plan_outputs(
        self, name: str, filled_suffix: str, *, has_transform: bool = False
    ) -> dict[Path, Writer]:
        prefix = self.directory / name
        images: dict[ImageKind, Path | None] = {
            "filled": Path(f"{prefix}-{filled_suffix}.nii.gz"),
            "uncertainty": Path(f"{prefix}-uncertainty.nii.gz") if self.uncertainty else None,
            "mask": Path(f"{prefix}-mask-used.nii.gz") if self.used_mask else None,
        }
        outputs = plan_image_outputs(images, inputs=[])
        if has_transform:
            outputs[Path(f"{prefix}-transform.tfm")] = serialize_transform
        return {
            path: writer
            for path, writer in outputs.items()
            if path in images.values() or not self.images_only
        }


def plan_batch(
    source: Path, outputs: BatchOutputs, *, longitudinal: bool = False, skip_unmasked: bool = False
) -> Plan:
    if source.is_dir():
        if longitudinal:
            raise ConfigError(LONGITUDINAL_MESSAGE)
        return _plan_brats_cases(source, outputs, skip_unmasked)
    rows = read_rows(source)
    groups = group_rows(rows, longitudinal)
    names = name_rows(groups, source)
    jobs, exclusions = [], []
    for group in groups:
        scans = {names[row]: row.scan for row in group if row in names}
        masks = [row.mask for row in group if row.mask]
        if message := _find_table_error(group, source):
            is_control = skip_unmasked and not masks and all(scans.values())
            exclusions += [
                Exclusion(name, "skipped" if is_control else "failed", message, scan, masks)
                for name, scan in scans.items()
            ]
        else:
            jobs.append(_build_table_job(group, names, outputs))
    return Plan(source, jobs, exclusions)


def _find_table_error(group: Sequence[Row], table: Path) -> str:
    for row in group:
        if not row.scan:
            return f"{table}, line {row.line_number}: the scan path is missing."
    location = f"{table}, line {group[0].line_number}"
    if not any(row.mask for row in group):
        return f"{location}: the mask path is missing."
    if len({row.guide for row in group if row.guide}) > 1:
        return f"{location}: subject {group[0].subject} has several guides. Give one."
    scans = {row.scan for row in group}
    transforms: dict[Path, Path] = {}
    for row in group:
        if not row.transform:
            continue
        location = f"{table}, line {row.line_number}"
        if not (scan := _get_moving_scan(row, is_joint=len(scans) > 1)):
            return f"{location}: the transform needs a mask_on or guide scan in its row."
        if transforms.setdefault(scan, row.transform) != row.transform:
            return f"{location}: {scan} has several transforms. Give one."
        if len(scans) > 1 and transforms.keys() >= scans:
            return f"{location}: every scan has a transform. Give none for the fixed scan."
    return ""


def _get_moving_scan(row: Row, *, is_joint: bool) -> Path | None:
    """The scan to which the row's transform applies."""
    return row.scan if is_joint else row.mask_on or row.guide


def _build_table_job(group: Sequence[Row], names: dict[Row, str], outputs: BatchOutputs) -> Job:
    paths = {names[row]: row.scan for row in group if row.scan and row in names}
    scans = [
        ScanJob(name, path, outputs.plan_outputs(name, "inpainted", has_transform=len(paths) > 1))
        for name, path in paths.items()
    ]
    masks = []
    for mask in dict.fromkeys(row.mask for row in group if row.mask):
        rows = [row for row in group if row.mask == mask]
        # A mask that is repeated on several rows belongs to the scan whose grid it has.
        drawn_on = rows[0].scan if len(scans) > 1 and len(rows) == 1 else None
        masks.append(MaskSource(mask, next((row.mask_on for row in rows if row.mask_on), drawn_on)))
    moving_scans = {row: _get_moving_scan(row, is_joint=len(scans) > 1) for row in group}
    transforms = {
        scan: row.transform for row, scan in moving_scans.items() if scan and row.transform
    }
    fixed_scans = (scan.path for scan in scans if transforms and scan.path not in transforms)
    return Job(
        scans[0].name,
        scans,
        masks,
        guide=next((row.guide for row in group if row.guide), None),
        transforms=transforms,
        reference=next(fixed_scans, None),
    )


def _plan_brats_cases(root: Path, outputs: BatchOutputs, skip_unmasked: bool) -> Plan:
    cases = find_cases(root)
    unused_by_directory = defaultdict(list)
    for path in list_unused_images(root, cases):
        unused_by_directory[path.parent].append(path)

    jobs, exclusions, unused_files = [], [], []
    for case in cases:
        name = escape_surrogates(case.id)
        try:
            scan = case.find_file("t1n-voided") or case.find_file("t1n")
            has_other_mask = case.find_file("seg") or case.directory in unused_by_directory
            if skip_unmasked and scan and not (case.find_file("mask") or has_other_mask):
                exclusions.append(Exclusion(name, "skipped", f"{scan} has no lesion mask.", scan))
                continue
            scan, mask = scan or case.require_file("t1n-voided"), case.require_file("mask")
        except InputError as error:
            exclusions.append(Exclusion(name, "failed", str(error)))
        else:
            writers = outputs.plan_outputs(name, "t1n-inference")
            jobs.append(Job.from_scan(name, scan, mask, writers, case_id=name))

    case_ids = {case.id for case in cases}
    shared_directories = {root, *(case.directory for case in cases)}
    own_directories = {case.directory for case in cases if case.directory.resolve().name == case.id}
    for directory, paths in unused_by_directory.items():
        is_inside_case = not own_directories.isdisjoint((directory, *directory.parents))
        if is_inside_case or (directory / CACHE_DIRECTORY).is_dir():
            unused_files += paths
        else:
            is_shared = directory in shared_directories
            exclusions += _exclude_misnamed_images(root, paths, case_ids, is_shared=is_shared)
    return Plan(root, jobs, exclusions, unused_files)


def _exclude_misnamed_images(
    root: Path, paths: Sequence[Path], case_ids: Collection[str], *, is_shared: bool
) -> list[Exclusion]:
    """One failure for a directory without a case, or for each file beside other cases' files."""
    groups = {path: [path] for path in paths} if is_shared else {paths[0].parent: list(paths)}
    exclusions = []
    for location, files in groups.items():
        name = escape_surrogates(location.relative_to(root).as_posix())
        message = (
            f"No case uses {', '.join(map(str, files))}. "
            "Expected <id>-t1n[-voided].nii.gz and <id>-mask.nii.gz; for other names, use a table."
        )
        exclusions.append(Exclusion(f"{name}/" if name in case_ids else name, "failed", message))
    return exclusions
