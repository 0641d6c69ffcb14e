"""Several runs into one output directory: resuming, ownership, and results of format 1."""

import json
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from cohorts import (
    MASK,
    find_files_containing,
    read_column,
    read_tree,
    write_case,
    write_mask,
    write_scan,
    write_table,
)
from heads import make_head, make_lesion
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from phantoms import read_voxels, save_image
from scipy import ndimage

from catch_mri.workflows.cohort import pipeline
from catch_mri.workflows.cohort import run as cohort_run

pytest_plugins = ["batch_fixtures"]

FORMAT_1 = Path(__file__).parent / "formats" / "1" / "cohort"


def write_site(directory, seed):
    write_scan(directory / "p1/t1.nii", seed)
    write_mask(directory / "p1/mask.nii")
    return write_table(directory / "table.csv", "scan,mask", "p1/t1.nii,p1/mask.nii")


def test_a_rerun_skips_only_what_is_unchanged(run_batch, cases, results, tmp_path, tiny_weights):
    def list_refilled(*flags):
        assert run_batch(cases, *flags).code == 0
        return "".join(name for name, status in read_column(results).items() if status == "filled")

    assert list_refilled("--no-qc") == "ab"
    assert list_refilled() == "ab"  # the review page needs slices
    assert list_refilled() == ""
    write_mask(cases / "a" / "a-mask.nii.gz", radius=4)
    assert list_refilled() == "a"
    (results / "b-t1n-inference.nii.gz").write_bytes(b"modified")
    assert list_refilled() == "b"
    for flags in (["--seed", 1], ["--dilate", 1], ["--output-mask"]):
        assert list_refilled("--no-qc", *flags) == "ab"
    other_weights = tmp_path / "other.safetensors"
    other_weights.write_bytes(tiny_weights.read_bytes()[:-4] + bytes(4))
    assert list_refilled("--no-qc", "--weights", other_weights) == "ab"
    assert not list(results.glob("*-mask-used.nii.gz")) and not (results / "catch-qc.html").exists()


def test_a_guided_fill_lists_no_donor_and_is_reused_only_with_its_guide(catch, results, tmp_path):
    def run_with_guide(guide):
        rows = ("scan,mask,mask_on,transform,guide", f"t1.nii,m.nii,old.nii,identity,{guide}")
        run = catch("batch", write_table(tmp_path / "table.csv", *rows), results, "--no-qc")
        assert run.code == 0, run.err
        return read_column(results)["t1"], "warped" in (results / "catch-methods.txt").read_text()

    save_image(tmp_path / "t1.nii", make_head())
    save_image(tmp_path / "old.nii", make_head(noise_seed=1))
    save_image(tmp_path / "m.nii", make_lesion(make_head()))
    assert run_with_guide("old.nii") == ("filled", False)
    sidecar = json.loads((results / "t1-inpainted.json").read_text())
    assert "donor" not in sidecar["InpaintingSettings"]
    (path,) = results.glob(".catch/*.json")
    entry = json.loads(path.read_text())
    entry["outcome"]["settings"]["donor"] = "a template"  # as 0.6.0 stored it
    path.write_text(json.dumps(entry))
    assert run_with_guide("old.nii") == ("unchanged", False)
    assert run_with_guide("") == ("filled", True)


def test_a_threshold_of_one_half_is_not_the_default_for_a_soft_mask(run_batch, results, tmp_path):
    table = write_site(tmp_path / "site", 0)
    mask = save_image(tmp_path / "site/p1/mask.nii", 255 * ndimage.gaussian_filter(1.0 * MASK, 1))
    values = read_voxels(mask)
    for flags in ([], ["--threshold", 0.5], []):
        run_batch(table, "--no-qc", *flags)
        expected_ml = np.sum(values > (0.5 if flags else values.max() / 2)) / 1000
        assert float(read_column(results, "filled_ml")["t1"]) == pytest.approx(expected_ml)
        assert ("half the maximum" in (results / "catch-methods.txt").read_text()) == (not flags)


@pytest.mark.parametrize("case", ["a", "b"])
def test_an_output_that_has_become_an_input_is_not_renamed(
    run_batch, results, tmp_path, monkeypatch, case
):
    table = write_table(write_site(tmp_path, 0), "id,scan,mask", "a,p1/t1.nii,p1/mask.nii")
    run_batch(table, "--output-mask")
    masks = {"a": "p1/mask.nii", case: results / "a-mask-used.nii.gz"}
    write_table(table, "id,scan,mask", *(f"{name},p1/t1.nii,{masks[name]}" for name in masks))
    monkeypatch.chdir(tmp_path)
    assert run_batch(table, "--seed", 1, output_directory="results").code == 0
    assert masks[case].exists()


def test_a_result_becomes_stale_if_its_changed_input_fails(run_batch, cases, results):
    run_batch(cases)
    content = (result := results / "a-t1n-inference.nii.gz").read_bytes()
    (cases / "a" / "a-mask.nii.gz").write_bytes(b"damaged")
    assert run_batch(cases).code == 1 and read_column(results, "output")["a"] == ""
    assert not result.exists() and Path(f"{result}.stale").read_bytes() == content


@pytest.mark.parametrize("absence", ["deleted", "dangling link", "annex pointer", "empty"])
def test_a_missing_input_never_costs_a_result(run_batch, results, tmp_path, absence):
    table = write_site(tmp_path / "site", 0)
    run_batch(table)
    content = (results / "t1-inpainted.nii.gz").read_bytes()
    scan = tmp_path / "site/p1/t1.nii"
    backup = scan.rename(tmp_path / "backup")
    if absence == "dangling link":
        scan.symlink_to("../.git/annex/objects/key")
    elif absence != "deleted":
        scan.write_text("/annex/objects/MD5E-s1--0.nii\n" if absence == "annex pointer" else "")
    run = run_batch(table)
    assert run.code == 1 and str(scan) in run.err and read_column(results) == {"t1": "failed"}
    assert (results / "t1-inpainted.nii.gz").read_bytes() == content
    backup.replace(scan)
    assert run_batch(table).code == 0 and read_column(results) == {"t1": "unchanged"}


def test_wrong_settings_never_cost_a_result(run_batch, cases, results):
    run_batch(cases)
    assert run_batch(cases, "--label", 4).code == 1
    assert len(list(results.glob("*-t1n-inference.nii.gz"))) == 2


@pytest.mark.parametrize("flags", [[], ["--predictions-only"]])
def test_another_source_with_the_same_id_is_refused(run_batch, results, tmp_path, flags):
    table = write_site(tmp_path / "A", 0)
    assert [run_batch(table, *flags, "--dilate", radius).code for radius in (0, 1)] == [0, 0]
    before = read_tree(results)
    run = run_batch(write_site(tmp_path / "B", 1))
    assert run.code == 1 and "another source" in run.err and read_tree(results) == before
    (results / "t1-inpainted.nii.gz").unlink()
    assert run_batch(tmp_path / "B/table.csv").code == 0


def test_a_source_that_finishes_during_the_run_is_not_replaced(
    run_batch, results, tmp_path, monkeypatch
):
    run_batch(write_site(tmp_path / "A", 0))
    content = (results / "t1-inpainted.nii.gz").read_bytes()
    monkeypatch.setattr(cohort_run, "claim_outputs", lambda plan, cache: plan)
    run = run_batch(write_site(tmp_path / "B", 1))
    assert run.code == 1 and "another source" in run.err
    assert (results / "t1-inpainted.nii.gz").read_bytes() == content


def test_another_scan_at_the_same_path_keeps_the_earlier_result(run_batch, results, tmp_path):
    contents = set()
    for seed in range(3):
        run = run_batch(write_site(tmp_path / "mount", seed))
        contents.add((results / "t1-inpainted.nii.gz").read_bytes())
    assert "The scan has changed" in run.err
    assert {path.read_bytes() for path in results.glob("t1-inpainted.nii.gz*")} == contents


def test_a_table_may_repeat_a_brats_id(run_batch, cases, results, tmp_path):
    rows = ("id,scan,mask", "a,results/a-t1n-inference.nii.gz,cases/a/a-mask.nii.gz")
    table = write_table(tmp_path / "table.csv", *rows)
    assert [run_batch(source).code for source in (cases, table, cases, table)] == [0] * 4
    expected = {"a": "earlier run", "a-inpainted.nii.gz": "unchanged", "b": "earlier run"}
    assert read_column(results) == expected and not list(results.glob("*.stale"))


def test_a_failed_row_leaves_the_summary_with_its_table(run_batch, results, tmp_path):
    table = write_site(tmp_path / "site", 0)
    rows = table.read_text().splitlines()
    run_batch(write_table(table, *rows, "typo.nii,p1/mask.nii"))
    assert read_column(results) == {"t1": "filled", "typo": "failed"}
    run_batch(write_table(table, *rows))
    assert read_column(results) == {"t1": "unchanged"}


def test_predictions_only_removes_what_described_the_earlier_results(run_batch, cases, results):
    run_batch(cases)
    assert run_batch(cases, "--predictions-only", "--dilate", 1).code == 0
    assert not list(results.glob("catch-*.*")) and not list(results.glob("*.json"))
    assert not list(results.glob(".catch/*.json")) and not list(results.glob("catch-qc/*"))


def test_a_large_job_is_freed_before_the_next_is_read(run_batch, cases, results, monkeypatch):
    read_job, references, live_counts = pipeline.read_job, [], []

    def read_and_track(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        person = read_job(*arguments)
        references.append(weakref.ref(person.subjects[0].mask))
        return person

    monkeypatch.setattr(pipeline, "MAX_OVERLAPPED_VOXEL_COUNT", 0)
    monkeypatch.setattr(pipeline, "read_job", read_and_track)
    assert run_batch(cases).code == 0
    assert live_counts == [0, 0] and read_column(results) == {"a": "filled", "b": "filled"}


def test_the_cases_of_an_interrupted_shard_stay_in_the_summary(
    run_batch, catch, cases, results, monkeypatch
):
    def interrupt(*_, **__):
        raise SystemExit(143)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "fill_job", interrupt)
        assert run_batch(cases, "--shard", "1/2").code == 143
    assert run_batch(cases, "--shard", "2/2").code == 0
    assert read_column(results) == {"a": "pending", "b": "filled"}
    assert catch("review", results, "--fail-on", "doubtful").code == 1


STEPS = st.tuples(
    st.sampled_from(["A/table.csv", "B/table.csv", "A/cases", "B/cases"]),
    st.sampled_from(["none", "unmount", "move", "drop mask", "damage mask", "replace scan"]),
    st.sampled_from([(), ("--label", 4), ("--output-mask",), ("--skip-unmasked",)]),
)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(STEPS, min_size=1, max_size=4))
def test_no_sequence_of_runs_loses_a_finished_result(run_batch, tmp_path_factory, steps):
    """Two sites use the same ids. Only a changed input may turn a result into a `.stale` file."""
    root, finished = tmp_path_factory.mktemp("runs"), set()
    results = root / "results"
    for index, (source, change, flags) in enumerate([("A/table.csv", "none", ()), *steps]):
        shutil.rmtree(root / "data", ignore_errors=True)
        site = root / "data" / (f"{source[0]}{index}" if change == "move" else source[0])
        seed = 100 + index if change == "replace scan" else ord(source[0])
        scan, mask = sorted(write_case(site / "cases", "p1", seed).iterdir(), reverse=True)
        row = f"p1,{scan.relative_to(site)},{mask.relative_to(site)}"
        write_table(site / "table.csv", "id,scan,mask", row)
        if change == "unmount":
            shutil.rmtree(scan.parent)
        elif change == "drop mask":
            mask.unlink()
        elif change == "damage mask":
            mask.write_bytes(b"damaged")
        current = {path: path.read_bytes() for path in results.glob("*-*in*.nii.gz")}
        run = run_batch(site / source[2:], "--no-qc", *flags, output_directory=results)
        finished |= {path.read_bytes() for path in results.glob("*-*in*.nii.gz")}
        assert finished and finished <= set(read_tree(results).values())
        if change in ("unmount", "drop mask"):
            assert all(path.read_bytes() == content for path, content in current.items())
        if run.code == 0 and change != "drop mask":
            assert {"filled", "unchanged"} & set(read_column(results).values())


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Inputs and output directories of version 0.4.0, moved from where they were written."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "project"))


def test_a_batch_directory_of_format_1_opens_whole(format_1, catch, run_batch, tmp_path):
    results = Path("results")
    headings = ("verdict", "lesion_ml", "self_test_error", "noise", "messages", "output")
    expected = {heading: read_column(results, heading) for heading in headings}
    assert catch("review", results).code == 0
    assert {heading: read_column(results, heading) for heading in headings} == expected
    assert read_column(results, "scan")["a"] == "../cases/a/a-t1n-voided.nii.gz"
    assert "/9j/" in (results / "catch-qc.html").read_text()  # a JPEG's signature, in Base64
    other_site = write_case(tmp_path / "other", "a", seed=5)
    assert "another source" in run_batch(other_site, output_directory=results).err
    shutil.copy("cases/a/a-mask.nii.gz", "cases/b/b-mask.nii.gz")
    assert run_batch("cases", output_directory=results).code == 0
    assert read_column(results) == {"a": "filled", "b": "filled"}
    assert not list(results.glob("*.stale"))


def test_a_bids_directory_of_format_1_opens_whole(format_1, catch, tiny_weights):
    results = Path("study/derivatives/catch")
    command = ("bids", "study", results, "--skip-unmasked", "--weights", tiny_weights)
    assert catch(*command, "--participant-label", "02").code == 0
    assert read_column(results) == {"sub-01": "earlier run", "sub-02": "skipped"}
    assert read_column(results, "filled_ml")["sub-01"] == "0.179"
    assert read_column(results, "dilate")["sub-01"] == "1"
    assert catch(*command).code == 0 and read_column(results)["sub-01"] == "filled"
    assert find_files_containing(results, "file://") == [] and not list(results.rglob("*.stale"))
