"""`catch batch` and `catch review`: listing, summary, decisions and exit codes."""

import gc
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from cohorts import (
    MASK,
    SHAPE,
    compute_dice,
    find_files_containing,
    read_column,
    write_case,
    write_mask,
    write_scan,
    write_table,
)
from heads import make_head, make_lesion, make_pose
from phantoms import read_voxels, save_image

from catch_mri.core.errors import InputError
from catch_mri.core.options import Options
from catch_mri.inputs.subject import Subject
from catch_mri.workflows.cohort.batch import BatchOutputs, plan_batch
from catch_mri.workflows.cohort.paths import to_portable_path
from catch_mri.workflows.cohort.run import RunSettings, run_cohort

pytest_plugins = ["batch_fixtures"]


def test_a_bad_case_is_named_and_the_rest_are_filled(run_batch, cases, results, tmp_path):
    (cases / "a" / "a-t1n-voided.nii.gz").write_bytes(b"damaged")
    save_image(cases / "b" / "b-mask.nii.gz", np.zeros(SHAPE, bool))
    (write_case(cases, "d") / "d-t1n-voided.nii.gz").unlink()
    write_mask(write_case(cases, "e") / "e-mask.nii")
    write_scan(cases / "f" / "f_t1.nii.gz")
    write_scan(cases / "site" / "g" / "t1n.nii.gz")
    unused = write_mask(write_case(cases, "c", seed=2) / "c_mask_edited.nii.gz")
    run = run_batch(cases)
    assert run.code == 1 and f"{unused} was not used" in run.err
    for text in ("a-t1n-voided.nii.gz", "d-t1n-voided.nii.gz", "two mask files", "f_t1.nii.gz"):
        assert text in run.err
    expected_volumes = dict.fromkeys(["a", "d", "e", "f", "site/g"], "") | {"b": "0", "c": "0.123"}
    assert read_column(results, "lesion_ml") == expected_volumes
    assert read_column(results) == {
        name: "filled" if volume else "failed" for name, volume in expected_volumes.items()
    }
    assert {path.name for path in results.glob("*.gz")} == {
        f"{n}-t1n-inference.nii.gz" for n in "bc"
    }
    assert find_files_containing(results, tmp_path) == []


def test_planning_resolves_a_linear_number_of_paths(tmp_path, results):
    def count_resolve_calls(case_count):
        root = tmp_path / str(case_count)
        for index in range(case_count):
            (root / f"c{index}").mkdir(parents=True)
            for kind in ("t1n", "mask", "atlas"):
                (root / f"c{index}" / f"c{index}-{kind}.nii.gz").touch()
        with patch.object(Path, "resolve", autospec=True, side_effect=Path.resolve) as resolve:
            plan = plan_batch(root, BatchOutputs(results))
        assert len(plan.jobs) == len(plan.unused_files) == case_count
        return resolve.call_count

    assert count_resolve_calls(50) <= 10 * count_resolve_calls(5)


def test_an_unwritable_output_directory_stops_the_run_at_once(run_batch, cases, results):
    results.touch()
    run = run_batch(cases)
    assert (run.code, run.out) == (1, "") and str(results) in run.err


def test_only_a_brats_id_enters_the_seed(run_batch, cases, results, tmp_path):
    write_case(cases, "copy", seed=0)
    rows = (f"{n}2,cases/{n}/{n}-t1n-voided.nii.gz,cases/a/a-mask.nii.gz" for n in ("a", "copy"))
    table = write_table(tmp_path / "table.csv", "id,scan,mask", *rows)
    for source, suffix, is_equal in (
        (cases, "-t1n-inference", False),
        (table, "2-inpainted", True),
    ):
        run_batch(source, "--no-qc")
        first, second = (read_voxels(results / f"{name}{suffix}.nii.gz") for name in ("a", "copy"))
        assert np.array_equal(first, second) == is_equal


def test_names_stay_text_in_the_summary(run_batch, results, tmp_path):
    write_case(tmp_path / "cases", "=1+1")
    write_case(tmp_path / "cases", "caf\udce9")  # Latin-1 bytes on disk
    assert run_batch(tmp_path / "cases").code == 0
    assert list(read_column(results)) == ["'=1+1", "caf\\udce9"]


def test_a_path_through_the_root_is_not_published():
    scan, source = Path("/home/a/study/p1/t1.nii"), Path("/home/a/study")
    assert to_portable_path(scan, Path("/home/a/results"), source) == "../study/p1/t1.nii"
    assert to_portable_path(scan, Path("/scratch/results"), source) == "sourcedata/study/p1/t1.nii"


def plan_table(directory, *rows, **options):
    table = write_table(directory / "table.csv", *rows)
    return plan_batch(table, BatchOutputs(directory / "results"), **options)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["scan,mask", "x/t1.nii,m", "y z/t1.nii,n"], [["x_t1"], ["y z_t1"]]),
        (
            ["Subject ID,scan,mask", "Müller,a.nii,m", "n/a,b.nii,n", "n/a,c.nii,o"],
            [["Müller"], ["b"], ["c"]],
        ),
        (
            ["subject,scan,mask", "p,p_t1.nii,", "q,t1.nii,n", "p,flair.nii,m"],
            [["p_t1", "p_flair"], ["q"]],
        ),
        (["subject,scan,mask", "p,t1.nii,m", "p,t1.nii,n"], [["p"]]),
        (["subject,visit,scan,mask", "p,1,1/t1.nii,m", "p,2,2/t1.nii,n"], [["p_1_t1"], ["p_2_t1"]]),
        (["id,subject,scan,mask", "a,p,a.nii,m", "b,p,b.nii,n"], [["a"], ["b"]]),
        (["id,subject,scan,mask", "a,p,a.nii,m", "b,p,b.nii,NA"], [["a", "b"]]),
    ],
)
def test_rows_are_named_and_grouped_by_subject_and_session(tmp_path, rows, expected):
    plan = plan_table(tmp_path, *rows)
    assert [[scan.name for scan in job.scans] for job in plan.jobs] == expected


def test_longitudinal_joins_the_sessions_of_a_table(tmp_path):
    rows = ("subject,visit,scan,mask,mask_on", "p,1,a.nii,m.nii,", "p,2,b.nii,n.nii,flair.nii")
    (job,) = plan_table(tmp_path, *rows, longitudinal=True).jobs
    assert [mask.drawn_on.name for mask in job.masks] == ["a.nii", "flair.nii"]


def test_a_table_gives_guides_and_transforms(tmp_path):
    rows = ("p,a.nii,m.nii,before.nii,", "p,b.nii,,,identity", "p,c.nii,,,c.tfm")
    (job,) = plan_table(tmp_path, "subject,scan,mask,guide,transform", *rows).jobs
    assert (job.guide, job.reference) == (tmp_path / "before.nii", tmp_path / "a.nii")
    assert list(job.transforms.values()) == [Path("identity"), tmp_path / "c.tfm"]
    (job,) = plan_table(tmp_path, "scan,mask,mask_on,transform", "a.nii,m.nii,b.nii,b.tfm").jobs
    assert job.transforms == {tmp_path / "b.nii": tmp_path / "b.tfm"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["p,a.nii,m.nii,x.tfm"], "line 2: the transform needs a mask_on"),
        (["p,a.nii,m.nii,identity", "p,b.nii,,identity"], "line 3: every scan has a transform"),
        (["p,a.nii,,", "p,b.nii,m.nii,x.tfm", "p,b.nii,n.nii,y.tfm"], "several transforms"),
    ],
)
def test_a_transform_that_cannot_apply_fails_its_case(tmp_path, rows, message):
    plan = plan_table(tmp_path, "subject,scan,mask,transform", *rows)
    assert not plan.jobs and message in plan.exclusions[0].message


def test_a_dry_run_names_a_missing_transform(run_batch, tmp_path):
    rows = ("scan,mask,mask_on,transform", "a.nii,m.nii,b.nii,x.tfm", "b.nii,m.nii,a.nii,identity")
    run = run_batch(write_table(tmp_path / "table.csv", *rows), "--dry-run")
    assert "x.tfm does not exist" in run.err and "identity" not in run.err


def test_rows_without_paths_fail_or_are_skipped(tmp_path):
    rows = ("id,scan,mask", "a,a.nii,", "b,,m.nii")
    for skip_unmasked, expected in ((False, ["failed", "failed"]), (True, ["skipped", "failed"])):
        plan = plan_table(tmp_path, *rows, skip_unmasked=skip_unmasked)
        assert [exclusion.status for exclusion in plan.exclusions] == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["id,scan,mask", "../up,s.nii,m.nii"], "line 2"),
        (["id,scan,mask", "a,s.nii,m.nii", "A,t.nii,m.nii"], "several rows"),
        (["scan,mask", "s.nii,m.nii", "s.nii,n.nii"], "several rows"),
    ],
)
def test_unusable_ids_are_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        plan_table(tmp_path, *rows)


def test_a_subjects_scans_share_the_mask_of_one_row(run_batch, results, tmp_path):
    pose = make_pose((0, 0, 6), (4, -2, 1))
    t1, flair = make_head("t1"), make_head("flair", pose)
    for name, image in {"t1": t1, "flair": flair, "mask": make_lesion(flair, pose)}.items():
        save_image(tmp_path / f"{name}.nii", image)
    table = write_table(
        tmp_path / "table.csv", "subject,scan,mask", "p,t1.nii,", "p,flair.nii,mask.nii"
    )
    assert run_batch(table, "--fill", "mean", "--output-mask").code == 0
    is_changed = read_voxels(results / "p_t1-inpainted.nii.gz") != read_voxels(t1)
    assert compute_dice(is_changed, read_voxels(make_lesion(t1))) > 0.85
    assert np.array_equal(is_changed, read_voxels(results / "p_t1-mask-used.nii.gz"))
    assert "2 unchanged" in run_batch(table, "--fill", "mean", "--output-mask").out


def test_no_case_overwrites_another_cases_input(run_batch, results, tmp_path):
    write_scan(results / "t1-inpainted.nii.gz")
    rows = ("scan,mask", "t1.nii.gz,m.nii", "results/t1-inpainted.nii.gz,m.nii")
    run = run_batch(write_table(tmp_path / "table.csv", *rows))
    assert run.code == 1 and "would replace the input" in run.err


def test_scans_do_not_accumulate_in_memory(tmp_path, results, tiny_weights):
    for number in range(8):
        write_case(tmp_path / "cases", f"case{number}")
    counts = []

    def count_subjects(*_):
        counts.append(sum(type(each) is Subject for each in gc.get_objects()))

    gc.collect()
    count_subjects()
    initial_count = counts.pop()  # held by other tests in this process
    plan = plan_batch(tmp_path / "cases", BatchOutputs(results))
    run_cohort(plan, RunSettings(results, Options(weights=tiny_weights)), count_subjects)
    assert len(counts) == 8 and max(counts) - initial_count <= 4


def export_decisions(path, document, **decisions):
    """The table that the review page exports."""
    fingerprints = {case["case"]: case["checks"]["fingerprint"] for case in document["cases"]}
    rows = (f"{n},{d},=note,{fingerprints.get(n, 'f0')}," for n, d in decisions.items())
    return write_table(path, "case,decision,note,fingerprint,time", *rows)


def test_decisions_are_merged_and_expire_when_a_case_is_refilled(
    run_batch, catch, cases, results, tmp_path
):
    write_case(cases, "c", seed=2)
    document = json.loads(run_batch(cases, "--json").out)
    table = export_decisions(tmp_path / "export.csv", document, a="accept", b="reject", x="accept")
    run = catch("review", results, table)
    assert run.code == 0 and "unknown cases were ignored: x" in run.err
    assert read_column(results, "decision") == {"a": "accept", "b": "reject", "c": ""}
    assert read_column(results, "note")["a"] == "'=note"
    write_mask(cases / "b" / "b-mask.nii.gz", radius=4)
    run_batch(cases)
    assert read_column(results, "decision") == {"a": "accept", "b": "", "c": ""}
    assert (results / "catch-qc.html").read_text().count('"hasExpired": true') == 1
    assert "have expired: b" in catch("review", results, table).err


@pytest.mark.parametrize(
    ("is_current", "time", "expected"),
    [(True, "", "reject"), (True, "2020-01-01", "accept"), (False, "2020-03-01", "accept")],
)
def test_the_latest_decision_on_the_current_fill_wins(
    run_batch, catch, cases, results, tmp_path, is_current, time, expected
):
    fingerprint = json.loads(run_batch(cases, "--json").out)["cases"][0]["checks"]["fingerprint"]
    rows = (
        f"a,accept,{fingerprint},2020-02-01",
        f"a,reject,{fingerprint if is_current else 'f0'},{time}",
    )
    for row in rows:
        table = write_table(tmp_path / "export.csv", "case,decision,fingerprint,time", row)
        assert catch("review", results, table).code == 0
    assert read_column(results, "decision")["a"] == expected


def test_fail_on_follows_the_checks_unless_a_reviewer_decided(run_batch, catch, results, tmp_path):
    save_image(tmp_path / "t1.nii", read_voxels(write_scan(tmp_path / "t1.nii")) + 900 * MASK)
    write_mask(tmp_path / "m.nii", radius=2)  # leaves bright lesion outside the mask
    table = write_table(tmp_path / "table.csv", "scan,mask", "t1.nii,m.nii")
    run = run_batch(table, "--no-qc", "--json", "--fail-on", "doubtful")
    assert run.code == 3 and read_column(results, "verdict") == {"t1": "doubtful"}
    assert run_batch(table, "--no-qc").code == 0
    for decision, code in (("accept", 0), ("reject", 3)):
        export = export_decisions(tmp_path / "export.csv", json.loads(run.out), t1=decision)
        assert catch("review", results, export, "--fail-on", "doubtful").code == code
        assert run_batch(table, "--no-qc", "--fail-on", "doubtful").code == code
