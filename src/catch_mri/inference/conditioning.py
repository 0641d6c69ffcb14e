"""What a network is shown of one conformed scan, window by window."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch import Tensor

from catch_mri.core.config import ModelConfig, WavUNetConfig
from catch_mri.core.volume import Affine
from catch_mri.imaging.conform import Conformed
from catch_mri.imaging.filters import average_pool, find_halo
from catch_mri.imaging.geometry import Window
from catch_mri.imaging.symmetry import Mirror, fit_mirror
from catch_mri.imaging.template import align_template
from catch_mri.models.base import Context


@dataclass(frozen=True)
class ConditioningBuilder:
    scan: Conformed
    padding: str
    mirror: Mirror | None
    guide: Conformed | None

    @classmethod
    def from_scan(
        cls, scan: Conformed, config: ModelConfig, guide: Conformed | None = None
    ) -> Self:
        uses_mirror = not isinstance(config.network, WavUNetConfig)
        mirror = fit_mirror(scan.voided, scan.unknown) if uses_mirror else None
        return cls(scan, config.geometry.padding, mirror, guide)

    def build_context(self, window: Window, halo: int = 0) -> Context:
        """A batch of one. `halo` voxels of tissue around the mask are hidden too."""

        def take(volume: Tensor) -> Tensor:
            return window.extract(volume, self.padding)[None, None]

        voided, unknown = take(self.scan.voided), take(self.scan.unknown)
        if halo:
            unknown = unknown | find_halo(voided, unknown, unknown, halo)
            voided = voided * ~unknown
        context = Context(voided, unknown)
        if self.mirror is not None:
            context = context._replace(
                mirror=self.mirror.sample_contralateral(window.to_volume, window.shape)[None]
            )
        if self.guide is not None:
            known = average_pool(take(self.guide.unknown).float()) == 0
            context = context._replace(guide=take(self.guide.voided), guide_known=known.float())
        return context

    @cached_property
    def to_template(self) -> Affine | None:
        return None if self.mirror is None else align_template(self.mirror)
