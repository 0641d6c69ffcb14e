"""The one job runner, behind every command that fills scans."""

__lazy_modules__ = ["catch_mri.inference.inpainter", "catch_mri.workflows.filling"]  # torch

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from catch_mri.core.options import Options
from catch_mri.inference.inpainter import Inpainter
from catch_mri.inputs.person import MaskSource, Person, read_person
from catch_mri.inputs.transform_files import IDENTITY
from catch_mri.io.files import FileContents, check_outputs, write_files
from catch_mri.io.images import list_image_files, loses_precision
from catch_mri.workflows.filling import fill_person
from catch_mri.workflows.result import ScanResult

__all__ = [
    "Job",
    "MaskSource",
    "ScanJob",
    "Writer",
    "check_jobs",
    "fill_job",
    "read_job",
    "run_job",
    "write_job",
]

Writer = Callable[[ScanResult, Path], FileContents]


@dataclass(frozen=True, slots=True)
class ScanJob:
    name: str
    path: Path
    outputs: Mapping[Path, Writer] = field(default_factory=dict)  # the filled scan comes first

    @property
    def output_paths(self) -> list[Path]:
        return [part for path in self.outputs for part in list_image_files(path)]


@dataclass(frozen=True, slots=True)
class Job:
    """The scans of one person, in any contrasts and from any visits."""

    name: str
    scans: Sequence[ScanJob]
    masks: Sequence[MaskSource]  # every scan gets their union
    guide: Path | None = None  # a scan from before the lesion
    transforms: Mapping[Path, Path] = field(default_factory=dict)  # by scan; replaces registration
    case_id: str = ""  # a BraTS id, which enters the seed
    reference: Path | None = None  # the scan to fill first; None chooses the best

    @classmethod
    def from_scan(
        cls,
        name: str,
        scan: Path,
        mask: Path,
        outputs: Mapping[Path, Writer],
        *,
        case_id: str = "",
    ) -> Self:
        scan_job = ScanJob(name, scan, outputs)
        return cls(name, [scan_job], [MaskSource(mask)], case_id=case_id)

    @property
    def input_paths(self) -> list[Path]:
        sources = [
            *(scan.path for scan in self.scans),
            *(source for mask in self.masks for source in (mask.mask, mask.drawn_on)),
            self.guide,
        ]
        images = [part for s in sources if isinstance(s, Path) for part in list_image_files(s)]
        spm_poses = (path.with_suffix(".mat") for path in images if path.suffix == ".hdr")
        transforms = (path for path in self.transforms.values() if path != IDENTITY)
        return list(dict.fromkeys([*images, *filter(Path.exists, spm_poses), *transforms]))

    @property
    def output_paths(self) -> list[Path]:
        return [path for scan in self.scans for path in scan.output_paths]


def run_job(job: Job, options: Options) -> tuple[ScanResult, ...]:
    """Take a person's scans from their files to the filled files."""
    check_jobs([job], options)
    person = read_job(job, options)  # read -> align
    inpainter = Inpainter(options)  # after the inputs' checks, since importing torch takes seconds
    # conform -> predict mean -> sample -> restore -> composite
    results = fill_job(job, person, inpainter)
    write_job(job, results)
    return results


def check_jobs(jobs: Sequence[Job], options: Options) -> None:
    """Raise `OutputError` if a job would write a file that any job reads or writes."""
    inputs = [path for job in jobs for path in job.input_paths]
    inputs += [Path(options.weights)] if options.weights else []
    check_outputs((path for job in jobs for path in job.output_paths), inputs)


def read_job(job: Job, options: Options) -> Person:
    return read_person(
        [scan.path for scan in job.scans],
        job.masks,
        options,
        guide=job.guide,
        reference=job.reference,
        transforms=list(job.transforms.items()),
    )


def fill_job(
    job: Job, person: Person, inpainter: "Inpainter", *, checks: bool = True
) -> tuple[ScanResult, ...]:
    """One result for each of `job.scans`, with every warning that the writers must record."""
    results = fill_person(person, inpainter, case_id=job.case_id, checks=checks)
    return tuple(
        replace(
            result,
            name=scan.name,
            warnings=result.warnings + _get_precision_warnings(scan, result),
        )
        for scan, result in zip(job.scans, results, strict=True)
    )


def write_job(job: Job, results: Sequence[ScanResult]) -> None:
    """Write all of the job's files, or none."""
    contents: dict[Path, bytes] = {}
    for scan, result in zip(job.scans, results, strict=True):
        for path, writer in scan.outputs.items():
            contents |= writer(result, path)
    write_files(contents)


def _get_precision_warnings(scan: ScanJob, result: ScanResult) -> tuple[str, ...]:
    path = next(iter(scan.outputs), None)
    if path is None or not loses_precision(result.filled, path):
        return ()
    return (f"{path.name} holds the values as float32; NIfTI would be exact.",)
