"""The review page: one offline HTML file for any number of cases, the worst first."""

import hashlib
from base64 import b64encode
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from catch_mri.io.templates import load_template
from catch_mri.qc.decisions import COLUMNS, DECISIONS_FILE, Decision, find_decision
from catch_mri.qc.provenance import describe_methods, strip_directories
from catch_mri.qc.results import VERDICTS, Checks, ReviewCase
from catch_mri.qc.slices import decode_slices, get_slices_path

SCRIPT_FILES = ("viewer.js", "page.js")


def render_page(
    cases: Iterable[ReviewCase],
    *,
    slices: Mapping[str, bytes] | None = None,
    decisions: Mapping[str, Decision] | None = None,
) -> bytes:
    """Cases named in `slices` are embedded; the others load from `get_slices_path` on demand."""
    ordered = sorted(cases, key=_compute_sort_key)
    script = "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in SCRIPT_FILES)
    page = load_template("qc/page.html").render(
        review={
            "cases": [_describe_case(case, slices or {}, decisions or {}) for case in ordered],
            "columns": COLUMNS,
            "exportName": DECISIONS_FILE,
        },
        methods=describe_methods(case.settings for case in ordered),
        script=script,
        script_digest=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")


def list_messages(case: ReviewCase) -> list[tuple[str, str]]:
    """The case's messages without local directories, each with the verdict that it causes."""
    groups = {
        "failed": [case.error_message] if case.error_message else [],
        "doubtful": case.checks.flags if case.checks else [],
        "warning": case.warnings,
    }
    return [
        (verdict, strip_directories(message, [case.scan, *case.masks]))
        for verdict, messages in groups.items()
        for message in messages
    ]


def _compute_sort_key(case: ReviewCase) -> tuple[int, float, str]:
    return -VERDICTS.index(case.verdict), -(case.checks or Checks()).priority, case.name


def _describe_case(
    case: ReviewCase, slices: Mapping[str, bytes], decisions: Mapping[str, Decision]
) -> dict[str, Any]:
    checks = case.checks or Checks()
    decision = find_decision(decisions, case.name, case.checks)
    return {
        "name": case.name,
        "verdict": case.verdict,
        "files": [Path(path).name for path in (case.scan, *case.masks) if path],
        "volume": case.volume_ml,
        "messages": list_messages(case),
        "maskStatus": checks.mask_status,
        "error": checks.error,
        "noise": checks.noise,
        "fill": case.settings.get("fill"),
        "fingerprint": checks.fingerprint,
        "decision": asdict(decision) if decision else None,
        "hasExpired": case.name in decisions and not decision,
        "slices": decode_slices(slices[case.name]) if case.name in slices else None,
        "slicesPath": get_slices_path(case.name).as_posix(),
        "thumbnail": b64encode(case.thumbnail).decode(),
    }
