"""The sections of a study's report, in the order of the paper."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import median

from catch_mri.evaluation.comparison import (
    build_group_table,
    build_rank_table,
    build_significance_tables,
    build_summary_table,
    plot_paired_gains,
)
from catch_mri.evaluation.metrics import load_reference
from catch_mri.evaluation.page import ReportFigure, Section
from catch_mri.evaluation.stats import (
    ScoreMatrix,
    compare_methods,
    compute_aggregate_ranks,
    compute_joint_ranks,
    select_quantile_cases,
    split_tertiles,
)
from catch_mri.evaluation.table import Table, build_plain_table
from catch_mri.imaging.geometry import to_ras
from catch_mri.io.brats import Case, read_mask, read_on_grid
from catch_mri.io.files import translate_read_errors
from catch_mri.study.evaluate import Pipeline
from catch_mri.study.examples import ExampleVolumes, plot_examples
from catch_mri.study.manifest import StudyManifest
from catch_mri.study.mask_audit import CAPTION
from catch_mri.study.paths import StudyPaths
from catch_mri.study.selection import SelectionResults, build_arm_score_matrix, build_score_matrix
from catch_mri.study.settings import ARMS, StudyConfig
from catch_mri.study.split import Split

PRIMARY_CONTRAST = ("random", "weighted")  # baseline and method of the paper's Fig. 3
QUANTILES = (0.1, 0.5, 0.9)


def build_sections(
    split: Split,
    cases: Mapping[str, Case],
    results: SelectionResults,
    manifest: StudyManifest,
    paths: StudyPaths,
) -> list[Section]:
    config = manifest.config
    score_matrix = build_score_matrix(results.arms, results.frozen, ARMS)
    return [
        _build_result_section(results, score_matrix),
        _build_data_section(config, split, paths),
        _build_checkpoint_section(results),
        _build_trajectory_section(config, results),
        _build_equal_cost_section(config, results),
        _build_patient_disjoint_section(split, score_matrix),
        _build_hole_size_section(results, score_matrix),
        _build_example_section(cases, results, paths),
        _build_timing_section(config, results, manifest),
    ]


def build_final_table(results: SelectionResults) -> Table:
    """Build the paper's Table 2. An arm's second row is ranked among the equal-cost pipelines."""
    ranks: dict[Pipeline, float] = {}
    for pipelines in (results.equal_cost, results.frozen):
        joint_ranks = compute_joint_ranks(build_score_matrix(results.arms, pipelines))
        ranks |= dict(zip(pipelines, joint_ranks.tolist(), strict=True))
    named = {f"{pipeline.arm}, {pipeline.rule.name}": pipeline for pipeline in results.arms}
    score_matrix = build_score_matrix(results.arms, list(named.values()), named)
    return build_summary_table(
        score_matrix, "table-2", {name: ranks[pipeline] for name, pipeline in named.items()}
    )


def _build_result_section(results: SelectionResults, score_matrix: ScoreMatrix) -> Section:
    winner, comparison = results.winner, compare_methods(score_matrix)
    gains = score_matrix.compute_gains(*PRIMARY_CONTRAST)
    won, lost = (gains > 0).all(axis=1), (gains < 0).all(axis=1)
    best = won & (score_matrix.compute_gains("fixed", "weighted") > 0).all(axis=1)
    return Section(
        "Result",
        f"The {winner.arm} arm is selected, at step {winner.step:,} with the rule "
        f"{winner.rule.name}. An arm's first row is its frozen pipeline; a second row is "
        "an alternative, ranked in the equal-cost comparison below. Against random, weighted won "
        f"all three metrics in {won.sum()} of {len(gains)} cases, lost all in {lost.sum()} and "
        f"split {(~won & ~lost).sum()}. It led both other arms on all three in {best.sum()}.",
        [
            build_final_table(results),
            *build_significance_tables(comparison),
            plot_paired_gains(comparison, "figure-3", *PRIMARY_CONTRAST),
        ],
    )


def _build_data_section(config: StudyConfig, split: Split, paths: StudyPaths) -> Section:
    checkpoint = split.development[: config.study.select.checkpoint_cases]
    held_out = {
        "development": split.development,
        "checkpoint (part of development)": checkpoint,
        "model selection": split.selection,
    }
    rows = [
        {"Set": name, "Cases": len(ids), "With a sibling": len(split.siblings.keys() & ids)}
        for name, ids in held_out.items()
    ]
    caption = "Held-out cases. A sibling is another scan of the same patient that was trained on."
    with translate_read_errors(paths.audit_figure):
        figure = ReportFigure("figure-2", CAPTION, paths.audit_figure.read_bytes())
    return Section(
        "Cases and training masks",
        f"Each arm trained for {config.training.steps:,} steps on {len(split.optimisation):,} "
        "cases, whose tumours alone make up the bank.",
        [build_plain_table("split", caption, rows), figure],
    )


def _build_checkpoint_section(results: SelectionResults) -> Section:
    ranks = {
        arm: compute_aggregate_ranks(build_arm_score_matrix(results.checkpoints, arm)).mean(axis=1)
        for arm in ARMS
    }
    steps = list(dict.fromkeys(str(pipeline.step) for pipeline in results.checkpoints))
    selected = (f"{pipeline.arm} at step {pipeline.step:,}" for pipeline in results.frozen)
    caption = "Mean rank of the three metrics' means on the checkpoint cases, at one trajectory."
    return Section(
        "Checkpoint selection",
        f"Selected: {'; '.join(selected)}.",
        [build_rank_table("checkpoints", caption, ("Step", steps), ranks)],
    )


def _build_trajectory_section(config: StudyConfig, results: SelectionResults) -> Section:
    scores, settings = results.trajectories, config.study.select
    ranks = {arm: compute_joint_ranks(build_arm_score_matrix(scores, arm)) for arm in ARMS}
    selected = (
        f"{pipeline.rule.name} for {pipeline.arm}"
        + (" (by override)" if pipeline.arm in settings.overrides else "")
        for pipeline in results.frozen
    )
    caption = "Joint rank of each rule on the development cases, at the final weights."
    return Section(
        "Trajectory selection",
        f"Selected: {'; '.join(selected)}.",
        [build_rank_table("table-1", caption, ("Rule", list(settings.candidates)), ranks)],
    )


def _build_equal_cost_section(config: StudyConfig, results: SelectionResults) -> Section:
    sample_count = config.study.select.largest_ensemble.sample_count
    return Section(
        "At equal cost",
        f"The comparison again, with the mean of {sample_count} trajectories for every arm.",
        _build_comparison_tables(
            build_score_matrix(results.arms, results.equal_cost, ARMS), "equal-cost-"
        ),
    )


def _build_patient_disjoint_section(split: Split, score_matrix: ScoreMatrix) -> Section:
    case_ids = split.patient_disjoint
    total = len(split.selection)
    text = f"{len(case_ids)} of the {total} model-selection cases have no sibling in training"
    if len(case_ids) < 2:
        return Section("Unseen patients", f"{text}, which is too few to compare.")
    return Section(
        "Unseen patients",
        f"{text}.",
        _build_comparison_tables(score_matrix.select_cases(case_ids), "patient-disjoint-"),
    )


def _build_comparison_tables(score_matrix: ScoreMatrix, prefix: str) -> list[Table]:
    return [
        build_summary_table(score_matrix, f"{prefix}summary"),
        *build_significance_tables(compare_methods(score_matrix), prefix),
    ]


def _build_hole_size_section(results: SelectionResults, score_matrix: ScoreMatrix) -> Section:
    sizes = {
        case: case_scores.hole_volume for case, case_scores in results.arms[results.winner].items()
    }
    groups = {
        f"{name} ({sizes[group[0]]:,} to {sizes[group[-1]]:,} voxels)": group
        for name, group in zip(("small", "medium", "large"), split_tertiles(sizes), strict=True)
    }
    return Section(
        "Hole size",
        "The model-selection cases in tertiles, by the volume of the healthy hole.",
        [build_group_table(score_matrix, "tertiles", groups, *PRIMARY_CONTRAST)],
    )


def _build_example_section(
    cases: Mapping[str, Case], results: SelectionResults, paths: StudyPaths
) -> Section:
    ssim = {
        case: case_scores.metrics["ssim"]
        for case, case_scores in results.arms[results.winner].items()
    }
    examples = []
    for quantile, case_id in zip(QUANTILES, select_quantile_cases(ssim, QUANTILES), strict=True):
        case = cases[case_id]
        reference = load_reference(case)
        scan = reference.target
        filled = read_on_grid(paths.get_prediction_path("arm", results.winner.name, case_id), scan)
        arrays = (
            read_on_grid(case.require_file("t1n-voided"), scan),
            filled,
            scan.voxels,
            abs(reference.normalise(filled) - reference.normalise(scan.voxels)),
            read_mask(case, "mask", scan),
            reference.healthy,
        )
        label = f"{case_id}\n{100 * quantile:.0f}th percentile, SSIM {ssim[case_id]:.3f}"
        examples.append(ExampleVolumes(label, *(to_ras(array, scan.affine) for array in arrays)))
    return Section(
        "Examples",
        "Fills by the selected pipeline, from a poor case to a good one.",
        [plot_examples(examples, "figure-4")],
    )


def _build_timing_section(
    config: StudyConfig, results: SelectionResults, manifest: StudyManifest
) -> Section:
    seconds: dict[int, list[float]] = defaultdict(list)
    for stage in (results.checkpoints, results.trajectories, results.arms):
        for pipeline, scores in stage.items():
            if pipeline.rule.aggregate == "mean":  # a median shares its mean's run
                durations = (case_scores.seconds for case_scores in scores.values())
                seconds[pipeline.rule.sample_count] += filter(None, durations)
    rows = [
        {
            "Trajectories": sample_count,
            "Fills": len(times),
            "Median seconds": round(median(times), 2),
        }
        for sample_count, times in sorted(seconds.items())
        if times
    ]
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    caption = f"Time per case at {config.sampling.steps} steps, without reading and writing."
    return Section(
        "Time and software",
        f"Hardware: {manifest.hardware}. Software: {versions}.",
        [build_plain_table("time", caption, rows)],
    )
