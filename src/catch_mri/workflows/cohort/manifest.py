"""A table of scans and masks: its rows, the subjects they form, and each case's name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from catch_mri.core.errors import ConfigError, InputError
from catch_mri.inputs.transform_files import IDENTITY
from catch_mri.io.images import strip_extension
from catch_mri.io.tables import read_records, resolve_table_path

TEXT_COLUMNS = {
    "id": ("id", "case", "case_id"),
    "subject": ("subject", "subject_id", "participant", "participant_id", "patient", "patient_id"),
    "session": ("session", "session_id", "visit", "visit_id", "timepoint"),
}
PATH_COLUMNS = {
    "scan": ("scan", "t1", "t1w", "image"),
    "mask": ("mask", "lesion", "lesion_mask"),
    "mask_on": ("mask_on",),
    "guide": ("guide",),
    "transform": ("transform",),
}
MISSING_VALUES = {"", "-", "n/a", "na", "#n/a", "nan", "none", "null"}
LONGITUDINAL_MESSAGE = "--longitudinal needs a table with a subject column."
UNSAFE_NAME_PATTERN = re.compile(r"^\.|[/\\\x00-\x1f]")  # hidden, a path, or with control codes


@dataclass(frozen=True, slots=True)
class Row:
    line_number: int
    id: str
    subject: str
    session: str
    scan: Path | None
    mask: Path | None
    mask_on: Path | None  # the scan that `mask` was drawn on, if not `scan`
    guide: Path | None
    transform: Path | None


def read_rows(table: Path) -> list[Row]:
    def parse_path(cell: str) -> Path | None:
        if cell == IDENTITY.name:
            return IDENTITY
        return None if cell.lower() in MISSING_VALUES else resolve_table_path(table, cell)

    def parse_label(cell: str) -> str:  # rows with a missing subject are not one subject
        return "" if cell.lower() in MISSING_VALUES else cell

    records = read_records(table, TEXT_COLUMNS | PATH_COLUMNS, required=("scan", "mask"))
    return [
        Row(
            line_number,
            cells["id"],
            parse_label(cells["subject"]),
            parse_label(cells["session"]),
            **{column: parse_path(cells[column]) for column in PATH_COLUMNS},
        )
        for line_number, cells in records.items()
    ]


def group_rows(rows: Sequence[Row], longitudinal: bool) -> list[list[Row]]:
    """The rows that are filled together: those of one subject and session."""
    if longitudinal and not any(row.subject for row in rows):
        raise ConfigError(LONGITUDINAL_MESSAGE)
    sessions = defaultdict(list)
    for row in rows:
        sessions[row.subject or row.line_number, "" if longitudinal else row.session].append(row)
    groups = []
    for group in sessions.values():
        # A row with an id and a mask of its own is a complete case.
        is_independent = len({row.mask for row in group if row.id and row.mask}) == len(group)
        groups += [[row] for row in group] if is_independent and not longitudinal else [group]
    return groups


def name_rows(groups: Sequence[Sequence[Row]], table: Path) -> dict[Row, str]:
    """A unique name for each scan's first row. A further row of a scan only adds its mask."""
    rows = [
        row
        for group in groups
        for row in {(row.id, row.scan): row for row in reversed(group)}.values()
    ]
    scan_counts = Counter(row.subject for row in rows)
    max_depth = max(len(_get_path_parts(row, table)) for row in rows)
    for depth in range(1, max_depth + 1):
        names = {row: _build_name(row, table, scan_counts[row.subject], depth) for row in rows}
        counts = Counter(name.casefold() for name in names.values())  # file systems may ignore case
        if len(counts) == len(names):
            break
    for row, name in names.items():
        location = f"{table}, line {row.line_number}"
        if counts[name.casefold()] > 1:
            raise InputError(
                f"{location}: several rows are named {name}. Give each its own id. "
                "To fill several scans of one person together, name that column subject."
            )
        if UNSAFE_NAME_PATTERN.search(name):
            raise InputError(f"{location}: {name!r} is not a valid file name. Give a plain id.")
    return names


def _build_name(row: Row, table: Path, scan_count: int, depth: int) -> str:
    """The id, the subject if it has one scan, or the last `depth` parts of the scan's path."""
    if row.id or (row.subject and scan_count == 1):
        return row.id or row.subject
    stem = "_".join(_get_path_parts(row, table)[-depth:])
    labels = (row.subject, row.session) if row.subject else ()
    return "_".join(
        [*(label for label in labels if label and f"_{label}_" not in f"_{stem}_"), stem]
    )


def _get_path_parts(row: Row, table: Path) -> list[str]:
    if not row.scan:
        return [f"line-{row.line_number}"]
    directories = (part for part in row.scan.parent.parts if part not in (row.scan.anchor, ".."))
    return [*directories, strip_extension(row.scan)]
