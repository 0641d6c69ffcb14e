"""The summary table, the review page and the methods paragraph of an output directory."""

__lazy_modules__ = ["catch_mri.qc.page"]

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from catch_mri.io.files import write_files
from catch_mri.io.tables import serialize_csv
from catch_mri.qc.decisions import (
    DECISIONS_FILE,
    Decision,
    read_decisions,
    select_current_decisions,
)
from catch_mri.qc.page import render_page
from catch_mri.qc.provenance import METHODS_FILE, describe_methods
from catch_mri.qc.results import ReviewCase
from catch_mri.workflows.cohort.outcome import Outcome
from catch_mri.workflows.cohort.resume_cache import ResumeCache

SUMMARY_FILE, QC_PAGE_FILE = "catch-summary.csv", "catch-qc.html"
REPORT_FILES = (SUMMARY_FILE, QC_PAGE_FILE, METHODS_FILE)


@dataclass(frozen=True, slots=True)
class Summary:
    outcomes: Sequence[Outcome]
    decisions: Mapping[str, Decision]  # by case name, without expired ones
    warnings: Sequence[str] = ()

    def build_row(self, outcome: Outcome) -> dict[str, Any]:
        checks, decision = outcome.checks, self.decisions.get(outcome.name)
        messages = [outcome.error_message, *outcome.flags, *outcome.warnings]
        return {
            "case": outcome.name,
            "status": outcome.status,
            "verdict": outcome.verdict,
            "lesion_ml": outcome.given_volume_ml,
            "self_test_error": checks.error if checks else None,
            "noise": checks.noise if checks else None,
            "messages": " ".join(filter(None, messages)),
            "scan": outcome.scan,
            "mask": "; ".join(outcome.masks),
            "output": outcome.output,
            "mask_used": outcome.used_mask,
            "filled_ml": outcome.used_volume_ml,
            "mask_check": checks.mask_status if checks else "",
            "lesion_count": checks.lesion_count if checks and checks.fingerprint else None,
            "flagged_lesions": checks.flagged_lesion_count
            if checks and checks.fingerprint
            else None,
            "decision": decision.decision if decision else "",
            "note": decision.note if decision else "",
        }

    def get_reviewed_verdict(self, outcome: Outcome) -> str:
        """For `--fail-on`, a reviewer's decision overrides the checks."""
        decision = self.decisions[outcome.name].decision if outcome.name in self.decisions else ""
        return {"accept": "ok", "reject": "doubtful"}.get(decision, outcome.verdict)


def write_summary(cache: ResumeCache, run_names: Collection[str], has_review_page: bool) -> Summary:
    """Summarize every case in the cache. `run_names` are the cases of the current run."""
    directory = cache.output_directory
    with cache.acquire_lock(SUMMARY_FILE):  # the last of several array tasks must also write last
        outcomes = _list_outcomes(cache, run_names)
        stored = read_stored_decisions(directory)
        decisions = select_current_decisions(stored, {each.name: each.checks for each in outcomes})
        summary = Summary(outcomes, decisions, _describe_mixed_settings(outcomes))
        contents = {directory / SUMMARY_FILE: _serialize_table(summary)}
        if settings := [outcome.settings for outcome in outcomes if outcome.output]:
            contents[directory / METHODS_FILE] = describe_methods(settings).encode()
        if has_review_page:
            cases = (_build_review_case(cache, outcome) for outcome in outcomes)
            contents[directory / QC_PAGE_FILE] = render_page(cases, decisions=stored)
        write_files(contents)
        remove_summary(directory, keep=contents)
    return summary


def remove_summary(directory: Path, keep: Collection[Path] = ()) -> None:
    for path in {directory / name for name in REPORT_FILES} - set(keep):
        path.unlink(missing_ok=True)


def read_stored_decisions(directory: Path) -> dict[str, Decision]:
    path = directory / DECISIONS_FILE
    return read_decisions(path) if path.exists() else {}


def _list_outcomes(cache: ResumeCache, run_names: Collection[str]) -> list[Outcome]:
    outcomes = []
    for entry in cache.iterate_entries():
        outcome = entry.outcome
        if outcome.output and not cache.has_result(entry):
            continue  # the user deleted the result
        if outcome.status in ("filled", "unchanged") and outcome.name not in run_names:
            outcome = replace(outcome, status="earlier run")
        outcomes.append(outcome)
    return sorted(outcomes, key=lambda outcome: outcome.name)


def _describe_mixed_settings(outcomes: Sequence[Outcome]) -> list[str]:
    values: dict[str, set[str]] = {}
    for outcome in outcomes:
        for key, value in outcome.settings.items():
            values.setdefault(key, set()).add(str(value))
    keys = [key for key in values if len(values[key]) > 1]
    message = (
        f"The results in this directory were made with different settings ({', '.join(keys)}). "
        f"{SUMMARY_FILE} lists each case's settings; refill all cases to make them comparable."
    )
    return [message] if keys else []


def _serialize_table(summary: Summary) -> bytes:
    rows = [outcome.settings | summary.build_row(outcome) for outcome in summary.outcomes]
    fixed_columns = summary.build_row(Outcome("", "pending"))
    columns = list(dict.fromkeys([*fixed_columns, *(key for row in rows for key in row)]))
    cells = ([_format_cell(row.get(column)) for column in columns] for row in rows)
    return serialize_csv([columns, *cells])


def _format_cell(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) and value >= 0 else value


def _build_review_case(cache: ResumeCache, outcome: Outcome) -> ReviewCase:
    thumbnail = cache.get_thumbnail_path(outcome.name)
    return ReviewCase(
        outcome.name,
        outcome.verdict,
        scan=outcome.scan,
        masks=outcome.masks,
        volume_ml=outcome.used_volume_ml,
        checks=outcome.checks,
        warnings=outcome.warnings,
        error_message=outcome.error_message,
        settings=outcome.settings,
        thumbnail=thumbnail.read_bytes() if thumbnail.exists() else b"",
    )
