"""Commit each case's files and cache entry, so that no finished result is lost."""

__lazy_modules__ = ["catch_mri.qc.slices"]

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from catch_mri.core.errors import OutputError
from catch_mri.io.files import write_files
from catch_mri.qc.provenance import strip_directories
from catch_mri.qc.slices import get_slices_path
from catch_mri.workflows.cohort.digests import get_digests
from catch_mri.workflows.cohort.outcome import Outcome, Status
from catch_mri.workflows.cohort.ownership import check_owner, has_same_scan_content
from catch_mri.workflows.cohort.paths import to_portable_path
from catch_mri.workflows.cohort.plan import Exclusion, Plan
from catch_mri.workflows.cohort.resume_cache import CacheEntry, ResumeCache
from catch_mri.workflows.jobs import Job, ScanJob, write_job
from catch_mri.workflows.result import ScanResult
from catch_mri.workflows.writers import serialize_slices, serialize_used_mask

PENDING_MESSAGE = "No run has finished this case yet."
RETAINED_MESSAGE = "The earlier result was kept."
REPLACED_MESSAGE = "The scan has changed since the earlier result, which was renamed to *.stale."


@dataclass(frozen=True, slots=True)
class Recorder:
    cache: ResumeCache
    plan: Plan
    has_review_page: bool

    def record_pending(self, jobs: Iterable[Job]) -> None:
        """The cases of a process that is killed later must still appear in the summary."""
        for job in jobs:
            with self.cache.acquire_lock(job.name):
                for scan in job.scans:
                    entry = self.cache.read_entry(scan.name)
                    if not (entry and self.cache.has_result(entry)):
                        outcome = self.build_outcome(job, scan, "pending", PENDING_MESSAGE)
                        self._write_entry(CacheEntry(outcome), job.input_paths)

    def remove_unlisted_failures(self) -> None:
        """Forget cases without a result that this source once listed and no longer lists."""
        location, names = self.cache.hash_location(self.plan.source), set(self.plan.case_names)
        for entry in self.cache.iterate_entries() if self.plan.is_complete else ():
            is_unlisted = entry.source_location == location and entry.outcome.name not in names
            if is_unlisted and not entry.outcome.output:
                self.cache.remove_entry(entry.outcome.name)

    def reuse_results(
        self, job: Job, inputs: list[str], settings: dict[str, Any]
    ) -> list[Outcome] | None:
        """The earlier outcomes, if the same inputs and settings made the files that exist."""
        expected = msgspec.json.decode(msgspec.json.encode(settings))  # tuples become lists
        with self.cache.acquire_lock(job.name):
            entries = []
            for scan in job.scans:
                entry = self.cache.read_entry(scan.name)
                if not (
                    entry
                    and entry.inputs == inputs
                    and expected.items() <= entry.outcome.settings.items()
                    # A guide that is also a mask_on scan adds no input.
                    and ("guide" in expected) == ("guide" in entry.outcome.settings)
                    and (not self.has_review_page or self._get_slices_path(scan.name).is_file())
                    and self.cache.has_outputs(entry, scan.output_paths)
                ):
                    return None
                check_owner(self.cache, entry, scan, job)
                located = self.build_outcome(job, scan, "unchanged")  # the inputs may have moved
                outcome = replace(entry.outcome, scan=located.scan, masks=located.masks)
                outcome = replace(outcome, status="unchanged", error_message="")
                location = self.cache.hash_location(scan.path)
                entries.append(replace(entry, outcome=outcome, scan_location=location))
            for entry in entries:
                self._write_entry(entry, job.input_paths)
        return [entry.outcome for entry in entries]

    def commit_results(
        self, job: Job, inputs: list[str], results: Sequence[ScanResult]
    ) -> list[Outcome]:
        pairs = list(zip(job.scans, results, strict=True))
        slices = {
            self._get_slices_path(scan.name): serialize_slices(result)
            for scan, result in (pairs if self.has_review_page else ())
        }
        with self.cache.acquire_lock(job.name):
            replaced_names = self._write_results(job, results)
            write_files(slices)
            outcomes = []
            for scan, result in pairs:
                outcome = self.summarize_result(job, scan, result)
                if scan.name in replaced_names:
                    outcome = replace(outcome, warnings=[*outcome.warnings, REPLACED_MESSAGE])
                digests = self.cache.hash_outputs(scan.output_paths)
                entry = CacheEntry(outcome, inputs, digests, self.cache.hash_location(scan.path))
                self._write_entry(entry, job.input_paths)
                outcomes.append(outcome)
        return outcomes

    def commit_predictions(self, job: Job, results: Sequence[ScanResult]) -> list[Outcome]:
        """Write the results and no entry. The entries of the results they replace are removed."""
        self._write_results(job, results)
        for scan in job.scans:
            self.cache.remove_entry(scan.name)
        return [self.summarize_result(job, *pair) for pair in zip(job.scans, results, strict=True)]

    def _write_results(self, job: Job, results: Sequence[ScanResult]) -> set[str]:
        """Returns the names of the cases whose scan was replaced by another at the same path."""
        entries = [(scan, self.cache.read_entry(scan.name)) for scan in job.scans]
        for scan, entry in entries:  # another process may have finished since the run began
            check_owner(self.cache, entry, scan, job)
        replaced_names = set()
        for scan, entry in entries:
            # In a container, every site's dataset is mounted at the same path.
            if (
                entry
                and self.cache.has_result(entry)
                and not has_same_scan_content(entry, scan.path)
            ):
                self.cache.mark_stale(entry, self.plan.real_input_paths)
                replaced_names.add(scan.name)
        write_job(job, results)
        for scan, entry in entries:
            if entry:
                self.cache.mark_stale(entry, self.plan.real_input_paths, keep=scan.output_paths)
            self._remove_review_images(scan.name)
        return replaced_names

    def record_failure(self, job: Job, inputs: list[str], message: str) -> list[Outcome]:
        """An earlier result becomes stale only if one of its inputs has changed.

        `inputs` is empty if the content of any input is unavailable.
        """
        outcomes = []
        for scan in job.scans:
            outcome = self.build_outcome(job, scan, "failed", message)
            # A full disk or another source's result has been reported in `message` already.
            with suppress(OutputError, OSError), self.cache.acquire_lock(job.name):
                entry = self.cache.read_entry(scan.name)
                check_owner(self.cache, entry, scan, job)
                if entry and _has_changed_input(entry, inputs):
                    self.cache.mark_stale(entry, self.plan.real_input_paths)
                    self._remove_review_images(scan.name)
                outcome = self._record_without_fill(outcome, job.input_paths)
            outcomes.append(outcome)
        return outcomes

    def record_exclusion(self, exclusion: Exclusion) -> Outcome:
        paths = [*filter(None, [exclusion.scan]), *exclusion.masks]
        with self.cache.acquire_lock(exclusion.name):
            return self._record_without_fill(self.summarize_exclusion(exclusion), paths)

    def _record_without_fill(self, outcome: Outcome, paths: Sequence[Path]) -> Outcome:
        entry = self.cache.read_entry(outcome.name)
        if not (entry and self.cache.has_result(entry)):
            entry = CacheEntry(outcome)
        elif outcome.status == "skipped":
            retained = replace(entry.outcome, status="earlier run", error_message="")
            entry = replace(entry, outcome=retained)
        else:
            message = f"{outcome.error_message} {RETAINED_MESSAGE}"
            retained = replace(entry.outcome, status="failed", error_message=message)
            entry = replace(entry, outcome=retained)
        self._write_entry(entry, paths)
        return entry.outcome

    def build_outcome(self, job: Job, scan: ScanJob, status: Status, message: str = "") -> Outcome:
        masks = [self._to_portable_path(m.mask) for m in job.masks if isinstance(m.mask, Path)]
        path = self._to_portable_path(scan.path)
        return Outcome(scan.name, status, path, masks, error_message=message)

    def summarize_result(self, job: Job, scan: ScanJob, result: ScanResult) -> Outcome:
        used_masks = [
            path for path, writer in scan.outputs.items() if writer is serialize_used_mask
        ]
        return replace(
            self.build_outcome(job, scan, "filled"),
            output=self.cache.get_relative_path(scan.output_paths[0]),
            used_mask=self.cache.get_relative_path(used_masks[0]) if used_masks else "",
            given_volume_ml=result.given_volume_ml,
            used_volume_ml=result.used_volume_ml,
            checks=result.assessment,
            warnings=list(result.warnings),
            settings=result.settings,
        )

    def summarize_exclusion(self, exclusion: Exclusion) -> Outcome:
        is_skipped = exclusion.status == "skipped"
        return Outcome(
            exclusion.name,
            exclusion.status,
            self._to_portable_path(exclusion.scan) if exclusion.scan else "",
            list(map(self._to_portable_path, exclusion.masks)),
            warnings=[exclusion.message] if is_skipped else [],
            error_message="" if is_skipped else exclusion.message,
        )

    def _write_entry(self, entry: CacheEntry, paths: Sequence[Path]) -> None:
        paths = [*paths, self.plan.source]
        outcome = replace(
            entry.outcome,
            warnings=[strip_directories(text, paths) for text in entry.outcome.warnings],
            error_message=strip_directories(entry.outcome.error_message, paths),
        )
        location = self.cache.hash_location(self.plan.source)
        self.cache.write_entry(replace(entry, outcome=outcome, source_location=location))

    def _to_portable_path(self, path: Path) -> str:
        return to_portable_path(path, self.cache.output_directory, self.plan.source_directory)

    def _get_slices_path(self, name: str) -> Path:
        return self.cache.output_directory / get_slices_path(name)

    def _remove_review_images(self, name: str) -> None:
        self._get_slices_path(name).unlink(missing_ok=True)
        self.cache.get_thumbnail_path(name).unlink(missing_ok=True)


def _has_changed_input(entry: CacheEntry, inputs: list[str]) -> bool:
    """Whether an input was replaced, not merely added or absent."""
    recorded, current = get_digests(entry.inputs), get_digests(inputs)
    return bool(recorded - current and current - recorded)
