"""What every network takes and gives, and the parts they share."""

from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from catch_mri.imaging.symmetry import flip_contralateral

Layer = TypeVar("Layer", bound=nn.Module)


class Context(NamedTuple):
    """All that is known of a batch of windows."""

    voided: Tensor  # (B, 1, X, Y, Z) unit intensities, 0 where unknown
    unknown: Tensor
    mirror: Tensor | None = None  # the contralateral view, for networks that use it
    guide: Tensor | None = None  # another scan of the subject, of any contrast
    guide_known: Tensor | None = None  # at half resolution
    unsampled: Tensor | None = None  # unknown voxels with no noisy value: real lesions in training

    def flip(self) -> Self:
        volumes = {name: v.flip(-3) for name, v in self._asdict().items() if v is not None}
        if self.mirror is not None:
            volumes["mirror"] = flip_contralateral(self.mirror)
        return self._replace(**volumes)


class Prediction(NamedTuple):
    clean: Tensor  # ẑ_0
    log_error: Tensor | None = None  # per voxel: ln of the expected absolute error, in unit terms


class Network(nn.Module):
    """`forward(z_t, condition, t)` gives a `Prediction`."""

    uses_guide: ClassVar[bool] = False
    ignores_pure_noise: ClassVar[bool] = False  # whether z_T has next to no effect, by design
    activation_checkpointing = False

    def build_condition(self, context: Context) -> Tensor:
        """The input channels that stay the same along a trajectory."""
        raise NotImplementedError

    def run_block(self, block: Any, *inputs: Tensor) -> Any:
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)


class TimeEmbedding(nn.Sequential):
    def __init__(self, base: int) -> None:
        super().__init__(nn.Linear(base, 4 * base), nn.SiLU(), nn.Linear(4 * base, 4 * base))
        self.half_width = base // 2

    def forward(self, t: Tensor) -> Tensor:
        exponents = torch.arange(self.half_width, device=t.device) / self.half_width
        angles = (t - 1)[:, None] * 10_000.0**-exponents
        return super().forward(torch.cat([angles.cos(), angles.sin()], dim=1))


class ScaleShift(nn.Linear):
    """h·(1 + scale) + shift, with both taken from the time embedding."""

    def __init__(self, embedding: int, channels: int) -> None:
        super().__init__(embedding, 2 * channels)

    def modulate(self, features: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self(nn.functional.silu(embedding))[..., None, None, None].chunk(2, dim=1)
        return torch.addcmul(shift, features, 1 + scale)


class Convolution(nn.Conv3d):
    """3×3×3. For one small fp32 volume, PyTorch would choose a kernel of half oneDNN's speed."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        is_plain_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu")
        if is_plain_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            return self.convolve_with_onednn(x)
        return super().forward(x)

    def convolve_with_onednn(self, x: Tensor) -> Tensor:
        ones = [1, 1, 1]
        return torch.mkldnn_convolution(x, self.weight, self.bias, ones, ones, ones, 1)


def zero_parameters[Layer: nn.Module](layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
