"""The mask audit: the holes that each policy draws for a sample of cases in the first epoch."""

from collections.abc import Sequence

import numpy as np

from catch_mri.core.distributed import map_distributed, run_on_rank_zero
from catch_mri.imaging.geometry import to_ras
from catch_mri.io.brats import Case
from catch_mri.io.files import write_files
from catch_mri.io.images import read_volume
from catch_mri.io.json_files import serialize_json
from catch_mri.masks.bank import Component
from catch_mri.masks.case_masks import load_case_masks
from catch_mri.masks.policies import HOLES_PER_CASE, draw_hole
from catch_mri.masks.shapes import FAMILY_PROBABILITIES
from catch_mri.study.mask_audit import HoleRecord, MaskFigureData, plot_mask_audit
from catch_mri.study.paths import StudyPaths
from catch_mri.study.settings import ARMS, StudyConfig

MAX_FIGURE_DRAWS = 200  # enough to include the 5% family


def audit_masks(
    cases: Sequence[Case],
    bank: Sequence[Component],
    config: StudyConfig,
    paths: StudyPaths,
) -> None:
    order = np.random.default_rng(config.study.split.seed).permutation(len(cases)).tolist()
    sample = [cases[index] for index in order[: config.study.audit_cases]]
    draws_by_case = map_distributed(
        lambda case: _draw_case_holes(case, bank, config), sample, "Auditing masks"
    )
    draws = [draw for case_draws in draws_by_case for draw in case_draws]

    def write_audit() -> None:
        components = [{"case": component.case_id, "volume": component.volume} for component in bank]
        audit = {"bank": components, "draws": draws}
        figure = plot_mask_audit(_build_figure_data(sample[0], bank, config), draws)
        write_files({paths.audit: serialize_json(audit), paths.audit_figure: figure})

    run_on_rank_zero(write_audit)


def _draw_case_holes(
    case: Case, bank: Sequence[Component], config: StudyConfig
) -> list[HoleRecord]:
    seed = config.training.seed
    case_masks = load_case_masks(case, min_lesion_volume=config.min_lesion_volume)
    brain_volume = np.count_nonzero(case_masks.brain.unpack_crop())
    draws = []
    for policy in ARMS:
        for slot in range(HOLES_PER_CASE[policy]):
            hole = draw_hole(policy, case_masks, bank, seed, 0, slot)
            volume = int(np.count_nonzero(hole.mask))
            brain_fraction = float(volume / brain_volume)
            draws.append(HoleRecord(policy, case.id, slot, hole.family, volume, brain_fraction))
    return draws


def _build_figure_data(
    case: Case, bank: Sequence[Component], config: StudyConfig
) -> MaskFigureData:
    scan = read_volume(case.require_file("t1n"))
    seed = config.training.seed
    case_masks = load_case_masks(case, scan, min_lesion_volume=config.min_lesion_volume)
    masks: dict[str, np.ndarray] = {
        policy: draw_hole(policy, case_masks, bank, seed, 0, 0).mask
        for policy in ("fixed", "random")
    }
    mixture = {}
    for slot in range(MAX_FIGURE_DRAWS):
        hole = draw_hole("weighted", case_masks, bank, seed, 0, slot)
        mixture[hole.family] = hole.mask
        if mixture.keys() >= FAMILY_PROBABILITIES.keys():
            break
    masks |= {
        f"weighted: {family}": mixture[family]
        for family in FAMILY_PROBABILITIES
        if family in mixture
    }
    return MaskFigureData(
        to_ras(scan.voxels, scan.affine),
        to_ras(case_masks.unhealthy.unpack(), scan.affine),
        {title: to_ras(mask, scan.affine) for title, mask in masks.items()},
    )
