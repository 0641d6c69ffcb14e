"""A raw BIDS dataset for fMRIPrep: filled scans under their source names, and links to the rest."""

import gzip
import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from catch_mri.core.errors import OutputError
from catch_mri.io.brats import iterate_visible_files
from catch_mri.io.files import translate_read_errors, write_atomically, write_files
from catch_mri.io.json_files import write_json
from catch_mri.workflows.cohort.bids_files import BidsFile, iterate_images, parse_bids_path
from catch_mri.workflows.cohort.derivatives import (
    BIDS_VERSION,
    DESCRIPTION_FILE,
    GENERATED_BY,
    Derivatives,
    build_link,
    check_dataset_directory,
    read_description,
    write_bidsignore,
)
from catch_mri.workflows.cohort.outcome import Outcome
from catch_mri.workflows.cohort.paths import resolve_location
from catch_mri.workflows.cohort.resume_cache import ResumeCache

UNLINKED_NAMES = ("derivatives", "sourcedata", DESCRIPTION_FILE)


@dataclass(frozen=True, slots=True)
class FmriprepDataset:
    directory: Path
    derivatives: Derivatives

    def check_directory(self) -> None:
        output_directory = self.derivatives.output_directory
        check_dataset_directory(self.directory, self.derivatives.dataset, "raw")
        resolved, results = self.directory.resolve(), output_directory.resolve()
        if resolved.is_relative_to(results) or results.is_relative_to(resolved):
            raise OutputError(f"--fmriprep {self.directory} overlaps {output_directory}.")
        links = read_description(self.directory).get("DatasetLinks")
        if links != self._build_links() and any(self.directory.glob("sub-*")):
            raise OutputError(
                f"{self.directory} contains the subjects of another dataset or output directory. "
                "Choose a new directory for --fmriprep."
            )

    def export_subjects(self, case_names: Collection[str]) -> list[str]:
        """Export the subjects of these cases. Returns those omitted for lack of a current fill."""
        cache, source = ResumeCache(self.derivatives.output_directory), self.derivatives.dataset
        with cache.acquire_lock(DESCRIPTION_FILE):
            self._write_top_level_files()
            outcomes: dict[str, dict[str, Outcome]] = defaultdict(dict)
            for entry in cache.iterate_entries():
                outcomes[_get_subject(entry.outcome.name)][entry.outcome.name] = entry.outcome
            subjects = sorted({_get_subject(name) for name in case_names})
            scans = defaultdict(list)
            for image in iterate_images(source, subjects):
                if image.is_scan:
                    scans[_get_subject(image.case_name)].append(image)
            return [
                subject
                for subject in subjects
                if (source / subject).is_dir()
                and not self._export_subject(subject, scans[subject], outcomes[subject])
            ]

    def _write_top_level_files(self) -> None:
        source = self.derivatives.dataset
        description = {"Name": source.resolve().name, "BIDSVersion": BIDS_VERSION}
        description |= read_description(source)
        description.pop("DatasetDOI", None)
        fields = {"DatasetType": "raw", "GeneratedBy": [GENERATED_BY]}
        links = {"DatasetLinks": self._build_links()}
        write_json(self.directory / DESCRIPTION_FILE, description | fields | links)
        write_bidsignore(self.directory, ["*lesion_roi.nii.gz"], source)
        for path in source.iterdir():
            if not path.name.startswith((".", "sub-")) and path.name not in UNLINKED_NAMES:
                _create_link(self.directory / path.name, path)

    def _build_links(self) -> dict[str, str]:
        return {"catch": build_link(self.derivatives.output_directory, self.directory)}

    def _export_subject(
        self, subject: str, scans: list[BidsFile], outcomes: dict[str, Outcome]
    ) -> bool:
        """fMRIPrep merges a subject's scans, so either all are filled or none has a lesion."""
        source, results = self.derivatives.dataset, self.derivatives.output_directory
        files = [
            path
            for path in iterate_visible_files(source / subject)
            if parse_bids_path(path, source).suffix != "roi"  # fMRIPrep accepts only one
        ]
        self._remove_subject(subject, scans)
        cases = {scan: outcomes.get(scan.case_name) for scan in scans}
        filled = {
            scan: case
            for scan, case in cases.items()
            if case and case.output and not case.error_message  # a retained result is outdated
        }
        is_control = all(case and case.status == "skipped" for case in cases.values())
        has_failure = any(case.error_message and not case.output for case in outcomes.values())
        if has_failure or not (is_control or len(filled) == len(scans)):
            return False
        replacements = {scan.path: results / case.output for scan, case in filled.items()}
        for path in files:
            destination = self.directory / path.relative_to(source)
            if path in replacements and not path.name.endswith(".gz"):  # scans.tsv lists the name
                with translate_read_errors(replacements[path]):
                    write_files({destination: gzip.decompress(replacements[path].read_bytes())})
            else:
                _create_link(destination, replacements.get(path, path))
        # fMRIPrep aligns a subject's T1w scans to the first one.
        if reference := next((scan for scan in filled if scan.suffix == "T1w"), None):
            stem = subject + (f"_ses-{reference.session}" if reference.session else "")
            directory = self.directory / reference.path.parent.relative_to(source)
            mask = results / filled[reference].used_mask
            _create_link(directory / f"{stem}_label-lesion_roi.nii.gz", mask)
        return True

    def _remove_subject(self, subject: str, scans: list[BidsFile]) -> None:
        """Remove what an earlier export created: links, decompressed scans, empty directories."""
        copies = {
            self.directory / scan.path.relative_to(self.derivatives.dataset) for scan in scans
        }
        for directory, _, names in (self.directory / subject).walk(top_down=False):
            for path in (directory / name for name in names):
                if path.is_symlink() or path in copies:
                    path.unlink()
            if not any(directory.iterdir()):
                directory.rmdir()


def _get_subject(case_name: str) -> str:
    return case_name.partition("_")[0]


def _create_link(path: Path, target: Path) -> None:
    """A relative symbolic link. A regular file that the user put at `path` is kept."""
    if path.is_symlink() or not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.symlink_to(
                os.path.relpath(resolve_location(target), path.parent.resolve())
            )
