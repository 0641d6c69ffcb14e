"""Read voxel arrays from plain and compressed files."""

from typing import Any

import numpy as np
from isal import igzip
from nibabel.openers import ImageOpener
from numpy.typing import DTypeLike, NDArray

from catch_mri.core.volume import allocate_sparse

GZIP_EXTENSIONS = (".gz", ".mgz", ".voi")
CHUNK_BYTE_COUNT = 2**18


def open_stream(path: str) -> Any:
    return igzip.open(path) if path.lower().endswith(GZIP_EXTENSIONS) else ImageOpener(path)


def read_array(stream: Any, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Read in chunks, of which the empty ones, and so most of a mask, take no memory."""
    array = allocate_sparse(shape, dtype, "F")
    content = array.ravel("F").view(np.uint8)
    for start in range(0, len(content), CHUNK_BYTE_COUNT):
        target = content[start : start + CHUNK_BYTE_COUNT]
        chunk = np.frombuffer(stream.read(len(target)), np.uint8)
        if len(chunk) < len(target):
            raise EOFError("the file ends before its last voxel")
        if chunk.max():
            target[:] = chunk
    return array
