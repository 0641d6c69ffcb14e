"""Several scans of one person: registration, consistency across contrasts and visits, and cost.

registration  each pair with a FLAIR in `visits`, moved by 15° and 25 mm, against the data set's
refusals      the agreement of right and of impossible registrations, in `train`
contrasts     the correlation of band-passed T1 and T2 fills, in `bench/glioma`
visits        Atropos' brain volume and the guided error on simulated rescans of `bench/large`
cost          the CPU time of one scan and of three

`visits` needs ANTs' programs on the PATH. Times are CPU times.
"""

import itertools
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import ants
import nibabel as nib
import numpy as np
from harness import build_parser, print_heading, print_row
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import catch_mri
from catch_mri.core.errors import InputError
from catch_mri.core.options import Options
from catch_mri.core.volume import Volume, compute_bounding_box, compute_voxel_volume_ml
from catch_mri.inference.inpainter import Inpainter
from catch_mri.inputs.alignment import Aligner
from catch_mri.inputs.registration import extract_head, measure_agreement, register_heads
from catch_mri.io.images import read_image, read_volume
from catch_mri.workflows.job_builders import build_person_job
from catch_mri.workflows.jobs import fill_job, read_job, write_job

ATROPHY = 0.02
RESCAN_NOISE, RESCAN_BIAS = 0.02, 0.1  # SDs, relative to the brain's 90th percentile


def draw_motion(rng, centre, degrees, distance_mm):
    """A rotation about a random axis through `centre`, and a shift in a random direction."""
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(axis * degrees, degrees=True).as_matrix()
    return from_matvec(rotation, centre - rotation @ centre + distance_mm * direction)


def read_reference_transforms(directory: Path) -> dict[str, np.ndarray]:
    """The data set's transforms from its common space to each scan."""
    transforms = {}
    for visit in ("visit1", "visit2"):
        to_flair = np.loadtxt(directory / f"common-to-{visit}-flair.txt")
        transforms[f"{visit}-flair"] = to_flair
        for path in sorted(directory.glob(f"{visit}-flair-to-*.txt")):
            transforms[f"{visit}-{path.stem[-2:]}"] = np.loadtxt(path) @ to_flair
    return transforms


def measure_registration(arguments) -> None:
    print_heading("Person", "Moving", "Fixed", "Mean error, mm", "Largest, mm", "Time, s")
    rng = np.random.default_rng(0)
    for directory in sorted((arguments.data / "visits").iterdir()):
        transforms = read_reference_transforms(directory)
        pairs = [pair for pair in itertools.combinations(transforms, 2) if "flair" in "".join(pair)]
        for names in pairs:
            moving, fixed = (read_volume(directory / f"{name}.nii.gz") for name in names)
            centre = apply_affine(moving.affine, np.array(moving.voxels.shape) / 2)
            motion = draw_motion(rng, centre, 15, 25)
            start = time.process_time()
            aligner = Aligner(read_image(nib.Nifti1Image(fixed.voxels, fixed.affine)))
            moved = read_image(nib.Nifti1Image(moving.voxels, motion @ moving.affine))
            actual = aligner.register_scan(moved)
            seconds = time.process_time() - start
            expected = motion @ transforms[names[0]] @ np.linalg.inv(transforms[names[1]])
            inside_skull = ndimage.minimum_filter(aligner.head.cranium, 11, mode="constant")
            points = apply_affine(aligner.head.volume.affine, np.argwhere(inside_skull))
            errors = np.linalg.norm(apply_affine(actual - expected, points), axis=1)
            figures = (f"{errors.mean():.2f}", f"{errors.max():.2f}", f"{seconds:.1f}")
            print_row(directory.name, *names, *figures)


def measure_refusals(arguments) -> None:
    print_heading("Pair", "Agreement", "Result")
    train, count = arguments.data / "train", arguments.people

    def report(label, fixed, moving):
        heads = extract_head(fixed), extract_head(moving)
        images = [read_image(nib.Nifti1Image(scan.voxels, scan.affine)) for scan in (fixed, moving)]
        try:
            Aligner(images[0]).register_scan(images[1])
            result = "accepted"
        except InputError:
            result = "refused"
        print_row(label, f"{measure_agreement(*heads, register_heads(*heads)):.2f}", result)

    for group in ("glioma", "africa"):
        for t2 in sorted(train.glob(f"{group}/*/*-t2w.nii.gz"))[:count]:
            t1 = read_volume(t2.with_name(t2.name.replace("t2w", "t1n")))
            for contrast in ("t2w", "t2f"):
                other = read_volume(t2.with_name(t2.name.replace("t2w", contrast)))
                report(f"{t2.parent.name}: T1 and {contrast}", t1, other)
    for group in ("healthy", "head"):
        paths = sorted(train.glob(f"{group}/*/*-t1n.nii.gz"))[: count + 1]
        for first, second in itertools.pairwise(paths):
            scan = read_volume(first)
            report(f"{first.parent.name}: another person", scan, read_volume(second))
            mirrored = Volume(scan.voxels, np.diag([-1, 1, 1, 1]) @ scan.affine)
            report(f"{first.parent.name}: mirrored", scan, mirrored)


def get_case_path(case: Path, kind: str) -> Path:
    return case / f"{case.name}-{kind}.nii.gz"


def list_multicontrast_cases(arguments) -> list[Path]:
    """Each person's largest hole."""
    paths = sorted(arguments.data.glob("bench/glioma/*-h2/*-t2w.nii.gz"))
    return [path.parent for path in paths[: arguments.people]]


def correlate_bands(first, second, region) -> float:
    box = compute_bounding_box(region, 12)
    bands = [
        (ndimage.gaussian_filter(voxels[box], 1) - ndimage.gaussian_filter(voxels[box], 3))
        for voxels in (first, second)
    ]
    return np.corrcoef([band[region[box]] for band in bands])[0, 1]


def measure_contrasts(arguments) -> None:
    print_heading("Case", "True pair", "catch person", "Ratio", "Filled separately", "Ratio")
    for case in list_multicontrast_cases(arguments):
        scans = [get_case_path(case, kind) for kind in ("t1n", "t2w")]
        mask = get_case_path(case, "mask")
        truths = [read_volume(path).voxels for path in scans]
        results = catch_mri.inpaint_person(scans, mask, weights=arguments.weights)
        t1, t2 = (result.fill.voxels for result in results)
        separate = catch_mri.inpaint_scan(scans[1], mask, weights=arguments.weights).fill.voxels
        # The known border and the brain's outline would correlate in any fill.
        healthy = (read_volume(get_case_path(case, "mask-healthy")).voxels > 0) & (truths[0] > 0)
        region = ndimage.binary_erosion(healthy, iterations=3)
        true, joint, alone = (
            correlate_bands(*pair, region) for pair in (truths, (t1, t2), (t1, separate))
        )
        figures = (true, joint, joint / true, alone, alone / true)
        print_row(case.name, *(f"{figure:.2f}" for figure in figures))


def simulate_visit(source: Volume, brain, mask, rng):
    """A stripped scan with its own pose, bias field and noise, its brain mask and its lesion."""
    box = compute_bounding_box(brain)
    centre = apply_affine(source.affine, [(side.start + side.stop) / 2 for side in box])
    shape = (160, 200, 168)
    affine = from_matvec(np.eye(3), centre - np.array(shape) / 2)
    matrix = np.linalg.solve(source.affine, draw_motion(rng, centre, 5, 4) @ affine)

    def resample(voxels, order):
        return ndimage.affine_transform(voxels, matrix, output_shape=shape, order=order)

    voxels = resample(source.voxels, 3) / np.percentile(source.voxels[brain], 90)
    field = ndimage.zoom(rng.normal(size=(3, 3, 3)), 8, order=2)
    voxels *= np.exp(RESCAN_BIAS * ndimage.zoom(field / field.std(), np.divide(shape, 24), order=1))
    real, imaginary = RESCAN_NOISE * rng.standard_normal((2, *shape), np.float32)
    cranium = resample(brain, 0)
    voxels = np.hypot(voxels + real, imaginary) * cranium
    return Volume(voxels.astype(np.float32), affine), cranium, resample(mask, 0)


def correct_bias_field(voxels, inside):
    """Divide by a triquadratic field that is fitted to the brightest third of the brain.

    After N4, Atropos' volumes for two such scans of one brain differ by 3%, which hides any fill.
    """
    points = 2 * np.argwhere(inside) / inside.shape - 1
    basis = np.polynomial.legendre.legvander3d(*points.T, [2, 2, 2])
    values = np.log(np.maximum(voxels[inside], 1e-3))
    is_bright = values > np.percentile(values, 30)
    for _ in range(8):
        selected = basis[is_bright]
        field = basis @ np.linalg.solve(selected.T @ selected, selected.T @ values[is_bright])
        is_bright = values - field > np.percentile(values - field, 65)
    corrected = np.zeros_like(voxels)
    corrected[inside] = np.exp(values - field)
    return corrected


def measure_brain_volume(voxels, affine, cranium) -> float:
    """Grey plus white matter in ml, by Atropos at 2 mm."""

    def downsample(array):
        return array.reshape(*(n for side in array.shape for n in (side // 2, 2))).mean((1, 3, 5))

    affine, fraction = affine @ np.diag([2, 2, 2, 1]), downsample(cranium)
    inside = fraction >= 0.5
    voxels = downsample(voxels * cranium) / np.maximum(fraction, 0.125)
    corrected = correct_bias_field(voxels, inside)
    posteriors = ants.segment_tissues(corrected, affine, inside).posteriors
    return float((posteriors[1:] * fraction).sum(dtype=np.float64)) * compute_voxel_volume_ml(
        affine
    )


def measure_visits(arguments) -> None:
    """The first visit, a rescan, and that rescan with voxels 2% smaller in volume."""
    print_heading(
        *("Case", "Mask, ml", "Rescan's change, no lesion, %", "Added by catch person, %"),
        *("Added by separate fills, %", "Atrophy, %", "Guided / unguided MSE"),
    )
    options = {"weights": arguments.weights}
    cases = sorted(arguments.data.glob("bench/large/*-l0"))
    for index, case in enumerate(cases[: arguments.people]):
        rng = np.random.default_rng(index)
        source, brain, hole = (
            read_volume(get_case_path(case, kind)) for kind in ("t1n", "brain", "mask")
        )
        (first, first_brain, mask), (rescan, rescan_brain, rescan_mask) = (
            simulate_visit(source, brain.voxels > 0, hole.voxels > 0, rng) for _ in range(2)
        )
        shrunk = Volume(rescan.voxels, rescan.affine @ np.diag([*[np.cbrt(1 - ATROPHY)] * 3, 1]))
        scans = [nib.Nifti1Image(each.voxels, each.affine) for each in (first, rescan, shrunk)]
        results = catch_mri.inpaint_person(scans, mask, mask_on=scans[0], **options)
        separate = catch_mri.inpaint_scan(scans[1], rescan_mask, **options)
        guided = catch_mri.inpaint_scan(scans[0], mask, guide=scans[1], **options)

        true_ratio = measure_brain_volume(rescan.voxels, rescan.affine, rescan_brain)
        true_ratio /= measure_brain_volume(first.voxels, first.affine, first_brain)
        baseline_ml = measure_brain_volume(results[0].fill.voxels, first.affine, first_brain)
        added, atrophy, added_separately = (
            measure_brain_volume(result.fill.voxels, result.scan.affine, rescan_brain)
            / (baseline_ml * true_ratio)
            - 1
            for result in (*results[1:], separate)
        )
        guided_mse, unguided_mse = (
            np.mean((result.fill.voxels - first.voxels)[mask] ** 2)
            for result in (guided, results[0])
        )
        print_row(
            case.name,
            f"{results[0].used_volume_ml:.0f}",
            *(f"{100 * each:+.2f}" for each in (true_ratio - 1, added, added_separately)),
            f"{-100 * atrophy:.2f}",
            f"{guided_mse / unguided_mse:.2f}",
        )


def measure_cost(arguments) -> None:
    print_heading("Person", "First scan, s", "Each further scan, s", "Ratio", "Registration, s")
    glioma = list_multicontrast_cases(arguments)[0]
    visits = arguments.data / "visits" / "msljub-long-01"
    people = {
        glioma: (
            [get_case_path(glioma, kind) for kind in ("t1n", "t2w", "t2f")],
            get_case_path(glioma, "mask"),
            [],
        ),
        visits: (
            [visits / f"{name}.nii.gz" for name in ("visit1-t1", "visit2-t1", "visit2-flair")],
            visits / "visit2-flair-mask.nii.gz",
            [visits / "visit2-flair.nii.gz"],
        ),
    }
    options = Options(weights=arguments.weights)
    inpainter = Inpainter(options)
    catch_mri.inpaint(people[glioma][0][0], people[glioma][1], weights=options.weights)  # warm-up
    for directory, (scans, mask, mask_on) in people.items():
        timings = []
        for count in (3, 1):
            with TemporaryDirectory() as output:
                job = build_person_job(scans[:count], [mask], Path(output), mask_on=mask_on)
                start = time.process_time()
                person = read_job(job, options)
                aligned = time.process_time()
                write_job(job, fill_job(job, person, inpainter))
                timings.append((aligned - start, time.process_time() - aligned))
        (registration, three), (_, one) = timings
        further = (three - one) / 2
        figures = (f"{one:.1f}", f"{further:.1f}", f"{further / one:.2f}", f"{registration:.1f}")
        print_row(directory.name, *figures)


EXPERIMENTS = {
    "registration": measure_registration,
    "refusals": measure_refusals,
    "contrasts": measure_contrasts,
    "visits": measure_visits,
    "cost": measure_cost,
}

if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--people", type=int, default=4, help="how many people of each group")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", catch_mri.CatchWarning)  # the holes lie in healthy tissue
    EXPERIMENTS[arguments.experiment](arguments)
