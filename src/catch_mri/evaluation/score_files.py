"""Score files: CSV with a row per case and a column per metric."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from itertools import combinations
from pathlib import Path
from statistics import median

from catch_mri.core.errors import InputError
from catch_mri.io.tables import read_records, write_csv

Scores = dict[str, dict[str, float]]  # case → metric → value
ScoreRow = dict[str, Decimal]  # unlike float, Decimal keeps a cell's written precision

METRICS = ("ssim", "psnr", "mse")  # the three that methods are ranked on
COLUMN_ALIASES = {"case": ("case", "case_id")} | {metric: (metric,) for metric in METRICS}
VALID_RANGES = {"ssim": (-1, 1), "psnr": (-math.inf, math.inf), "mse": (0, math.inf)}
SUMMARY_WORDS = {
    *("mean", "average", "avg", "median", "overall", "all", "summary", "sum", "total", "count"),
    *("sd", "std", "stdev", "stddev", "deviation", "sem", "min", "max", "minimum", "maximum"),
}
# PSNR's clamping explains a few dB; a factor of 100 in MSE is 20 dB.
MAX_MSE_PSNR_MISMATCH_DB = 15


def write_scores(path: Path, scores: Scores) -> None:
    metrics = list(next(iter(scores.values())))
    rows = ([case, *(scores[case][metric] for metric in metrics)] for case in sorted(scores))
    write_csv(path, [["case", *metrics], *rows])


def read_scores(path: Path) -> Scores:
    """Read the ranked metrics of a score file, also as a spreadsheet saves it."""
    rows: dict[str, ScoreRow] = {}
    for line_number, cells in read_records(path, COLUMN_ALIASES, COLUMN_ALIASES).items():
        location, case = f"{path}, line {line_number}", cells["case"]
        summary_error = InputError(f"{location}: {case!r} is not a case. Remove summary rows.")
        if not case:
            raise InputError(f"{location}: the case cell is empty. Remove notes and summary rows.")
        if _is_summary_name(case):
            raise summary_error
        if case in rows:
            raise InputError(f"{location}: case {case} is listed twice.")
        row = {metric: _parse_score(cells[metric], metric, location) for metric in METRICS}
        if not _is_numbered_id(case) and _is_mean_row(row, list(rows.values())):
            raise summary_error
        rows[case] = row
    return {case: {metric: float(row[metric]) for metric in METRICS} for case, row in rows.items()}


def check_mse_scales(scores: Mapping[str, Scores]) -> None:
    """Refuse methods whose MSE is on different scales, such as the ×100 of published tables.

    Both PSNRs of a case have one data range, so their difference predicts the ratio of the MSEs.
    """
    for (name, rows), (other_name, other_rows) in combinations(scores.items(), 2):
        pairs = ((rows[case], other_rows[case]) for case in rows.keys() & other_rows.keys())
        mismatches_db = [
            10 * math.log10(row["mse"] / other["mse"]) + row["psnr"] - other["psnr"]
            for row, other in pairs
            if row["mse"] and other["mse"]
        ]
        if mismatches_db and abs(mismatch_db := median(mismatches_db)) > MAX_MSE_PSNR_MISMATCH_DB:
            raise InputError(
                f"The mse of {name} is {10 ** (mismatch_db / 10):.3g} times what its psnr and the "
                f"scores of {other_name} imply. Put both on one scale, as `catch score` does."
            )


def _parse_score(text: str, metric: str, location: str) -> Decimal:
    try:
        # No score reaches 1,000, so a comma can only be a decimal separator.
        value = Decimal(text.replace(",", ".").replace("−", "-"))
    except InvalidOperation:
        value = Decimal("NaN")
    if not value.is_finite() or not math.isfinite(value):
        raise InputError(f"{location}: {metric} is {text!r}, not a finite number.")
    low, high = VALID_RANGES[metric]
    if not low <= round(float(value), 6) <= high:
        raise InputError(
            f"{location}: {metric} is {text}, outside its range of {low} to {high}. "
            "Check for percentages and swapped columns."
        )
    return value


def _is_numbered_id(name: str) -> bool:
    """Return whether `name` is one word with a digit, as "ALL_001" is and "All (n=12)" is not."""
    return bool(re.fullmatch(r"[^\s(]*\d[^\s(]*", name))


def _is_summary_name(name: str) -> bool:
    words = re.findall(r"[a-z]+", name.lower())
    return not _is_numbered_id(name) and not SUMMARY_WORDS.isdisjoint(words)


def _is_mean_row(row: ScoreRow, previous_rows: Sequence[ScoreRow]) -> bool:
    """Return whether `row` is the rounded mean of `previous_rows`, whatever its name's language."""
    if len(previous_rows) < 3 or row in previous_rows:
        return False
    for metric, value in row.items():
        mean = sum(float(previous[metric]) for previous in previous_rows) / len(previous_rows)
        tolerance = 0.5 * 10.0 ** min(int(value.as_tuple().exponent), 0)
        if not math.isclose(value, mean, abs_tol=tolerance):
            return False
    return True
