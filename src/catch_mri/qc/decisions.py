"""Review decisions, as the review page exports them."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from catch_mri.core.errors import InputError
from catch_mri.io.tables import read_records, serialize_csv
from catch_mri.qc.results import Checks

DECISIONS_FILE = "catch-decisions.csv"
COLUMNS = ("case", "decision", "note", "fingerprint", "time")
DECISION_VALUES = ("accept", "reject", "")


@dataclass(frozen=True, slots=True)
class Decision:
    decision: str  # one of DECISION_VALUES; empty for a note alone, or a withdrawn decision
    note: str
    fingerprint: str  # of the fill that was reviewed
    time: str  # ISO 8601 in UTC, so that later times sort later; may be empty


def read_decisions(path: Path, default_time: str = "") -> dict[str, Decision]:
    """The latest decision for each case name in a table. A row may omit its time."""
    records = read_records(
        path, {column: (column,) for column in COLUMNS}, ("case", "decision", "fingerprint")
    )
    return merge_decisions(
        *(
            {record["case"]: _parse_decision(record, f"{path}, line {line_number}", default_time)}
            for line_number, record in records.items()
        )
    )


def merge_decisions(*tables: Mapping[str, Decision]) -> dict[str, Decision]:
    """Keep the latest decision for each case. The later table wins a tie."""
    merged: dict[str, Decision] = {}
    for table in tables:
        for name, decision in table.items():
            if name not in merged or decision.time >= merged[name].time:
                merged[name] = decision
    return merged


def serialize_decisions(decisions: Mapping[str, Decision]) -> bytes:
    rows = [
        (name, decision.decision, decision.note, decision.fingerprint, decision.time)
        for name, decision in sorted(decisions.items())
    ]
    return serialize_csv([COLUMNS, *rows])


def find_decision(
    decisions: Mapping[str, Decision], case_name: str, checks: Checks | None
) -> Decision | None:
    """The case's decision, unless it was made about another fill."""
    decision = decisions.get(case_name)
    if decision and checks and decision.fingerprint == checks.fingerprint:
        return decision
    return None


def select_current_decisions(
    decisions: Mapping[str, Decision], checks: Mapping[str, Checks | None]
) -> dict[str, Decision]:
    """The decisions that were made on each case's current fill. Both mappings are by case name."""
    matches = {name: find_decision(decisions, name, checks.get(name)) for name in decisions}
    return {name: decision for name, decision in matches.items() if decision}


def _parse_decision(record: Mapping[str, str], location: str, default_time: str) -> Decision:
    decision, time = record["decision"].lower(), record["time"] or default_time
    if decision not in DECISION_VALUES:
        raise InputError(
            f"{location}: decision is '{record['decision']}'; expected accept, reject or nothing."
        )
    for column in ("case", "fingerprint"):
        if not record[column]:
            raise InputError(
                f"{location}: {column} is empty. Export the table from the review page."
            )
    try:
        if time:
            time = datetime.fromisoformat(time).astimezone(UTC).isoformat(timespec="milliseconds")
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{location}: time is '{time}'; expected ISO 8601, such as 2027-01-31T09:30:00Z."
        ) from error
    return Decision(decision, record["note"], record["fingerprint"], time.replace("+00:00", "Z"))
