"""Linear transform files of ITK (and so of ANTs and 3D Slicer), FSL and FreeSurfer."""

__lazy_modules__ = ["SimpleITK", "catch_mri.inputs.registration"]

from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk

from catch_mri.core.errors import CatchError, InputError
from catch_mri.core.volume import Affine
from catch_mri.inputs.registration import convert_to_matrix
from catch_mri.io.files import translate_read_errors
from catch_mri.io.images import Image
from catch_mri.io.itk import FLIP_LPS_RAS, translate_itk_errors

IDENTITY = Path("identity")  # in place of a transform file: the headers already align the scans
ITK_TEXT_EXTENSIONS = (".tfm", ".txt")
ITK_SIGNATURES = (
    b"#Insight Transform File",
    b"Transform_double_3",
    b"Transform_float_3",
    b"\x89HDF",
)
MAX_SCALE_ERROR = 0.2  # two scans of one head differ in scale by a few percent at most


def read_transform(path: Path, fixed: Image, moving: Image) -> Affine:
    """Read the result of registering `moving` to `fixed`, as a map from fixed to moving points."""
    with translate_read_errors(path), path.open("rb") as stream:
        header = stream.read(256)
    try:
        # The contents decide, since both FSL and ANTs name their files .mat.
        if any(signature in header for signature in ITK_SIGNATURES):
            matrix = _read_itk_transform(path)
        else:
            matrix = _read_with_nitransforms(path, fixed, moving)
        scales = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    except CatchError:
        raise
    except Exception as error:  # the parsers raise many types for a malformed file
        raise InputError(
            f"Cannot read {path} as a linear transform of ITK, FSL or FreeSurfer (.lta): "
            f"{' '.join(str(error).split()).rstrip('.') or type(error).__name__}."
        ) from error
    if not np.isfinite(matrix).all() or np.abs(scales - 1).max() > MAX_SCALE_ERROR:
        raise InputError(
            f"{path} scales by {scales.min():.3g} to {scales.max():.3g}, so it does not relate "
            "two scans of one head."
        )
    return matrix


def format_itk_transform(matrix: Affine) -> str:
    """ITK's text format, which `antsApplyTransforms -t` and 3D Slicer read."""
    lps = FLIP_LPS_RAS @ matrix @ FLIP_LPS_RAS
    parameters = " ".join(map(repr, [*lps[:3, :3].ravel().tolist(), *lps[:3, 3].tolist()]))
    return (
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {parameters}\nFixedParameters: 0 0 0\n"
    )


def _read_itk_transform(path: Path) -> Affine:
    with translate_itk_errors():
        transform = sitk.ReadTransform(str(path))
    if not transform.IsLinear():
        raise ValueError("it is nonlinear")
    return convert_to_matrix(transform)


def _read_with_nitransforms(path: Path, fixed: Image, moving: Image) -> Affine:
    try:
        from nitransforms.io import fsl, lta
    except ImportError as error:
        raise InputError(
            f"{path} is not an ITK transform. Reading FSL and FreeSurfer transforms needs "
            "nitransforms: pip install nitransforms."
        ) from error
    if path.suffix.lower() == ".lta":
        (matrix,) = lta.FSLinearTransformArray.from_filename(path).to_ras()
        return np.array(matrix, float)
    fixed_grid, moving_grid = (
        nib.Nifti1Image(np.broadcast_to(np.uint8(0), image.shape), image.affine)
        for image in (fixed, moving)
    )
    transform = fsl.FSLLinearTransform.from_filename(path)
    return np.array(transform.to_ras(moving=moving_grid, reference=fixed_grid), float)
