"""Read and write images in any supported format without changing a stored value."""

import io
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.fileholders import FileHolder
from nibabel.spatialimages import SpatialImage
from numpy.typing import DTypeLike, NDArray

from catch_mri.core.errors import CatchError, InputError, OutputError
from catch_mri.core.volume import Affine, Mask, Volume, Voxels, compute_bounding_box
from catch_mri.io import dicom, formats, headers, itk, mgh
from catch_mri.io.files import FileContents, translate_read_errors
from catch_mri.io.formats import check_format, get_extension, list_image_files, strip_extension
from catch_mri.io.streams import GZIP_EXTENSIONS, open_stream, read_array

__all__ = [
    "Image",
    "ImageSource",
    "check_format",
    "get_extension",
    "list_image_files",
    "loses_precision",
    "read_frames",
    "read_image",
    "read_volume",
    "serialize_image",
    "strip_extension",
]


@dataclass(frozen=True, slots=True)
class Image:
    """One 3D image as its file stores it. A voxel's value is `stored * slope + intercept`."""

    name: str  # for messages
    stored: NDArray[Any]
    affine: Affine  # to RAS mm: the sform if it is set, else the qform
    original: Any  # the nibabel image whose header a result inherits
    slope: float = 1.0
    intercept: float = 0.0
    is_simpleitk: bool = False  # the caller passed a SimpleITK object

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def has_orientation(self) -> bool:
        return headers.has_orientation(self.original)

    @property
    def is_scaled(self) -> bool:
        return (self.slope, self.intercept) != (1, 0)

    def get_values(self) -> NDArray[Any]:
        if not self.is_scaled:
            return self.stored
        return self.stored * np.float64(self.slope) + self.intercept

    def to_volume(self) -> Volume:
        with np.errstate(over="ignore", invalid="ignore"):
            return Volume(self.get_values().astype(np.float32, copy=False), self.affine)

    def replace_voxels(self, mask: Mask, voxels: Voxels) -> "Image":
        """A copy with `voxels` in a non-empty mask, rounded to this image's data type."""
        box = compute_bounding_box(mask)
        patch = (voxels[box][mask[box]].astype(np.float64) - self.intercept) / self.slope
        if self.stored.dtype.kind != "f":
            limits = np.iinfo(self.stored.dtype)
            patch = np.rint(patch).clip(limits.min, limits.max)
        stored = self.stored.copy(order="K")
        stored[box][mask[box]] = patch
        return replace(self, stored=stored)

    def with_values(self, values: NDArray[Any]) -> "Image":
        """Another quantity on this image's grid, such as a mask."""
        original = _build_nifti(self, values)
        original.header["cal_min"] = original.header["cal_max"] = 0  # the display window
        original.header.extensions.clear()
        return Image(self.name, values, self.affine, original, is_simpleitk=self.is_simpleitk)

    def to_nibabel(self) -> SpatialImage:
        """A copy. Scaled integers become float64, since nibabel would requantise them on saving."""
        values = self.get_values().copy(order="K")
        if values.dtype in mgh.DATA_TYPES and isinstance(self.original, nib.MGHImage):
            return _build_mgh(self, values)
        output = _build_nifti(self, values)
        if isinstance(self.original, nib.Nifti1Pair) and not nib.is_proxy(self.original.dataobj):
            # nibabel applies the scaling that a caller set on an array only when saving it.
            output.header.set_slope_inter(*self.original.header.get_slope_inter())
        return output

    def to_simpleitk(self) -> Any:
        return itk.to_itk_image(self.get_values(), self.affine)


# A SimpleITK image is accepted too. Naming its class here would import the library.
ImageSource = str | os.PathLike[str] | SpatialImage | Image


def read_image(source: ImageSource, name: str = "the image") -> Image:
    """Read one 3D image. `name` stands for a source without a file name in messages."""
    return _read_source(source, name, allow_frames=False)[0]


def read_frames(source: ImageSource, name: str = "the image") -> tuple[Image, ...]:
    """Read each 3D frame of a 3D or 4D image."""
    return _read_source(source, name, allow_frames=True)


def read_volume(path: Path) -> Volume:
    return read_image(path).to_volume()


def _read_source(source: Any, name: str, *, allow_frames: bool) -> tuple[Image, ...]:
    if isinstance(source, Image):
        return (source,)
    is_simpleitk = type(source).__module__.startswith("SimpleITK")
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    elif isinstance(source, SpatialImage):
        name = source.get_filename() or name
    elif not is_simpleitk:
        raise InputError(
            f"Expected a path, a nibabel image or a SimpleITK image as {name}, "
            f"not {type(source).__name__}."
        )
    try:
        with ExitStack() as stack, np.errstate(all="ignore"):
            if is_simpleitk:
                source = itk.convert_to_nifti(source)
            elif not isinstance(source, SpatialImage):
                source = _load_file(Path(name), stack, allow_frames=allow_frames)
            frames = _extract_frames(source, name, allow_frames=allow_frames)
    except (CatchError, MemoryError):
        raise
    except Exception as error:  # a damaged header can raise any exception in nibabel
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(f"Cannot read {name} as an image: {reason}.") from error
    return tuple(replace(frame, is_simpleitk=is_simpleitk) for frame in frames)


def _load_file(path: Path, stack: ExitStack, *, allow_frames: bool) -> Any:
    """The file as a nibabel image, whose voxels stay readable until `stack` closes."""
    with translate_read_errors(path):
        if formats.is_dicom(path):
            return dicom.read_dicom(path)
    for part in (path, *list_image_files(path)):
        with translate_read_errors(part):
            part.open("rb").close()
    formats.check_input_format(path)
    extension = get_extension(path).lower()
    if extension in formats.ITK_EXTENSIONS + formats.DETACHED_EXTENSIONS:
        return itk.read_itk_file(path, allow_frames=allow_frames)
    if extension in formats.MGH_EXTENSIONS:
        stream = stack.enter_context(open_stream(str(path)))
        return mgh.read_mgh(stream, str(path), allow_frames=allow_frames)
    if extension == ".voi":
        return nib.Nifti1Image.from_stream(stack.enter_context(open_stream(str(path))))
    is_nifti_pair = (kind.path_maybe_image(path)[0] for kind in (nib.Nifti1Pair, nib.Nifti2Pair))
    if extension in formats.PAIR_EXTENSIONS and not any(is_nifti_pair):
        return _load_analyze(path)
    return nib.load(path)


def _load_analyze(path: Path) -> Any:
    file_map = dict(nib.Spm2AnalyzeImage.filespec_to_file_map(path))
    if not Path(str(file_map["mat"].filename)).exists():
        # nibabel's attempt to open a missing .mat.gz prints a traceback from GzipFile.__del__.
        file_map["mat"] = FileHolder(fileobj=io.BytesIO())
    return nib.Spm2AnalyzeImage.from_file_map(file_map)


def _extract_frames(original: Any, name: str, *, allow_frames: bool) -> list[Image]:
    if not isinstance(original, nib.AnalyzeImage | nib.MGHImage):
        raise InputError(f"{name} is a {type(original).__name__}. Convert it to NIfTI.")
    data: Any = original.dataobj
    shape = tuple(map(int, data.shape))
    headers.check_shape(shape, name, allow_frames=allow_frames)
    if data.dtype.kind not in "buif":
        raise InputError(f"{name} holds RGB or complex values. Give a magnitude image.")
    affine = headers.read_affine(original, name)
    if isinstance(data, ArrayProxy):
        stored, scaling = _read_stored(data), (float(data.slope), float(data.inter))
    else:
        stored, scaling = np.asarray(data), (1.0, 0.0)
    frames = _to_native_byte_order(stored).reshape((*shape[:3], -1), order="F")
    return [Image(name, frame, affine, original, *scaling) for frame in np.moveaxis(frames, 3, 0)]


def _read_stored(proxy: Any) -> NDArray[Any]:
    if not isinstance(path := proxy.file_like, str):
        return proxy.get_unscaled()
    with open_stream(path) as stream:
        stream.seek(proxy.offset)
        stored = read_array(stream, tuple(map(int, proxy.shape)), proxy.dtype)
        stream.read(2**20)  # gzip verifies its checksum only at the end
    return stored


def _to_native_byte_order(stored: NDArray[Any]) -> NDArray[Any]:
    dtype: DTypeLike = np.uint8 if stored.dtype == bool else stored.dtype.newbyteorder("=")
    return stored.astype(dtype, copy=False)


def serialize_image(image: Image, path: Path) -> FileContents:
    """The bytes of `image` in the format that the extension of `path` selects."""
    check_format(path)
    extension = get_extension(path).lower()
    if extension in formats.ITK_EXTENSIONS:  # no scaling, so scaled integers become float64
        try:
            return {path: itk.serialize_itk_file(image.get_values(), image.affine, extension)}
        except (OSError, ValueError) as error:
            raise OutputError(f"Cannot write {path}: {error}.") from error
    buffers = {part: io.BytesIO() for part in list_image_files(path)}
    with ExitStack() as stack:
        streams: list[Any] = list(buffers.values())
        if extension.endswith(GZIP_EXTENSIONS):  # streamed, so that no uncompressed copy is made
            streams = [
                stack.enter_context(igzip.IGzipFile(None, "wb", 1, stream, mtime=0))
                for stream in streams
            ]
        if extension in formats.MGH_EXTENSIONS:  # five data types, and no scaling
            values = image.get_values()
            values = values if values.dtype in mgh.DATA_TYPES else image.to_volume().voxels
            streams[0].write(mgh.serialize_mgh(_build_mgh(image, values)))
        else:
            output = _build_nifti(image, image.stored, is_pair=extension in formats.PAIR_EXTENSIONS)
            output.header.set_slope_inter(image.slope, image.intercept)
            output.to_file_map(output.make_file_map({"header": streams[0], "image": streams[-1]}))
    return {part: buffer.getvalue() for part, buffer in buffers.items()}


def loses_precision(image: Image, path: Path) -> bool:
    """Whether the format of `path` must round this image's values."""
    if get_extension(path).lower() not in formats.MGH_EXTENSIONS:
        return False
    values = image.get_values()
    if values.dtype in mgh.DATA_TYPES:
        return False
    return not np.array_equal(values, image.to_volume().voxels, equal_nan=True)


def _build_mgh(image: Image, data: NDArray[Any]) -> Any:
    """`data` with the image's own MGH header and tags, or with a new header."""
    original = image.original
    if isinstance(original, nib.MGHImage):
        output = nib.MGHImage(data, image.affine, original.header, original.extra)
    else:
        output = nib.MGHImage(data, image.affine)
    output.set_data_dtype(data.dtype)
    return output


def _build_nifti(image: Image, data: NDArray[Any], *, is_pair: bool = False) -> Any:
    """`data` with the image's own NIfTI header, or with a new header."""
    original = image.original
    is_nifti2 = isinstance(original.header, nib.Nifti2Header)
    classes = (nib.Nifti2Image, nib.Nifti2Pair) if is_nifti2 else (nib.Nifti1Image, nib.Nifti1Pair)
    if not isinstance(original, nib.Nifti1Pair):
        return headers.build_nifti(
            data, image.affine, is_oriented=image.has_orientation, image_class=classes[is_pair]
        )
    if data.size == math.prod(original.shape):  # keep a fourth dimension of length 1
        data = data.reshape(original.shape)
    return classes[is_pair](data, original.affine, original.header, dtype=data.dtype)
