"""Redraw the manual's pictures of the demo and the review page, with Chromium and Playwright."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from playwright.sync_api import sync_playwright
from scipy import ndimage

CATCH = sys.executable, "-m", "catch_mri"
PICTURES = Path(__file__).parents[1] / "docs/pictures"


def write_cases(demo: Path) -> Path:
    """Write a table of the demo's scan with its own mask, three wrong ones and a damaged file."""
    image = nib.Nifti1Image.from_filename(demo / "mask.nii.gz")
    mask = np.asarray(image.dataobj)
    masks = {
        "right": mask,
        "mirrored": mask[::-1],
        "shifted": np.roll(mask, 15, axis=1),
        "tight": ndimage.binary_erosion(mask, iterations=2),
    }
    rows = ["id,scan,mask", "truncated-file,truncated.nii.gz,right.nii.gz"]
    (demo / "truncated.nii.gz").write_bytes((demo / "scan.nii.gz").read_bytes()[:100_000])
    for name, voxels in masks.items():
        nib.save(nib.Nifti1Image(voxels.astype(np.uint8), image.affine), demo / f"{name}.nii.gz")
        rows.append(f"{name}-mask,scan.nii.gz,{name}.nii.gz")
    (table := demo / "cases.csv").write_text("\n".join(rows))
    return table


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        demo, results = Path(scratch, "demo"), Path(scratch, "results")
        subprocess.run([*CATCH, "demo", "-o", demo], check=True)
        shutil.copy(demo / "before-after.png", PICTURES)
        subprocess.run([*CATCH, "batch", write_cases(demo), results], check=False)  # one case fails
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1300, "height": 780}, color_scheme="dark")
            page.goto(f"{(results / 'catch-qc.html').as_uri()}#tight-mask")
            page.locator("canvas").first.wait_for()
            page.screenshot(path=PICTURES / "qc-page.png")


if __name__ == "__main__":
    main()
