"""`Inpainter`: a loaded model and the sampling settings that the options select."""

__lazy_modules__ = ["catch_mri.inference.white_matter"]

from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from catch_mri.core.config import override_settings
from catch_mri.core.devices import choose_device
from catch_mri.core.errors import ConfigError
from catch_mri.core.options import Options
from catch_mri.core.seeds import derive_seed
from catch_mri.core.version import __version__
from catch_mri.core.volume import Mask, Volume
from catch_mri.inference.engine import Fill, inpaint_volume
from catch_mri.inference.white_matter import fill_white_matter
from catch_mri.inputs.lesion import describe_mask_rule
from catch_mri.io.files import compute_sha256, translate_read_errors
from catch_mri.models.weights import DEFAULT_WEIGHTS_PATH, Model, load_model

WHITE_MATTER_FILL = "white"
DONOR_DESCRIPTION = (
    "the contralateral hemisphere, or the ICBM 152 template where that is masked too"
)


class Inpainter:
    """A loaded model with one way of sampling from it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.weights_path = Path(options.weights or DEFAULT_WEIGHTS_PATH)
        with translate_read_errors(self.weights_path):
            status = self.weights_path.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        self.model, self.weights_digest = _load_cached_model(
            self.weights_path, version, choose_device(options.device, options.threads)
        )
        fills = self.model.config.fills
        self.mean_sampling = fills.get("mean") or fills[self.model.config.default_fill]
        fills = fills | {WHITE_MATTER_FILL: self.mean_sampling}
        self.fill_name = options.fill or self.model.config.default_fill
        if self.fill_name not in fills:
            raise ConfigError(
                f"There is no fill '{self.fill_name}'. Choose from {', '.join(fills)}."
            )
        self.sampling = override_settings(
            fills[self.fill_name],
            seed=options.seed,
            sample_count=options.samples,
            aggregate=options.aggregate,
            steps=options.steps,
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides a result besides the scan and the mask."""
        return {
            "version": __version__,
            "weights": f"sha256:{self.weights_digest}",
            "lesion": describe_mask_rule(self.options),
            "dilate": self.options.dilate,
            "fill": self.fill_name,
            "samples": self.sampling.sample_count,
            "aggregate": self.sampling.aggregate,
            "steps": self.sampling.steps,
            "seed": self.sampling.seed,
        } | ({"donor": DONOR_DESCRIPTION} if self.sampling.graft else {})

    def inpaint(
        self, volume: Volume, mask: Mask, *, guide: Volume | None = None, case_id: str = ""
    ) -> Fill:
        """Fill a non-empty `mask`. `guide` is on the same grid, with NaN where it has no data."""
        fill = inpaint_volume(volume, mask, self.model, self.sampling, case_id, guide)
        if self.fill_name != WHITE_MATTER_FILL:
            return fill
        rng = np.random.default_rng(derive_seed("white", self.sampling.seed, case_id))
        voxels = fill_white_matter(volume, mask, fill.voxels, rng)
        return Fill(voxels, fill.uncertainty)

    def predict_mean(self, volume: Volume, mask: Mask) -> Fill:
        """The mean fill, whatever sampling was chosen."""
        return inpaint_volume(volume, mask, self.model, self.mean_sampling)


@lru_cache(maxsize=2)
def _load_cached_model(path: Path, version: object, device: torch.device) -> tuple[Model, str]:
    """The model and its file's digest. `version` makes a rewritten file load anew."""
    return load_model(path, device), compute_sha256(path)
