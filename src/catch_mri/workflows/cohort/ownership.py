"""A result belongs to the scan it was made from. No other scan's result may replace it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from catch_mri.core.errors import InputError, OutputError
from catch_mri.io.images import list_image_files, read_volume
from catch_mri.workflows.cohort.digests import describe_inputs, get_digests, hash_inputs
from catch_mri.workflows.cohort.plan import Plan
from catch_mri.workflows.cohort.resume_cache import CacheEntry, ResumeCache
from catch_mri.workflows.jobs import Job, ScanJob

MIN_KEPT_FRACTION = 0.2  # of a scan's tissue voxels in its result; no mask may cover 80%
REMEDY = "Use another output directory or distinct ids, or delete that result."


def has_same_scan_content(entry: CacheEntry, scan: Path) -> bool:
    return get_digests(hash_inputs(list_image_files(scan))) <= get_digests(entry.inputs)


def _is_same_source(cache: ResumeCache, entry: CacheEntry, scan: ScanJob, job: Job) -> bool:
    """Whether `scan` is the entry's scan: at the same location, or moved, or an exact copy."""
    if entry.scan_location == cache.hash_location(scan.path):
        return True
    recorded_scan = cache.output_directory / entry.outcome.scan
    if job.case_id and recorded_scan.parent.resolve() == scan.path.parent.resolve():
        return True  # a BraTS case's t1n and t1n-voided
    try:
        if recorded_scan.exists():
            return get_digests(entry.inputs) <= get_digests(describe_inputs(job))
        return has_same_scan_content(entry, scan.path)
    except InputError:  # the job will fail without writing anything
        return not recorded_scan.exists()


def check_owner(cache: ResumeCache, entry: CacheEntry | None, scan: ScanJob, job: Job) -> None:
    """Raise OutputError if `entry` has a result that `scan` may not replace."""
    if entry is None or not cache.has_result(entry):
        return
    outcome = entry.outcome
    is_same_case = (outcome.name, outcome.output) == (scan.name, _get_output(cache, scan))
    if not (is_same_case and _is_same_source(cache, entry, scan, job)):
        raise OutputError(
            f"{cache.output_directory / outcome.output} was made from another source "
            f"({outcome.scan}), so case {scan.name} ({scan.path}) may not replace it. {REMEDY}"
        )


def claim_outputs(plan: Plan, cache: ResumeCache) -> Plan:
    """Refuse a plan that would replace another source's result.

    If a case's name is taken but its files are not, as when a table repeats a BraTS id, the
    returned plan names it after its output file.
    """
    entries = [entry for entry in cache.iterate_entries() if cache.has_result(entry)]
    outputs = {entry.outcome.name: entry.outcome.output for entry in entries}
    # Some file systems ignore case.
    owners = {name.casefold(): entry for entry in entries for name in entry.outputs}

    def claim_scan(scan: ScanJob, job: Job) -> ScanJob:
        output = _get_output(cache, scan)
        if output in outputs or outputs.get(scan.name, output) != output:
            scan = replace(scan, name=output)
        names = (cache.get_relative_path(path).casefold() for path in scan.output_paths)
        claimed = {owners[name].outcome.name: owners[name] for name in names if name in owners}
        for entry in claimed.values():
            check_owner(cache, entry, scan, job)
        if output.casefold() not in owners:
            _check_unrecorded_result(scan)
        return scan

    jobs = [replace(job, scans=[claim_scan(scan, job) for scan in job.scans]) for job in plan.jobs]
    return replace(plan, jobs=jobs)


def _check_unrecorded_result(scan: ScanJob) -> None:
    """A result without a cache entry, as of `--predictions-only`, is recognized by its voxels."""
    output = scan.output_paths[0]
    if not output.exists():
        return
    with suppress(InputError):  # a damaged result is replaced; the job reports a damaged scan
        filled, source = (np.nan_to_num(read_volume(path).voxels) for path in (output, scan.path))
        is_tissue = source != source.flat[0]
        if filled.shape != source.shape or (
            np.count_nonzero(is_tissue & (filled == source)) < MIN_KEPT_FRACTION * is_tissue.sum()
        ):
            raise OutputError(f"{output} was made from another source than {scan.path}. {REMEDY}")


def _get_output(cache: ResumeCache, scan: ScanJob) -> str:
    return cache.get_relative_path(scan.output_paths[0])
