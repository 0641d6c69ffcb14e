"""The review page in a real browser, and the static picture."""

import csv
import io
import shutil
from base64 import b64decode
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from phantoms import make_affine, make_brain, make_sphere
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from catch_mri.core.volume import Volume
from catch_mri.inference.engine import Fill
from catch_mri.qc.checks import run_checks
from catch_mri.qc.decisions import Decision, read_decisions
from catch_mri.qc.page import render_page
from catch_mri.qc.picture import OUTLINE_COLOUR, TILE_SIZE, draw_comparison, render_picture
from catch_mri.qc.results import Checks, ReviewCase
from catch_mri.qc.slices import encode_slices, get_slices_path

MARKUP = "</script><img src=x onerror=alert(1)>&amp;{{ 1 }}"
HEALTHY = make_brain()
RIGHT_LESION = make_sphere((27, 30, 22), 3)  # right, anterior and superior, in white matter
LEFT_LESION = make_sphere((11, 20, 14), 2)
MASK = RIGHT_LESION | LEFT_LESION
SCAN = Volume(np.where(MASK, 0.3 * HEALTHY, HEALTHY), make_affine(2.0))
READ_CENTRE = """canvas => [...canvas.getContext("2d")
    .getImageData(canvas.width / 2, canvas.height / 2, 1, 1).data].slice(0, 3)"""


def make_case(name, filled=HEALTHY, scan=SCAN, mask=MASK):
    """A case and its slices."""
    fill = Fill(filled, np.float32(8) * mask)
    checks = run_checks(scan, mask, fill)
    case = ReviewCase(
        name,
        "doubtful" if checks.flags else "ok",
        "/home/Jane Roe/t1.nii.gz",
        ["/home/Jane Roe/mask.nii.gz"],
        volume_ml=1.0,
        checks=checks,
        settings={"version": "9.8.7", "fill": "anatomy", "seed": 41},
    )
    return case, encode_slices(scan, mask, fill, checks)


def write_cohort(directory, cases_with_slices, **keywords):
    for case, slices in cases_with_slices:
        if slices:
            path = directory / get_slices_path(case.name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(slices)
    page = directory / "catch-qc.html"
    page.write_bytes(render_page([case for case, _ in cases_with_slices], **keywords))
    return page.as_uri()


@pytest.fixture(scope="module")
def cohort():
    failed = ReviewCase(
        "unreadable",
        "failed",
        "/home/Jane Roe/t1.nii.gz",
        error_message=f"Cannot read /home/Jane Roe/t1.nii.gz: {MARKUP}",
    )
    return [
        make_case("clean"),
        make_case(MARKUP),
        make_case("bright", HEALTHY + 20 * LEFT_LESION),
        make_case("brighter", HEALTHY + 60 * LEFT_LESION),
        (failed, b""),
    ]


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """An offline browser tab. The test fails on a script error, a dialog or a network request."""
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 800}, offline=True) as context:
        expect.set_options(timeout=30_000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith("http") and problems.append(sent.url))
        yield page
    assert not problems


def open_case(page, name):
    page.locator("#case-list").get_by_text(name, exact=True).click()
    expect(page.locator("#viewer")).to_be_visible()


def list_names(page):
    return page.locator("#case-list li:visible .name").all_text_contents()


def read_canvas(page, selector):
    url = page.locator(selector).evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(b64decode(url.partition(",")[2]))))


def find_outline(pixels):
    return pixels[..., 2].astype(int) - pixels[..., 0] > 100


def test_the_worst_case_and_lesion_come_first(page, cohort, tmp_path):
    page.goto(write_cohort(tmp_path, cohort))
    assert list_names(page) == ["unreadable", "brighter", "bright", MARKUP, "clean"]
    open_case(page, "brighter")
    lesions = page.locator("#lesion option").all_text_contents()
    assert lesions == ["Lesion 1 of 2 · 0.264 ml · bright · seam", "Lesion 2 of 2 · 0.984 ml"]


def test_text_stays_text_and_no_directory_is_published(page, cohort, tmp_path):
    page.goto(write_cohort(tmp_path, cohort))
    expect(page.locator("#messages")).to_have_text(f"Cannot read t1.nii.gz: {MARKUP}")
    open_case(page, MARKUP)
    expect(page.locator("#case-name")).to_have_text(MARKUP)
    assert page.locator("img[src=x]").count() == 0
    assert "Roe" not in (tmp_path / "catch-qc.html").read_text(encoding="utf-8")
    page.get_by_role("button", name="Methods").click()
    expect(page.locator("#methods-text")).to_contain_text("catch 9.8.7")


@pytest.mark.parametrize(("key", "plane"), [("1", "axial"), ("2", "coronal"), ("3", "sagittal")])
def test_every_slice_of_a_lesion_is_shown_before_and_after(page, tmp_path, key, plane):
    case, slices = make_case("one", mask=RIGHT_LESION)
    (tmp_path / "qc.html").write_bytes(render_page([case], slices={"one": slices}))
    page.goto((tmp_path / "qc.html").as_uri())
    expect(page.locator("#viewer")).to_be_visible()
    for pressed in (key, "o", *["ArrowDown"] * 4):
        page.keyboard.press(pressed)
    ratios = []
    for _ in range(9):
        before, after = (
            page.locator(f"#{plane} .{name}").evaluate(READ_CENTRE)[0]
            for name in ("before", "after")
        )
        ratios.append(before / after)
        page.keyboard.press("ArrowUp")
    assert ratios == pytest.approx([1, *[0.3] * 7, 1], abs=0.01)


def test_the_view_has_the_subjects_orientation_and_its_controls_work(page, tmp_path):
    def reorient(array):
        image = nib.Nifti1Image(array.astype(np.float32), SCAN.affine)
        return image.as_reoriented(np.array([[2, -1], [0, -1], [1, 1]]))

    scan = Volume(reorient(SCAN.voxels).get_fdata(), reorient(SCAN.voxels).affine)
    mask = reorient(RIGHT_LESION).get_fdata() > 0
    page.goto(write_cohort(tmp_path, [make_case("one", reorient(HEALTHY).get_fdata(), scan, mask)]))
    page.get_by_label("Whole head").check()
    for plane in ("axial", "coronal", "sagittal"):
        outline = find_outline(read_canvas(page, f"#{plane} .before"))
        rows, columns = np.nonzero(outline)
        assert rows.mean() < outline.shape[0] / 2 and columns.mean() > outline.shape[1] / 2

    def measure_width():
        return np.ptp(np.nonzero(find_outline(read_canvas(page, "#axial .before")))[1])

    width = measure_width()
    page.get_by_label("Zoom in").click()
    assert measure_width() == pytest.approx(1.25 * width, abs=3)
    page.get_by_label("Outline").uncheck()
    assert not find_outline(read_canvas(page, "#axial .before")).any()
    page.get_by_label("Whole head").uncheck()
    page.get_by_label("Uncertainty").check()
    red, green, _ = page.locator("#axial .after").evaluate(READ_CENTRE)
    assert red > 2 * green
    page.locator("#coronal .before").hover()
    page.mouse.wheel(0, -100)
    expect(page.locator("#coronal output")).to_have_text("coronal 31 (5/7)")


def test_decisions_survive_a_reload_and_export_as_a_table(page, cohort, tmp_path):
    page.goto(write_cohort(tmp_path, cohort))
    open_case(page, "brighter")
    page.keyboard.press("n")
    page.keyboard.type('=1+1, "a" größer\n')  # letters that are also shortcuts
    page.keyboard.press("r")
    expect(page.locator("#case-name")).to_have_text("bright")
    page.get_by_role("button", name="Accept").click()
    page.keyboard.press("a")
    page.reload()
    expect(page.locator("#progress")).to_have_text("3 of 4 reviewed")
    expect(page.locator("#case-name")).to_have_text("clean")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    assert download.value.suggested_filename == "catch-decisions.csv"
    decisions = read_decisions(download.value.path())
    assert {name: (each.decision, each.note) for name, each in decisions.items()} == {
        "brighter": ("reject", '=1+1, "a" größer'),
        "bright": ("accept", ""),
        MARKUP: ("accept", ""),
    }
    assert decisions["bright"].fingerprint == cohort[2][0].checks.fingerprint
    with download.value.path().open(encoding="utf-8-sig", newline="") as table:
        assert next(csv.DictReader(table))["note"].startswith("'=")


def test_a_decision_expires_when_its_case_is_refilled(page, cohort, tmp_path):
    page.goto(write_cohort(tmp_path, cohort[:3]))
    open_case(page, "clean")
    page.keyboard.press("a")
    merged = {
        case.name: Decision("reject", "merged", case.checks.fingerprint, "")
        for case, _ in cohort[:2]
    }
    write_cohort(tmp_path, [make_case("clean", HEALTHY + MASK), *cohort[1:3]], decisions=merged)
    page.reload()
    expect(page.locator("#notice")).to_contain_text("expired")
    expect(page.locator("#progress")).to_have_text("1 of 3 reviewed")
    open_case(page, MARKUP)
    expect(page.get_by_label("Note")).to_have_value("merged")


def test_missing_or_newer_slices_are_reported(page, cohort, tmp_path):
    (clean, _), (other, _) = cohort[:2]
    page.goto(write_cohort(tmp_path, [(clean, cohort[2][1]), (other, b"")]))
    expect(page.locator("#notice")).to_contain_text("Keep that directory beside this page")
    page.keyboard.press("j")
    expect(page.locator("#notice")).to_contain_text("refilled after the page was written")
    expect(page.locator("#viewer")).to_be_hidden()


def test_a_format_1_record_shows_its_thumbnail(page, tmp_path):
    jpeg = io.BytesIO()
    Image.new("RGB", (90, 60)).save(jpeg, "jpeg")
    case = ReviewCase("old", "ok", checks=Checks(0.05, 0.01), thumbnail=jpeg.getvalue())
    page.goto(write_cohort(tmp_path, [(case, b"")]))
    expect(page.locator("#thumbnail")).to_have_js_property("naturalWidth", 90)


def test_a_thousand_cases_can_be_searched_and_filtered(page, cohort, tmp_path):
    clean, slices = cohort[0]
    copies = [
        (replace(clean, name=f"sub-{index:04}"), slices if index == 777 else b"")
        for index in range(1000)
    ]
    page.goto(write_cohort(tmp_path, copies + cohort))
    assert (tmp_path / "catch-qc.html").stat().st_size < 1_000_000
    page.keyboard.press("/")
    page.keyboard.insert_text("SUB-0777")
    page.keyboard.press("Enter")
    expect(page.locator("#viewer")).to_be_visible()
    page.keyboard.press("r")
    page.get_by_label("Search").fill("")
    page.get_by_label("Filter by decision").select_option("reject")
    assert list_names(page) == ["sub-0777"]
    page.get_by_label("Filter by decision").select_option("any")
    page.get_by_label("Filter by verdict").select_option("doubtful")
    assert list_names(page) == ["brighter", "bright"]


@pytest.mark.parametrize(("width", "height"), [(380, 700), (900, 500)])
def test_a_small_window_needs_no_horizontal_scrolling(page, cohort, tmp_path, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(write_cohort(tmp_path, cohort))
    open_case(page, MARKUP)
    for selector in ("html", "main"):
        assert page.locator(selector).evaluate("node => node.scrollWidth <= node.clientWidth")
    canvas, slider = (page.locator(f"#axial {part}").bounding_box() for part in (".after", "input"))
    assert min(canvas["width"], canvas["height"]) > 140
    assert canvas["y"] + canvas["height"] <= slider["y"]


def test_a_blank_scan_with_an_empty_mask_has_slices(page, tmp_path):
    blank = np.zeros((5, 6, 7), np.float32)
    page.goto(
        write_cohort(tmp_path, [make_case("blank", blank, Volume(blank, np.eye(4)), blank > 0)])
    )
    expect(page.locator("#axial output")).to_have_text("axial 3")


@pytest.mark.parametrize("order", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, -1], [1, 1]]])
def test_the_picture_draws_the_outline_on_the_subjects_side(order):
    scan, mask = (
        nib.Nifti1Image(array.astype(np.float32), SCAN.affine).as_reoriented(np.array(order))
        for array in (HEALTHY, make_sphere((29, 33, 24), 3))
    )
    volume = Volume(scan.get_fdata(), scan.affine)
    pixels = np.asarray(draw_comparison(volume, mask.get_fdata() > 0, Fill(volume.voxels, None)))
    for tile in np.hsplit(pixels[:TILE_SIZE], 3):
        rows, columns = np.nonzero((tile == OUTLINE_COLOUR).all(axis=-1))
        assert rows.max() < TILE_SIZE / 2 < columns.min()


def test_the_png_has_three_rows_under_its_caption(cohort):
    png = render_picture(
        cohort[3][0], SCAN, MASK, Fill(HEALTHY, np.float32(8) * MASK), mask_rule="mask"
    )
    width, height = Image.open(io.BytesIO(png)).size
    assert width == 3 * TILE_SIZE < height < 4 * TILE_SIZE
