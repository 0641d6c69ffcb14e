"""Joint ranks and paired tests of methods that were scored on the same cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from statsmodels.stats.multitest import multipletests

from catch_mri.core.errors import InputError
from catch_mri.evaluation.score_files import METRICS, Scores

FloatArray = NDArray[np.float64]

RESAMPLE_COUNT = 100_000
BOOTSTRAP_SEED = 2026
MAX_EXACT_CASES = 19  # up to here, the normal approximation can understate p by a third
METRIC_SIGNS = np.array([1.0, 1.0, -1.0])  # the sign of each of METRICS


@dataclass(frozen=True, slots=True)
class ScoreMatrix:
    """Every method's score on every case."""

    methods: tuple[str, ...]
    cases: tuple[str, ...]  # sorted
    values: FloatArray  # method × case × metric

    @classmethod
    def from_scores(cls, scores: Mapping[str, Scores]) -> "ScoreMatrix":
        cases = tuple(sorted(set().union(*scores.values())))
        for method, rows in scores.items():
            if missing := [case for case in cases if case not in rows]:
                raise InputError(
                    f"{method} has no score for {len(missing)} of the {len(cases)} cases, such as "
                    f"{missing[0]}. Paired tests need the same cases for every method."
                )
        values = [
            [[rows[case][metric] for metric in METRICS] for case in cases]
            for rows in scores.values()
        ]
        return cls(tuple(scores), cases, np.array(values))

    @property
    def signed_scores(self) -> FloatArray:
        """The values, signed so that higher is always better."""
        return self.values * METRIC_SIGNS

    def compute_gains(self, baseline: str, method: str) -> FloatArray:
        """Return case × metric differences, positive where `method` is the better."""
        return (
            self.signed_scores[self.methods.index(method)]
            - self.signed_scores[self.methods.index(baseline)]
        )

    def select_cases(self, cases: Sequence[str]) -> "ScoreMatrix":
        selected = sorted(cases)
        return ScoreMatrix(
            self.methods, tuple(selected), self.values[:, list(map(self.cases.index, selected))]
        )


@dataclass(frozen=True, slots=True)
class Contrast:
    """One metric's paired differences, positive where `method` beats `baseline`."""

    metric: str
    baseline: str
    method: str
    mean: float
    sd: float
    low: float  # the mean's 95% bootstrap interval
    high: float
    wins: int
    ties: int
    losses: int
    p: float  # two-sided Wilcoxon, by the normal approximation as in the paper
    p_holm: float  # corrected within the metric
    p_exact_holm: float | None  # from the exact null distribution; None above MAX_EXACT_CASES


@dataclass(frozen=True, slots=True)
class Friedman:
    metric: str
    chi_square: float
    p: float


@dataclass(frozen=True, slots=True)
class Comparison:
    score_matrix: ScoreMatrix
    friedman: list[Friedman]  # empty for two methods
    contrasts: list[Contrast]


def compare_methods(score_matrix: ScoreMatrix) -> Comparison:
    """Run the paper's tests. In each pair the earlier method is the baseline."""
    if len(score_matrix.methods) < 2 or len(score_matrix.cases) < 2:
        raise InputError("A comparison needs at least two methods and two cases.")
    pairs = list(combinations(score_matrix.methods, 2))
    # case × pair × metric
    gains = np.stack([score_matrix.compute_gains(*pair) for pair in pairs], axis=1)
    low, high = compute_bootstrap_interval(gains)
    friedman, contrasts = [], []
    for metric_index, metric in enumerate(METRICS):
        if len(score_matrix.methods) > 2:
            friedman.append(
                Friedman(metric, *_run_friedman_test(score_matrix.values[..., metric_index]))
            )
        columns = gains[..., metric_index].T
        p, p_holm = _run_wilcoxon_tests(columns, "asymptotic")
        is_small = len(score_matrix.cases) <= MAX_EXACT_CASES
        p_exact_holm = _run_wilcoxon_tests(columns, "exact")[1] if is_small else None
        contrasts += [
            Contrast(
                metric,
                *pairs[pair_index],
                mean=float(column.mean()),
                sd=float(column.std(ddof=1)),
                low=float(low[pair_index, metric_index]),
                high=float(high[pair_index, metric_index]),
                wins=int((column > 0).sum()),
                ties=int((column == 0).sum()),
                losses=int((column < 0).sum()),
                p=p[pair_index],
                p_holm=p_holm[pair_index],
                p_exact_holm=p_exact_holm[pair_index] if p_exact_holm else None,
            )
            for pair_index, column in enumerate(columns)
        ]
    return Comparison(score_matrix, friedman, contrasts)


def compute_joint_ranks(score_matrix: ScoreMatrix) -> FloatArray:
    """Return each method's rank within a case and metric, averaged over both. 1 is best."""
    return stats.rankdata(-score_matrix.signed_scores, axis=0).mean(axis=(1, 2))


def compute_aggregate_ranks(score_matrix: ScoreMatrix) -> FloatArray:
    """Return method × metric ranks of the means over cases. 1 is best."""
    return stats.rankdata(-score_matrix.signed_scores.mean(axis=1), axis=0)


def compute_bootstrap_interval(samples: FloatArray) -> FloatArray:
    """Return the 95% interval of the mean over axis 0; all columns share resamples."""
    rng, case_count, chunk_size = np.random.default_rng(BOOTSTRAP_SEED), len(samples), 1000
    # Chunks bound the memory. The indices equal those of one RESAMPLE_COUNT × case_count draw.
    means = [
        samples[rng.integers(0, case_count, (chunk_size, case_count))].mean(axis=1)
        for _ in range(RESAMPLE_COUNT // chunk_size)
    ]
    return np.quantile(np.concatenate(means), [0.025, 0.975], axis=0)


def split_tertiles(sizes: Mapping[str, int]) -> list[list[str]]:
    """Return three groups of cases of nearly equal count, in ascending order of size."""
    ordered = sorted(sizes, key=lambda case: (sizes[case], case))
    return [group.tolist() for group in np.array_split(np.array(ordered), 3)]


def select_quantile_cases(values: Mapping[str, float], quantiles: Sequence[float]) -> list[str]:
    ordered = sorted(values, key=lambda case: (values[case], case))
    return [ordered[int(quantile * (len(ordered) - 1))] for quantile in quantiles]


def _run_friedman_test(values: FloatArray) -> tuple[float, float]:
    if (values == values[0]).all():  # SciPy's tie correction would divide by zero
        return 0.0, 1.0
    result = stats.friedmanchisquare(*values)
    return float(result.statistic), float(result.pvalue)


def _run_wilcoxon_tests(differences: FloatArray, method: str) -> tuple[list[float], list[float]]:
    """Return the p-value of each row of `differences`, then the Holm-corrected p-values."""
    p_values = [
        float(stats.wilcoxon(row[row != 0], method=method).pvalue) if row.any() else 1.0
        for row in differences
    ]
    return p_values, multipletests(p_values, method="holm")[1].tolist()
