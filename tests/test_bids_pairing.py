"""Which mask goes with which scan, decided from the names of empty files."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import save_image

from catch_mri.core.errors import InputError
from catch_mri.workflows.cohort.bids import PairingOptions, plan_bids
from catch_mri.workflows.cohort.bids_selection import BidsSelection
from catch_mri.workflows.cohort.derivatives import Derivatives

ARC_SESSION = "sub-M2/ses-217/anat/sub-M2_ses-217"


def create_plan(root, *names, selection=None, **options):
    for name in names:
        path = root / (name if "/" in name else f"sub-01/anat/sub-01_{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        (path if "." in path.name else Path(f"{path}.nii.gz")).touch()
    derivatives = Derivatives(root, root / "derivatives" / "catch")
    return plan_bids(derivatives, selection or BidsSelection(), PairingOptions(**options))


def get_pairings(plan):
    """By case: its masks' names, each followed by the scan it was drawn on, or why it has none."""
    return {
        scan.name: " ".join(
            mask.mask.name + (f" on {mask.drawn_on.name}" if mask.drawn_on else "")
            for mask in job.masks
        )
        for job in plan.jobs
        for scan in job.scans
    } | {each.name: f"{each.status}: {each.message}" for each in plan.exclusions}


@pytest.mark.parametrize("directory", ["sub-01/anat", "derivatives/lesions/sub-01/anat"])
@pytest.mark.parametrize(
    "mask",
    [
        "sub-01_label-lesion_roi.nii.gz",
        "sub-01_T1w_label-lesion_roi.nii",
        "sub-01_label-lesion_mask.nii.gz",
        "sub-01_desc-lesion_mask.nii.gz",
        "sub-01_space-orig_label-L_desc-T1lesion_mask.nii.gz",
        "sub-01_label-tumor_mask.nii.gz",
        "sub-01_label-L_probseg.nii.gz",
        "sub-01_desc-lesion_dseg.nii.gz",
        "sub-01_label-lesion_desc-manual_seg.nii.gz",
        "sub-01_lesion_mask.nii.gz",
        "sub-01_T1w_lesion.nrrd",
    ],
)
def test_usual_mask_names_are_found(tmp_path, directory, mask):
    decoys = ("sub-01_desc-brain_mask.nii.gz", "sub-01_space-MNI305_desc-lesion_mask.nii")
    names = (f"{directory}/{name}" for name in (mask, f"._{mask}", *decoys))
    plan = create_plan(tmp_path, "T1w", *names)
    assert get_pairings(plan) == {"sub-01": mask}
    assert [path.name for path in plan.unused_files] == [decoys[1]]


@pytest.mark.parametrize("directory", ["sub-01/dwi", "derivatives/lesions/sub-01/ses-1/dwi"])
def test_a_mask_beside_the_diffusion_scan_is_named_and_rules_out_a_control(tmp_path, directory):
    scan = "sub-01/ses-1/anat/sub-01_ses-1_T1w"
    names = (
        f"{directory}/sub-01_{name}" for name in ("dwi", "desc-brain_mask", "label-lesion_roi")
    )
    plan = create_plan(tmp_path, scan, *names, skip_unmasked=True)
    assert [path.name for path in plan.unused_files] == ["sub-01_label-lesion_roi.nii.gz"]
    assert [exclusion.status for exclusion in plan.exclusions] == ["failed"]


def test_a_plain_roi_is_a_lesion_only_in_the_raw_dataset(tmp_path):
    plan = create_plan(tmp_path, "T1w", "roi", "derivatives/mrs/sub-01/anat/sub-01_roi")
    assert plan.jobs[0].masks[0].mask == tmp_path / "sub-01/anat/sub-01_roi.nii.gz"


@pytest.mark.parametrize(
    "names",
    [
        ["label-L_desc-thalamus_mask"],
        ["desc-perilesional_mask"],
        ["label-lesion_desc-perilesional_mask"],
        ["label-WM_desc-nolesion_mask"],
        ["no_lesion_mask"],
        ["label-hippocampus_roi"],
        ["label-L_mask", "label-R_mask"],
    ],
)
def test_other_masks_are_not_filled_but_named(tmp_path, names):
    plan = create_plan(tmp_path, "T1w", *names)
    assert not plan.jobs and names[0] in plan.exclusions[0].message
    plan = create_plan(tmp_path, mask_pattern=f"*_{names[0]}.nii.gz")
    assert get_pairings(plan) == {"sub-01": f"sub-01_{names[0]}.nii.gz"}


@pytest.mark.parametrize(
    ("scans", "masks", "expected"),
    [
        (["space-MNI305_T1w"], ["space-MNI305_"], ["space-MNI305_label"]),
        (["space-MNI305_T1w"], [""], ["no lesion mask"]),
        (["run-01_T1w", "run-02_T1w"], ["run-2_", "run-1_"], ["run-1_label", "run-2_label"]),
        (["acq-mprage_T1w"], [""], ["sub-01_label"]),
        (["T1w"], ["acq-flair_"], ["no lesion mask", "matches no T1w"]),
        (["run-1_T1w", "run-2_T1w"], [""], ["fits several scans"] * 2),
        (["T1w", "ce-gad_T1w"], [""], ["sub-01_label", "no lesion mask"]),
        (["run-1_T1w"], ["", "run-1_"], ["several lesion masks"]),
        (["UNIT1", "inv-1_MP2RAGE"], [""], ["sub-01_label"]),
        (["T1w", "UNIT1"], [""], ["sub-01_label"]),
        (["part-mag_T1w", "part-phase_T1w"], [""], ["sub-01_label"]),
        (["res-1_T1w", "res-2_T1w"], ["res-1_", "res-2_"], ["res-1_label", "res-2_label"]),
        (["T1w", "FLAIR"], ["FLAIR_"], ["roi.nii.gz on sub-01_FLAIR.nii.gz"]),
        (["T1w", "FLAIR"], ["FLAIR_space-T1w_"], ["space-T1w_label"]),
        (["T1w", "FLAIR"], ["", "FLAIR_"], ["sub-01_label"]),
        (["T1w", "T2w", "FLAIR"], ["T2w_", "FLAIR_"], ["several lesion masks"]),
        (["T1w"], ["FLAIR_"], ["no lesion mask", "matches no FLAIR"]),
        (["T1w.nii", "T1w.nii.gz"], [""], ["several files"]),
    ],
)
def test_a_mask_is_paired_only_if_its_name_is_unambiguous(tmp_path, scans, masks, expected):
    plan = create_plan(tmp_path, *scans, *(f"{prefix}label-lesion_roi" for prefix in masks))
    actual = get_pairings(plan).values()
    assert all(part in text for part, text in zip(expected, actual, strict=True)), actual


labels = st.sampled_from(["1", "10", "11", "a", "ab", "A", "lesion"])
acquisitions = st.tuples(labels, labels, labels)


@given(st.sets(acquisitions, min_size=1, max_size=6), st.sets(acquisitions, max_size=3), st.data())
def test_entities_match_exactly_and_every_file_is_accounted_for(
    tmp_path_factory, scans, extra_masks, data
):
    def get_name(acquisition):
        return "sub-{}_ses-{}_acq-{}".format(*acquisition)

    def get_stem(acquisition):
        return "sub-{}/ses-{}/anat/".format(*acquisition) + get_name(acquisition)

    masks = extra_masks | data.draw(st.sets(st.sampled_from(sorted(scans))))
    plan = create_plan(
        tmp_path_factory.mktemp("dataset"),
        *(f"{get_stem(scan)}_T1w" for scan in scans),
        *(f"{get_stem(mask)}_label-lesion_roi" for mask in masks),
    )
    actual = {job.name: job.masks[0].mask.name for job in plan.jobs}
    assert actual == {get_name(e): f"{get_name(e)}_label-lesion_roi.nii.gz" for e in scans & masks}
    expected_failures = {get_name(scan) for scan in scans - masks}
    expected_failures |= {f"{get_name(mask)}_label-lesion_roi" for mask in masks - scans}
    assert {exclusion.name for exclusion in plan.exclusions} == expected_failures


def test_aphasia_recovery_cohort_masks_are_drawn_on_the_t2w(tmp_path):
    mask = f"derivatives/lesion_masks/{ARC_SESSION}_acq-spc3_run-4_T2w_desc-lesion_mask"
    scans = ("acq-tfl3p2_run-3_T1w", "acq-spc3_run-4_T2w", "acq-tse3_run-5_T2w")
    plan = create_plan(tmp_path, mask, *(f"{ARC_SESSION}_{scan}" for scan in scans))
    (job,) = plan.jobs
    assert [scan.name for scan in job.scans] == ["sub-M2_ses-217_acq-tfl3p2_run-3"]
    assert job.masks[0].drawn_on == tmp_path / f"{ARC_SESSION}_acq-spc3_run-4_T2w.nii.gz"


@pytest.mark.parametrize(
    ("options", "expected_groups", "expected_failures"),
    [
        ({}, [["1_T1w"]], ["sub-01_ses-2", "sub-01_ses-3_desc-lesion_FLAIR_mask"]),
        ({"all_contrasts": True}, [["1_T1w", "1_T2w"], ["3_FLAIR"]], ["sub-01_ses-2"]),
        ({"longitudinal": True}, [["1_T1w", "2_T1w"]], []),
        (
            {"all_contrasts": True, "longitudinal": True},
            [["1_T1w", "1_T2w", "2_T1w", "3_FLAIR"]],
            [],
        ),
    ],
)
def test_contrasts_and_sessions_are_joined_on_request(
    tmp_path, options, expected_groups, expected_failures
):
    names = ("1_T1w", "1_T2w", "1_desc-lesion_mask", "2_T1w", "3_FLAIR", "3_FLAIR_desc-lesion_mask")
    paths = (f"sub-01/ses-{name[0]}/anat/sub-01_ses-{name}" for name in names)
    plan = create_plan(tmp_path, *paths, **options)
    assert [[scan.path.name[11:-7] for scan in job.scans] for job in plan.jobs] == expected_groups
    assert [exclusion.name for exclusion in plan.exclusions] == expected_failures
    assert len(plan.jobs[0].masks) == (2 if options.get("longitudinal") else 1)


def test_a_mask_without_a_modality_was_drawn_on_the_scan_whose_grid_it_has(tmp_path):
    stem = tmp_path / "sub-01/anat/sub-01"
    for suffix, spacing in (("T1w", 1), ("T2w", 3), ("FLAIR", 2)):
        save_image(Path(f"{stem}_{suffix}.nii"), np.ones((4, 4, 4), bool), spacing)
    for spacing, expected in ((1, None), (2, Path(f"{stem}_FLAIR.nii")), (0.5, None)):
        save_image(Path(f"{stem}_desc-lesion_mask.nii"), np.ones((4, 4, 4), bool), spacing)
        assert create_plan(tmp_path).jobs[0].masks[0].drawn_on == expected


def test_a_mask_does_not_cross_session_directories(tmp_path):
    names = ("sub-01/ses-pre/anat/sub-01_ses-pre_T1w", "sub-01/ses-post/anat/sub-01_label-L_mask")
    plan = create_plan(tmp_path, *names, "sub-01/ses-pre/anat/sub-02_ses-pre_label-L_mask")
    assert not plan.jobs
    assert "is named sub-02 but is in the directory sub-01" in str(get_pairings(plan))
    assert "ses-post/anat/sub-01_label-L_mask.nii.gz matches no T1w" in str(get_pairings(plan))


def test_skip_unmasked_skips_only_controls(tmp_path):
    plan = create_plan(
        tmp_path,
        *(f"sub-0{number}/anat/sub-0{number}_T1w" for number in (1, 2, 3)),
        "label-lesion_roi",
        "sub-02/anat/sub-02_desc-brain_mask",
        "sub-03/anat/sub-03_T1w_lesion-manual",
        "sub-04/anat/sub-04_t1w",
        skip_unmasked=True,
    )
    statuses = {exclusion.name: exclusion.status for exclusion in plan.exclusions}
    assert statuses == {"sub-02": "skipped", "sub-03": "failed", "sub-04_t1w": "failed"}


@pytest.fixture
def sessions(tmp_path):
    stems = (f"sub-{s}/ses-{v}/anat/sub-{s}_ses-{v}" for s, v in (("01", 1), ("01", 2), ("02", 1)))
    create_plan(tmp_path, *(f"{stem}_{end}" for stem in stems for end in ("T1w", "label-L_mask")))
    return tmp_path


def test_selectors_accept_prefixes_label_files_and_filter_files(sessions):
    def select_cases(*arguments):
        selection = BidsSelection.from_arguments(*arguments)
        return create_plan(sessions, selection=selection).case_names

    (label_file := sessions / "labels.txt").write_text("sub-01\r\n")
    (filter_file := sessions / "filter.json").write_text(
        json.dumps({"t1w": {"session": ["2"], "run": None}, "bold": {"task": "rest"}})
    )
    assert select_cases([], ["ses-1"], None) == ["sub-01_ses-1", "sub-02_ses-1"]
    assert select_cases([str(label_file)], [], None) == ["sub-01_ses-1", "sub-01_ses-2"]
    assert select_cases([], [], filter_file) == ["sub-01_ses-2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"selection": BidsSelection(["01", "2"])}, "No scan matches sub-2"),
        ({"selection": BidsSelection(["01", "02"], ["2"])}, "sub-02 in ses-2"),
        ({"selection": BidsSelection([], ["1", "3"])}, "No scan matches ses-3"),
        ({"selection": BidsSelection(queries={"t1w": {"run": 1}})}, "'t1w' of --bids-filter-file"),
        ({"selection": BidsSelection(queries={"t1w": {"sesion": 1}})}, "unknown entity 'sesion'"),
        ({"mask_pattern": "*_seg.nii.gz"}, "matches --mask-pattern"),
    ],
)
def test_a_selector_that_matches_nothing_is_an_error(sessions, arguments, message):
    with pytest.raises(InputError, match=message):
        create_plan(sessions, **arguments)
