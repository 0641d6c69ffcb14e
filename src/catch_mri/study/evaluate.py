"""Fill and score held-out cases. Each result is cached on disk for as long as its weights last."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import torch

from catch_mri.core.config import Policy, Sampling, override_settings
from catch_mri.core.distributed import map_distributed, run_on_rank_zero
from catch_mri.evaluation.metrics import compute_metrics, load_reference
from catch_mri.evaluation.score_files import Scores, write_scores
from catch_mri.inference.engine import sample_ensemble
from catch_mri.io.brats import Case, read_mask
from catch_mri.io.files import compute_sha256, write_files
from catch_mri.io.images import read_image, serialize_image
from catch_mri.io.json_files import read_json, serialize_json
from catch_mri.models.weights import load_model
from catch_mri.study.paths import StudyPaths
from catch_mri.study.settings import EnsembleRule


@dataclass(frozen=True, slots=True)
class Pipeline:
    """One arm's weights at one step, and the rule that combines their samples."""

    arm: Policy
    step: int
    rule: EnsembleRule

    @property
    def name(self) -> str:
        return f"{self.arm}-{self.step:06d}-{self.rule.name}"


class CaseScores(msgspec.Struct):
    metrics: dict[str, float]
    hole_volume: int  # voxels in m_h
    seconds: float | None  # None where the samples were taken from a larger ensemble
    weights_sha256: str | None = None  # of the snapshot; None in format 1


PipelineScores = dict[Pipeline, dict[str, CaseScores]]  # by case


def extract_metrics(case_scores: Mapping[str, CaseScores]) -> Scores:
    return {case_id: scores.metrics for case_id, scores in case_scores.items()}


class Evaluator:
    def __init__(self, sampling: Sampling, paths: StudyPaths, device: torch.device) -> None:
        self.sampling, self.paths = sampling, paths
        self.load_cached_model = lru_cache(1)(partial(load_model, device=device))
        self.hash_snapshot = cache(compute_sha256)

    def __call__(
        self, stage: str, pipelines: Sequence[Pipeline], cases: Sequence[Case]
    ) -> PipelineScores:
        """Score `pipelines` on `cases`. Consecutive pipelines of one snapshot share samples."""
        groups = [list(group) for _, group in groupby(pipelines, self._get_snapshot_path)]
        jobs = [(group, case) for group in groups for case in cases]
        map_distributed(
            lambda job: self._inpaint_case(stage, *job), jobs, f"Filling for {stage} selection"
        )
        return run_on_rank_zero(
            lambda: {each: self._collect_scores(stage, each, cases) for each in pipelines}
        )

    def _inpaint_case(self, stage: str, group: Sequence[Pipeline], case: Case) -> None:
        pending = [pipeline for pipeline in group if not self._is_cached(stage, pipeline, case)]
        if not pending:
            return
        snapshot = self._get_snapshot_path(group[0])
        model = self.load_cached_model(snapshot)
        image, reference = read_image(case.require_file("t1n-voided")), load_reference(case)
        mask = read_mask(case, "mask", reference.target)
        sample_count = max(pipeline.rule.sample_count for pipeline in pending)
        sampling = override_settings(self.sampling, sample_count=sample_count)
        start_time = time.perf_counter()
        samples = sample_ensemble(image.to_volume(), mask, model, sampling, case.id)
        seconds = time.perf_counter() - start_time
        for pipeline in pending:
            rule, key = pipeline.rule, (stage, pipeline.name, case.id)
            fill = samples.aggregate_samples(rule.aggregate, rule.sample_count)
            filled = image.replace_voxels(mask, fill.voxels)
            scores = CaseScores(
                compute_metrics(filled.to_volume().voxels, reference),
                int(np.count_nonzero(reference.healthy)),
                seconds if rule.sample_count == sample_count else None,
                self.hash_snapshot(snapshot),
            )
            prediction = serialize_image(filled, self.paths.get_prediction_path(*key))
            scores_path = self.paths.get_case_scores_path(*key)
            write_files({scores_path: serialize_json(scores), **prediction})

    def _is_cached(self, stage: str, pipeline: Pipeline, case: Case) -> bool:
        """Return whether scores exist and the snapshot has not been replaced since."""
        path = self.paths.get_case_scores_path(stage, pipeline.name, case.id)
        if not path.exists():
            return False
        snapshot = self._get_snapshot_path(pipeline)
        digest = read_json(path, CaseScores).weights_sha256
        return digest is None or not snapshot.exists() or digest == self.hash_snapshot(snapshot)

    def _collect_scores(
        self, stage: str, pipeline: Pipeline, cases: Sequence[Case]
    ) -> dict[str, CaseScores]:
        get_path = partial(self.paths.get_case_scores_path, stage, pipeline.name)
        case_scores = {case.id: read_json(get_path(case.id), CaseScores) for case in cases}
        write_scores(self.paths.get_scores_path(stage, pipeline.name), extract_metrics(case_scores))
        return case_scores

    def _get_snapshot_path(self, pipeline: Pipeline) -> Path:
        return self.paths.get_run(pipeline.arm).get_snapshot_path(pipeline.step)
