"""NRRD, MetaImage, DICOM and SimpleITK objects. The input files are written byte by byte."""

import struct

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat
from phantoms import make_affine, make_brain, make_sphere, read_voxels, save_image
from subjects import read_subject

from catch_mri.core.errors import InputError, OutputError
from catch_mri.core.options import MaskOptions
from catch_mri.io.files import write_files
from catch_mri.io.images import list_image_files, read_image, serialize_image, strip_extension

BRAIN, LESION = make_brain().astype(np.int16), make_sphere()
AFFINE = from_matvec(euler2mat(0.2, -0.1, 0.3), [4, -9, 30]) @ make_affine((0.9, 1.1, 3))
LPS_AFFINE = np.diag([-1, -1, 1, 1]) @ AFFINE
SPACING = nib.affines.voxel_sizes(AFFINE)
NIFTI_SCAN = nib.Nifti1Image(BRAIN, AFFINE)


def join(values, separator=" "):
    return separator.join(f"{value:.9g}" for value in np.ravel(values))


def write_with_header(path, lines, voxels, data_path=None):
    header, data = "".join(f"{line}\n" for line in lines).encode(), voxels.tobytes(order="F")
    if data_path:
        data_path.write_bytes(data)
    path.write_bytes(header if data_path else header + data)
    return path


def write_nrrd(path, voxels=BRAIN, affine=LPS_AFFINE, space="left-posterior-superior"):
    """A 4D array has Slicer's layout, with the layer axis first."""
    is_layered = voxels.ndim == 4
    data_path = path.with_suffix(".raw") if path.suffix == ".nhdr" else None
    directions = " ".join(f"({join(column, ',')})" for column in affine[:3, :3].T)
    lines = [
        "NRRD0004",
        f"type: {voxels.dtype.name}",
        f"dimension: {voxels.ndim}",
        f"space: {space}",
        f"sizes: {join(voxels.shape)}",
        f"space directions: {'none ' * is_layered}{directions}",
        f"kinds: {'list ' * is_layered}domain domain domain",
        "endian: little",
        "encoding: raw",
        f"space origin: ({join(affine[:3, 3], ',')})",
        f"data file: {data_path.name}" if data_path else "",
    ]
    return write_with_header(path, lines, voxels, data_path)


def write_metaimage(path):
    data_path = path.with_suffix(".raw") if path.suffix == ".mhd" else None
    lines = [
        "ObjectType = Image",
        "NDims = 3",
        f"TransformMatrix = {join((LPS_AFFINE[:3, :3] / SPACING).T)}",
        f"Offset = {join(LPS_AFFINE[:3, 3])}",
        f"ElementSpacing = {join(SPACING)}",
        f"DimSize = {join(BRAIN.shape)}",
        "ElementType = MET_SHORT",
        f"ElementDataFile = {data_path.name if data_path else 'LOCAL'}",
    ]
    return write_with_header(path, lines, BRAIN, data_path)


def encode_element(tag, representation, value):
    """One DICOM data element, with explicit VR, little endian."""
    value = struct.pack("<H", value) if representation == "US" else value
    value = value.encode() if isinstance(value, str) else value
    value += (b"\0" if representation == "UI" else b" ") * (len(value) % 2)
    length = struct.pack("<2xI" if representation == "OW" else "<H", len(value))
    return struct.pack("<2H", tag >> 16, tag & 0xFFFF) + representation.encode() + length + value


def write_dicom_series(directory, series=1, slopes=(1,)):
    """File names are in random order, so only the positions give the slice order."""
    directory.mkdir(exist_ok=True)
    paths, mr_storage = [], "1.2.840.10008.5.1.4.1.1.4"
    for index, number in enumerate(np.random.default_rng(0).permutation(BRAIN.shape[2])):
        meta = encode_element(0x00020002, "UI", mr_storage)
        meta += encode_element(0x00020010, "UI", "1.2.840.10008.1.2.1")
        elements = [
            (0x00020000, "UL", struct.pack("<I", len(meta))),
            (0x00080016, "UI", mr_storage),
            (0x00080060, "CS", "MR"),
            (0x0008103E, "LO", f"series {series}"),
            (0x00100010, "PN", "Phantom^Name"),
            (0x0020000E, "UI", f"1.2.3.{series}"),
            (0x00200032, "DS", join((LPS_AFFINE @ [0, 0, index, 1])[:3], "\\")),
            (0x00200037, "DS", join((LPS_AFFINE[:3, :2] / SPACING[:2]).T, "\\")),
            (0x00280002, "US", 1),
            (0x00280004, "CS", "MONOCHROME2"),
            (0x00280010, "US", BRAIN.shape[1]),
            (0x00280011, "US", BRAIN.shape[0]),
            (0x00280030, "DS", join(SPACING[1::-1], "\\")),
            *((0x00280100 + i, "US", value) for i, value in enumerate([16, 16, 15, 1])),
            (0x00281052, "DS", "0"),
            (0x00281053, "DS", str(slopes[index % len(slopes)])),
            (0x7FE00010, "OW", BRAIN[..., index].tobytes(order="F")),
        ]
        first, *others = (encode_element(*element) for element in elements)
        paths.append(directory / f"MR.{series}.{number}")
        paths[-1].write_bytes(b"".join([bytes(128), b"DICM", first, meta, *others]))
    return paths


WRITERS = {
    "t1.nrrd": write_nrrd,
    "t1.nhdr": write_nrrd,
    "ras.nrrd": lambda path: write_nrrd(path, BRAIN, AFFINE, "right-anterior-superior"),
    "t1.mha": write_metaimage,
    "t1.mhd": write_metaimage,
    "dicom": write_dicom_series,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_read_with_its_values_type_and_position(tmp_path, name, capfd):
    WRITERS[name](path := tmp_path / name)
    image = read_image(path)
    assert np.array_equal(image.stored, BRAIN) and image.stored.dtype == np.int16
    assert np.allclose(image.affine, AFFINE, atol=1e-4)
    assert set(list_image_files(path)) == {each for each in tmp_path.rglob("*") if each.is_file()}
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["t1.nrrd", "t1.mha"])
def test_a_truncated_file_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(InputError, match=f"Cannot read .*{name}") as error:
        read_image(path)
    assert not any(text in str(error.value) for text in ("\n", ".cxx", "Success"))


def test_an_oversized_nrrd_header_is_refused(tmp_path):
    path = write_nrrd(tmp_path / "huge.nrrd")
    path.write_bytes(path.read_bytes().replace(b"40 48 36", b"4000 4800 3600"))
    with pytest.raises(InputError, match="4000x4800x3600"):
        read_image(path)


@pytest.mark.parametrize("extension", [".nrrd", ".mha"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float32", "scaled"])
def test_writing_keeps_every_value(tmp_path, extension, dtype):
    voxels = make_brain() if dtype == "scaled" else BRAIN.astype(dtype)
    image = nib.Nifti1Image(voxels, AFFINE, dtype=np.int16 if dtype == "scaled" else dtype)
    source = save_image(tmp_path / "in.nii", image)
    write_files(serialize_image(read_image(source), path := tmp_path / f"out{extension}"))
    actual, expected = SimpleITK.ReadImage(path), SimpleITK.ReadImage(source)
    assert np.array_equal(SimpleITK.GetArrayFromImage(actual).T, read_voxels(source))
    corner = actual.TransformIndexToPhysicalPoint((39, 47, 35))
    assert np.allclose(corner, expected.TransformIndexToPhysicalPoint((39, 47, 35)), atol=1e-3)


def test_a_detached_header_is_no_output(tmp_path):
    with pytest.raises(OutputError, match=r"\.mha"):
        serialize_image(read_image(NIFTI_SCAN), tmp_path / "out.mhd")


def test_the_layers_of_a_cropped_slicer_segmentation_mean_their_union(tmp_path):
    other = make_sphere((25, 25, 20), 3)
    layers = np.stack([LESION, 2 * other]).astype(np.uint8)[:, 15:, 10:]
    origin = LPS_AFFINE @ from_matvec(np.eye(3), [15, 10, 0])
    path = write_nrrd(tmp_path / "lesion.seg.nrrd", layers, origin)
    subject = read_subject(NIFTI_SCAN, path, MaskOptions())
    assert np.array_equal(subject.mask, LESION | other) and not subject.warnings
    assert np.array_equal(read_subject(NIFTI_SCAN, path, MaskOptions(label=2)).mask, other)
    assert strip_extension(path) == "lesion"


def test_a_simpleitk_scan_takes_images_and_arrays_in_its_own_axis_order(tmp_path):
    scan = SimpleITK.ReadImage(save_image(tmp_path / "t1.nii", NIFTI_SCAN))
    bare_mask = SimpleITK.GetImageFromArray(LESION.T.astype(np.uint8))
    mask = SimpleITK.Image(bare_mask)
    mask.CopyInformation(scan)
    for source in (mask, bare_mask, LESION.T):
        subject = read_subject(scan, source, MaskOptions())
        assert np.array_equal(subject.mask, LESION)
    assert np.allclose(subject.scan.affine, AFFINE, atol=1e-4) and subject.scan.is_simpleitk
    # ITK subtracts only images of equal geometry.
    assert not SimpleITK.GetArrayFromImage(subject.scan.to_simpleitk() - scan).any()


def test_each_dicom_slice_keeps_its_own_rescale_slope(tmp_path):
    write_dicom_series(tmp_path, slopes=(1, 0.25))
    expected = BRAIN * np.resize([1, 0.25], BRAIN.shape[2])
    assert np.array_equal(read_image(tmp_path).get_values(), expected)


def test_a_multi_frame_dicom_file_is_one_volume(tmp_path):
    image = SimpleITK.ReadImage(save_image(tmp_path / "t1.nii", NIFTI_SCAN))
    image.SetMetaData("0008|0016", "1.2.840.10008.5.1.4.1.1.4.1")  # enhanced MR storage
    SimpleITK.WriteImage(image, tmp_path / "t1.dcm")
    for path in (tmp_path, tmp_path / "t1.dcm"):
        actual = read_image(path)
        assert np.array_equal(actual.stored, BRAIN)
        assert np.allclose(actual.affine, AFFINE, atol=1e-4)


def test_one_file_selects_its_series_among_several(tmp_path):
    write_dicom_series(tmp_path)
    paths = write_dicom_series(tmp_path, series=2, slopes=(2,))
    (tmp_path / "notes.txt").write_text("not DICOM")
    with pytest.raises(InputError, match=r"2 DICOM series.*MR\.2\.0 for 'series 2'"):
        read_image(tmp_path)
    assert np.array_equal(read_image(paths[5]).get_values(), 2 * BRAIN)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda paths: paths[10].unlink(), "3 to 6 mm apart"),
        (lambda paths: paths[10].copy(paths[10].with_name("copy")), "at one position"),
        (lambda paths: paths[0].write_bytes(paths[0].read_bytes()[:300]), "damaged"),
        (lambda paths: paths[9].write_bytes(paths[9].read_bytes()[:-500]), "damaged"),
        (lambda paths: [path.unlink() for path in paths[1:]], "one 2D slice"),
        (lambda paths: [path.unlink() for path in paths], "no DICOM image"),
    ],
)
def test_an_incomplete_or_ambiguous_series_is_refused(tmp_path, damage, message):
    damage(write_dicom_series(tmp_path))
    with pytest.raises(InputError, match=message):
        read_image(tmp_path)


@pytest.mark.parametrize(("name", "output"), [("dicom", "out.nii"), ("t1.mhd", "out.nrrd")])
def test_the_command_changes_only_the_mask(catch, tmp_path, tiny_weights, name, output):
    WRITERS[name](scan := tmp_path / name)
    mask = write_nrrd(tmp_path / "mask.seg.nrrd", LESION.astype(np.uint8))
    run = catch("inpaint", scan, mask, "-o", tmp_path / output, "--weights", tiny_weights)
    assert run.code == 0, run.err
    changed = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / output)).T != BRAIN
    assert changed[LESION].any() and not changed[~LESION].any()
    assert b"Phantom" not in (tmp_path / output).read_bytes()
