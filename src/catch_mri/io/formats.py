"""Image file names: the extension selects the format, and one name may stand for several files."""

import re
from pathlib import Path

import nibabel as nib

from catch_mri.core.errors import InputError, OutputError
from catch_mri.io.dicom import is_dicom_file, list_dicom_files
from catch_mri.io.files import translate_read_errors

NIFTI_EXTENSIONS = (".nii.gz", ".nii", ".voi")  # MRIcron's .voi is a gzipped NIfTI file
PAIR_EXTENSIONS = (".hdr", ".img", ".hdr.gz", ".img.gz")
MGH_EXTENSIONS = (".mgz", ".mgh")
ITK_EXTENSIONS = (".seg.nrrd", ".nrrd", ".mha")
DETACHED_EXTENSIONS = (".nhdr", ".mhd")  # headers that name their data file; read only
OUTPUT_EXTENSIONS = NIFTI_EXTENSIONS + PAIR_EXTENSIONS + MGH_EXTENSIONS + ITK_EXTENSIONS

CONVERTERS = {
    (".mnc", ".mnc.gz"): ("MINC", "mnc2nii"),
    (".par", ".rec"): ("PAR/REC", "dcm2niix"),
    (".head", ".brik", ".brik.gz"): ("AFNI", "3dAFNItoNIFTI"),
    (".mif", ".mif.gz", ".mih"): ("MRtrix", "mrconvert"),
    (".dcm", ".ima"): ("DICOM without the standard preamble, or damaged", "dcm2niix"),
}
DATA_FILE_FIELD = re.compile(rb"^(?:data ?file:|ElementDataFile *=) *(.+?)\s*$", re.MULTILINE)


def get_extension(path: Path) -> str:
    """The extension that selects the image format, as `path` spells it; empty if there is none."""
    extensions = OUTPUT_EXTENSIONS + DETACHED_EXTENSIONS
    matches = (extension for extension in extensions if path.name.lower().endswith(extension))
    return next((path.name[-len(extension) :] for extension in matches), "")


def strip_extension(path: Path) -> str:
    """The name of an image without its extension: "t1" for t1.nii.gz or a DICOM directory t1."""
    return re.sub(r"(?i)\.(dcm|ima)$", "", path.name.removesuffix(get_extension(path)))


def is_dicom(path: Path) -> bool:
    """A directory, or a DICOM file, whose name is often a number or a UID."""
    return path.is_dir() or (not get_extension(path) and is_dicom_file(path))


def list_image_files(path: Path) -> list[Path]:
    """The files behind one image name: header and data, or the DICOM files of a directory."""
    extension = get_extension(path).lower()
    if extension in PAIR_EXTENSIONS:
        file_map = nib.Nifti1Pair.filespec_to_file_map(path)
        return [Path(str(file_map[role].filename)) for role in ("header", "image")]
    if extension in OUTPUT_EXTENSIONS:
        return [path]
    with translate_read_errors(path):
        if extension and path.is_file() and (match := DATA_FILE_FIELD.search(path.read_bytes())):
            data_path = path.parent / match[1].decode(errors="surrogateescape")
            return [path, data_path] if data_path.is_file() else [path]
        if path.is_dir():
            return list_dicom_files(path) or [path]
        siblings = list_dicom_files(path.parent) if is_dicom(path) else []
        return siblings or [path]


def check_input_format(path: Path) -> None:
    """Name the converter for a known format that cannot be read."""
    for extensions, (format_name, converter) in CONVERTERS.items():
        if path.name.lower().endswith(extensions):
            raise InputError(
                f"Cannot read {path}: it is {format_name}. Convert it to NIfTI with {converter}."
            )
    if match := re.search(r"(?!\.nii|\.NII)(?i:\.nii(?=(\.gz)?$))", path.name):
        # nibabel would open the name in lower case.
        raise InputError(f"Cannot read {path}: rename {match[0]} to .nii.")


def check_format(path: Path) -> None:
    """Refuse an output path whose extension selects no writable format."""
    if get_extension(path).lower() not in OUTPUT_EXTENSIONS:
        raise OutputError(
            f"{path} must end in .nii.gz, .nii, .mgz, .mgh, .hdr, .img, .nrrd, .mha or .voi."
        )
