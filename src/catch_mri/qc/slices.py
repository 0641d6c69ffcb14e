"""Pack one case's voxels for the review page, which cuts any slice from them.

Voxels in and near the mask are stored without loss, since JPEG would hide a seam or speckle.
The rest of the head is stored as JPEG. Arrays are 8-bit, in RAS order with x varying fastest.
"""

__lazy_modules__ = ["catch_mri.inference.engine", "catch_mri.qc.brain", "PIL", "scipy"]

import hashlib
import io
import json
import os
from base64 import b64encode
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from catch_mri.core.volume import Mask, Volume, allocate_sparse, compute_bounding_box
from catch_mri.inference.engine import Fill
from catch_mri.qc.brain import Brain
from catch_mri.qc.results import Checks

SLICES_DIRECTORY = "catch-qc"
# A page opened from disk may load a script beside it, but may not fetch a data file.
SCRIPT_PREFIX, SCRIPT_SUFFIX = b"receiveSlices(", b");\n"
LOSSLESS_MARGIN_MM = 5.0
JPEG_QUALITY = 88
MAX_JPEG_ROWS = 4096  # some browsers limit the size of a canvas
MAX_SD = 0.25  # the top of the uncertainty's colour scale, as a fraction of bright tissue


def get_slices_path(case_name: str) -> Path:
    """Where the page looks for a case's slices, relative to its own directory."""
    return Path(SLICES_DIRECTORY, f"{hashlib.sha256(os.fsencode(case_name)).hexdigest()[:32]}.js")


def encode_slices(
    volume: Volume, mask: Mask, fill: Fill, checks: Checks, *, has_orientation: bool = True
) -> bytes:
    """The script that hands the page `volume` before and after `fill`."""
    brain = Brain.from_scan(volume, mask)

    def crop(array: NDArray) -> NDArray:
        return brain.orient(array)[brain.head_box].T

    head_mask = crop(mask)
    after = np.empty(head_mask.shape, np.uint8)
    for index, plane in enumerate(crop(fill.voxels)):  # by plane, which bounds the temporaries
        after[index] = brain.apply_window(plane)
    margins = np.ceil(LOSSLESS_MARGIN_MM / brain.spacing[::-1]).astype(int)
    box = compute_bounding_box(head_mask, int(margins.max())) if mask.any() else (slice(1),) * 3
    masked = head_mask[box]
    regions = allocate_sparse(after.shape, np.uint8, "C")  # 2 in the mask, 1 near it, 0 elsewhere
    regions[box] = ndimage.maximum_filter(masked.astype(np.uint8), 2 * margins + 1) + masked
    rows = after.reshape(-1, head_mask.shape[-1])
    fields: dict[str, Any] = {
        "fingerprint": checks.fingerprint,
        "shape": after.shape[::-1],
        "origin": [side.start for side in brain.head_box],
        "spacing": brain.spacing.tolist(),
        "hasOrientation": has_orientation,
        "lesions": [asdict(lesion) for lesion in checks.lesions],
        "head": [
            _encode_jpeg(rows[start : start + MAX_JPEG_ROWS])
            for start in range(0, len(rows), MAX_JPEG_ROWS)
        ],
        "regions": _compress(regions),
        "after": _compress(after[box][regions[box] > 0]),
        "before": _compress(brain.apply_window(crop(volume.voxels)[box][masked])),
    }
    if fill.uncertainty is not None:
        fields["maxSd"] = MAX_SD * brain.unit
        sd = crop(fill.uncertainty)[box][masked] / fields["maxSd"]
        fields["sd"] = _compress(np.rint(255 * sd.clip(0, 1)).astype(np.uint8))
    return SCRIPT_PREFIX + json.dumps(fields, separators=(",", ":")).encode() + SCRIPT_SUFFIX


def decode_slices(script: bytes) -> dict[str, Any]:
    """The fields that `encode_slices` wrapped in a script."""
    return json.loads(script.removeprefix(SCRIPT_PREFIX).removesuffix(SCRIPT_SUFFIX))


def _compress(values: NDArray[np.uint8]) -> str:
    return b64encode(igzip.compress(values.ravel().data, mtime=0)).decode()


def _encode_jpeg(rows: NDArray[np.uint8]) -> str:
    buffer = io.BytesIO()
    Image.fromarray(rows).save(buffer, "jpeg", quality=JPEG_QUALITY)
    return b64encode(buffer.getvalue()).decode()
