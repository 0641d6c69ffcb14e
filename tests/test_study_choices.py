import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from catch_mri.core.errors import ConfigError, InputError
from catch_mri.evaluation.stats import ScoreMatrix
from catch_mri.study.examples import choose_slice
from catch_mri.study.selection import select_best_checkpoint
from catch_mri.study.settings import SplitSettings, load_study_config
from catch_mri.study.split import PAPER_DEVELOPMENT, find_patient_id, split_cases


def test_the_papers_permutation():
    ids = [f"BraTS-GLI-{number:05d}-000" for number in range(1251)]
    split = split_cases(reversed(ids), SplitSettings())
    assert [ids.index(case) for case in split.development[:5]] == [754, 780, 1059, 1219, 221]
    assert list(map(len, (split.optimisation, split.development, split.selection))) == [
        1151,
        25,
        75,
    ]


def test_the_papers_development_cases_are_used_when_all_are_held_out():
    ids = PAPER_DEVELOPMENT + [f"other-{number}" for number in range(76)]
    split = split_cases(ids, SplitSettings(seed=1))
    assert split.development[0] == "BraTS-GLI-00071-000"
    assert split.development[13] == "BraTS-GLI-00694-001"


@pytest.mark.parametrize(
    ("case", "patient"),
    [
        ("BraTS-GLI-00694-001", "BraTS-GLI-00694"),
        ("Brats18_2013_20_1", "Brats18_2013_20_1"),
        ("sub-001", "sub-001"),
        ("sub-02_ses-pre_run-1", "sub-02"),
        ("sub-02_acq-mprage", "sub-02"),
        ("sub-02-ses-1", "sub-02"),
        ("site1_sub-stroke-02_ses-1", "site1_sub-stroke-02"),
        ("P02_Visit3", "P02"),
        ("ms-02-tp1", "ms-02"),
        ("B_01_478", None),
    ],
)
def test_the_patient_is_the_id_without_its_timepoint(case, patient):
    assert find_patient_id(case) == patient


@given(
    st.lists(st.sampled_from([1, 1, 1, 2, 3]), min_size=15, max_size=30),
    st.sampled_from(["case", "patient"]),
    st.integers(0, 99),
    st.sampled_from(
        [("P-{:05d}-{:03d}", None), ("sub-{:03d}_ses-{}", None), ("x{:06d}.{}", r"x(\d+)")]
    ),
)
def test_a_split_keeps_patients_disjoint_and_lists_every_sibling(scan_counts, by, seed, naming):
    template, pattern = naming
    patients = {
        template.format(patient, timepoint): patient
        for patient, count in enumerate(scan_counts)
        for timepoint in range(count)
    }
    try:
        split = split_cases(patients, SplitSettings(seed, by, 3, 7, pattern))
    except InputError as error:
        assert "Whole patients" in str(error)
        assume(False)
    assert sorted(split.optimisation + split.development + split.selection) == list(patients)
    assert (len(split.development), len(split.selection)) == (3, 7)
    assert set(map(patients.get, split.development)).isdisjoint(map(patients.get, split.selection))
    for case in split.development + split.selection:
        siblings = [other for other in split.optimisation if patients[other] == patients[case]]
        assert split.siblings.get(case, []) == siblings
        assert by == "case" or not siblings


@pytest.mark.parametrize("pattern", [None, "(q.)_"])
def test_a_split_by_patient_refuses_ids_without_a_patient(pattern):
    ids = [f"p{patient}_{visit}" for patient in range(6) for visit in ("pre", "post")]
    with pytest.raises(InputError, match=r"p0_post.*patient_pattern"):
        split_cases(ids, SplitSettings(0, "patient", 2, 4, pattern))


def test_too_few_cases_are_counted():
    with pytest.raises(InputError, match=r"only 2 cases \(a to b\).* 25 \+ 75"):
        split_cases(["b", "a"], SplitSettings())


def test_a_tied_checkpoint_wins_by_leading_more_metrics():
    ssim_psnr_mse = [(0.9, 19, 0.02), (0.7, 20, 0.01), (0.8, 18, 0.03)]  # ranks 1 2 2, 3 1 1, 2 3 3
    score_matrix = ScoreMatrix(("170k", "180k", "190k"), ("a",), np.array(ssim_psnr_mse)[:, None])
    assert select_best_checkpoint(score_matrix) == 1


def test_the_slice_shown_is_large_and_mostly_healthy():
    def build_stack(areas):
        return np.arange(40)[:, None, None] < np.array(areas)

    assert (
        choose_slice(mask=build_stack([0, 40, 20, 17]), healthy=build_stack([0, 20, 18, 17])) == 2
    )


def test_the_paper_preset_is_the_papers_study():
    config = load_study_config("paper")
    assert list(config.study.select.candidates) == [
        "single",
        "mean-3",
        "median-3",
        "mean-5",
        "median-5",
    ]
    assert config.study.select.overrides == {"fixed": "single"}
    assert (config.sampling.steps, config.get_arm_config("random").training.policy) == (
        1000,
        "random",
    )


def test_the_small_preset_splits_75_cases():
    split = split_cases(map(str, range(75)), load_study_config("small").study.split)
    assert len(split.optimisation) == 45


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("study.split.developmnet = 3", "developmnet"),
        ("study.split.selection = 0", "study.split.selection"),
        ("study.select.checkpoint_every = 7", "study.select.checkpoint_every"),
        ("study.select.checkpoint_cases = 3", "select.checkpoint_cases"),
        ("study.select.overrides.fixed = 'mean-4'", "overrides.fixed"),
        ("study.split.patient_pattern = '('", "patient_pattern"),
        ("study.split.patient_pattern = 'p.'", "patient_pattern"),
        ("training.minutes = 1", "training.minutes"),
    ],
)
def test_a_bad_config_names_the_key(tmp_path, line, key):
    (tmp_path / "study.toml").write_text(f"preset = 'smoke'\n{line}")
    with pytest.raises(ConfigError, match=key):
        load_study_config(tmp_path / "study.toml")
