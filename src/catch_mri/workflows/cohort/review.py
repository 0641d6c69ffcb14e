"""`catch review`: merge a reviewer's decisions into an output directory."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from catch_mri.core.errors import InputError
from catch_mri.io.files import write_files
from catch_mri.qc.decisions import (
    DECISIONS_FILE,
    merge_decisions,
    read_decisions,
    select_current_decisions,
    serialize_decisions,
)
from catch_mri.workflows.cohort.resume_cache import ResumeCache
from catch_mri.workflows.cohort.summary import (
    SUMMARY_FILE,
    Summary,
    read_stored_decisions,
    write_summary,
)


def review_cohort(directory: Path, tables: Sequence[Path]) -> Summary:
    """Merge decisions exported by the review page, and rebuild the summary from the cache."""
    cache = ResumeCache(directory)
    checks = {entry.outcome.name: entry.outcome.checks for entry in cache.iterate_entries()}
    if not checks:
        raise InputError(f"{directory} is not an output directory of catch batch or catch bids.")
    now = datetime.now(UTC).isoformat()
    exports = [read_decisions(table, default_time=now) for table in tables]
    names = {name for export in exports for name in export}
    unknown_names = sorted(names - checks.keys())
    if unknown_names and len(unknown_names) == len(names):
        raise InputError(f"No case in {', '.join(map(str, tables))} is a case of {directory}.")
    # A decision on an earlier fill must not displace one on the current fill.
    if imported := merge_decisions(*(select_current_decisions(each, checks) for each in exports)):
        with cache.acquire_lock(SUMMARY_FILE):
            stored = read_stored_decisions(directory)
            merged = stored | merge_decisions(select_current_decisions(stored, checks), imported)
            write_files({directory / DECISIONS_FILE: serialize_decisions(merged)})
    summary = write_summary(cache, run_names=(), has_review_page=True)
    warnings = list(summary.warnings)
    if unknown_names:
        warnings.append(f"Decisions on unknown cases were ignored: {', '.join(unknown_names)}.")
    if expired := sorted((names & checks.keys()) - imported.keys()):
        warnings.append(f"Decisions on an earlier fill have expired: {', '.join(expired)}.")
    return replace(summary, warnings=warnings)
