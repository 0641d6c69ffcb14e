"""What a cohort run will do with each of its inputs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from catch_mri.workflows.jobs import Job


@dataclass(frozen=True, slots=True)
class Exclusion:
    """A listed case that has no job."""

    name: str
    status: Literal["failed", "skipped"]
    message: str
    scan: Path | None = None
    masks: Sequence[Path] = ()


@dataclass(frozen=True)
class Plan:
    source: Path  # the table, the directory of cases or the BIDS dataset
    jobs: Sequence[Job]
    exclusions: Sequence[Exclusion] = ()
    unused_files: Sequence[Path] = ()  # possible scans or masks that belong to no case
    is_complete: bool = True  # False if a selector left out part of the source

    @property
    def source_directory(self) -> Path:
        return self.source if self.source.is_dir() else self.source.parent

    @cached_property
    def real_input_paths(self) -> frozenset[str]:
        return frozenset(os.path.realpath(path) for job in self.jobs for path in job.input_paths)

    @property
    def case_names(self) -> list[str]:
        names = [scan.name for job in self.jobs for scan in job.scans]
        return names + [exclusion.name for exclusion in self.exclusions]
