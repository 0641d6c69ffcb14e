"""The network of `fast-large`: a U-Net on Haar coefficients that denoises at every noise level.

Each level also reads the noisy input's own wavelet band, so coarse anatomy need not pass through
the narrow first level. Nothing is normalised over space, so no voxel depends on the window's size.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from catch_mri.core.config import TIMESTEPS, PyramidUNetConfig
from catch_mri.imaging.haar import LOW_BAND_DIVISOR, dwt, idwt, merge_cells, split_cells
from catch_mri.models.base import (
    Context,
    Convolution,
    Network,
    Prediction,
    ScaleShift,
    zero_parameters,
)
from catch_mri.models.diffusion import get_signal_and_noise_levels
from catch_mri.models.encoding import decode_wavelet, encode_wavelet

INPUT_CHANNELS = 48
EMBEDDING_WIDTH = 64
BAND_SDS = (0.3, 0.12, 0.12, 0.05, 0.12, 0.05, 0.05, 0.03)  # of the truth around the pre-fill
BAND_SD_GROWTH = 2.3  # for each level of the pyramid
TYPICAL_LOG_ERROR = -2.5
TYPICAL_TISSUE = 0.6
PREFILL_LEVELS = 4


def concatenate_channels(*tensors: Tensor) -> Tensor:
    """In channels-last layout, which the convolutions read without a copy."""
    return torch.cat([tensor.movedim(1, -1) for tensor in tensors], -1).movedim(-1, 1)


def compute_prefill(voided: Tensor, known: Tensor) -> Tensor:
    """Fill the unknown voxels from a pyramid of averages of the known ones."""
    pyramid = [torch.cat([voided * known, known], 1)]
    for _ in range(PREFILL_LEVELS):
        pyramid.append(F.avg_pool3d(pyramid[-1], 2))
    total, weight = F.avg_pool3d(F.pad(pyramid[-1], (2,) * 6), 5, 1).chunk(2, dim=1)
    estimate = (total + 1e-4 * TYPICAL_TISSUE) / (weight + 1e-4)
    for level in reversed(range(len(pyramid))):
        total, weight = pyramid[level].chunk(2, dim=1)
        estimate = torch.lerp(estimate, total / weight.clamp(min=1e-6), (4 * weight).clamp(max=1))
        if level:
            estimate = F.interpolate(estimate, scale_factor=2, mode="trilinear")
    return estimate


class ResidualBlock(nn.Module):
    def __init__(self, width: int, normalise: bool, dropout: float) -> None:
        super().__init__()
        self.first = Convolution(width, width, bias=False)
        self.second = zero_parameters(Convolution(width, width, bias=False))
        self.time = zero_parameters(ScaleShift(EMBEDDING_WIDTH, width))
        self.normalise, self.dropout = normalise, dropout

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = x
        if self.normalise:
            hidden = x * (x.float().square().mean(1, keepdim=True) + 1e-2).rsqrt().to(x.dtype)
        hidden = F.silu(self.time.modulate(self.first(F.silu(hidden)), embedding))
        return x + self.second(F.dropout(hidden, self.dropout, self.training))


class PyramidUNet(Network):
    uses_guide = True
    ignores_pure_noise = True
    band_sds: Tensor

    def __init__(self, config: PyramidUNetConfig) -> None:
        super().__init__()
        widths = config.widths

        def make_stage(level: int) -> nn.ModuleList:
            dropout = config.dropout if level > 1 else 0.0
            blocks = range(config.blocks[level])
            return nn.ModuleList(ResidualBlock(widths[level], level > 0, dropout) for _ in blocks)

        self.time = nn.Sequential(
            nn.Linear(16, EMBEDDING_WIDTH), nn.SiLU(), nn.Linear(EMBEDDING_WIDTH, EMBEDDING_WIDTH)
        )
        self.stem = Convolution(INPUT_CHANNELS, widths[0], bias=False)
        self.encoder = nn.ModuleList(map(make_stage, range(len(widths))))
        self.decoder = nn.ModuleList(map(make_stage, range(len(widths) - 1)))
        self.down = nn.ModuleList(nn.Linear(8 * a + 8, b) for a, b in pairwise(widths))
        self.up = nn.ModuleList(nn.Linear(b, 8 * a, bias=False) for a, b in pairwise(widths))
        self.head = zero_parameters(Convolution(widths[0], 16, bias=False))
        self.register_buffer("band_sds", torch.tensor(BAND_SDS))

    def build_condition(self, context: Context) -> Tensor:
        """The pre-fill's cells, the sampled voxels' cells, and then the other fixed inputs."""
        assert context.mirror is not None
        unknown = context.unknown.float()
        sampled = unknown if context.unsampled is None else unknown * ~context.unsampled
        prefill = compute_prefill(context.voided, 1 - unknown)
        level, details = _split_bands(prefill)
        contralateral, valid, position = context.mirror.split([1, 1, 3], dim=1)
        ones = torch.ones_like(level)  # tells the window's edge from its inside
        guide_channels = level.new_zeros(len(level), 9, *level.shape[2:])
        if context.guide is not None and context.guide_known is not None:
            guide_level, guide_details = _split_bands(context.guide)
            guide_channels = context.guide_known * concatenate_channels(
                4 * (guide_level - TYPICAL_TISSUE), 6 * guide_details, ones
            )
        return concatenate_channels(
            split_cells(prefill),
            0.5 * split_cells(sampled),
            0.5 * split_cells(unknown),
            4 * (level - TYPICAL_TISSUE),
            6 * details,
            4 * (contralateral - TYPICAL_TISSUE) * valid,
            8 * (contralateral - level) * valid,
            valid,
            position,
            ones,
            guide_channels,
        )

    def forward(self, noisy: Tensor, condition: Tensor, t: Tensor) -> Prediction:
        signal, noise = get_signal_and_noise_levels(t)
        is_mean = (t == TIMESTEPS).reshape(signal.shape)
        prefill, sampled = merge_cells(condition[:, :8]), merge_cells(condition[:, 8:16]) > 0
        bands = dwt((decode_wavelet(noisy / signal) - prefill) * (sampled & ~is_mean))
        # `decode` halves all noise, and multiplies the low band's by LOW_BAND_DIVISOR.
        low_sigma = LOW_BAND_DIVISOR / 2 * noise / signal
        is_low = (torch.arange(8, device=t.device) == 0).reshape(8, 1, 1, 1)
        variance = torch.where(is_low, low_sigma, low_sigma / LOW_BAND_DIVISOR).square()
        prior = self.band_sds.square().reshape(8, 1, 1, 1)
        embedding = self._embed(low_sigma.flatten(1), is_mean.flatten(1))

        x = self.stem(concatenate_channels(condition[:, 8:], bands * (variance + prior).rsqrt()))
        skips, level_bands = [], bands
        for level, stage in enumerate(self.encoder):
            if level:
                skips.append(x)
                level_bands = dwt(level_bands[:, :1])
                scale = (low_sigma.square() + prior * BAND_SD_GROWTH ** (2 * level)).rsqrt()
                merged = concatenate_channels(split_cells(x), (3 * level_bands * scale).to(x.dtype))
                x = self.down[level - 1](merged.movedim(1, -1)).movedim(-1, 1)
            x = self._run_stage(stage, x, embedding)
        for level in reversed(range(len(self.up))):
            x = skips.pop() + merge_cells(self.up[level](x.movedim(1, -1)).movedim(-1, 1))
            x = self._run_stage(self.decoder[level], x, embedding)

        correction, log_error = self.head(F.silu(x)).float().chunk(2, dim=1)
        wiener_gain = prior / (prior + variance)
        estimate = idwt(wiener_gain * bands + 0.2 * (1 - wiener_gain).sqrt() * correction)
        return Prediction(
            encode_wavelet(prefill + estimate), merge_cells(log_error) + TYPICAL_LOG_ERROR
        )

    def _embed(self, sigma: Tensor, is_mean: Tensor) -> Tensor:
        phase = sigma / (sigma + 1) * 2 * torch.arange(1, 8, device=sigma.device)
        features = [phase.cos(), phase.sin(), is_mean.float(), sigma.clamp(max=50).log() / 3]
        return self.time(torch.cat(features, 1))

    def _run_stage(self, stage: nn.Module, x: Tensor, embedding: Tensor) -> Tensor:
        for block in stage.children():
            x = self.run_block(block, x, embedding)
        return x


def _split_bands(volumes: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's mean, and its seven detail coefficients."""
    bands = dwt(volumes)
    return bands[:, :1] / math.sqrt(8), bands[:, 1:]
