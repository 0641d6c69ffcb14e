"""The paper's WavUNet: it changes resolution by Haar transforms, and skips only detail bands."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from catch_mri.core.config import WavUNetConfig
from catch_mri.imaging.haar import LOW_BAND_DIVISOR, dwt, idwt
from catch_mri.models.base import (
    Context,
    Convolution,
    Network,
    Prediction,
    ScaleShift,
    TimeEmbedding,
    zero_parameters,
)
from catch_mri.models.encoding import encode_signed_mask, encode_wavelet

INPUT_CHANNELS = 17  # z_t, the voided scan's bands and the signed mask


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, config: WavUNetConfig) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.GroupNorm(config.groups, inputs), nn.SiLU(), Convolution(inputs, outputs)
        )
        self.norm = nn.GroupNorm(config.groups, outputs)
        self.time = ScaleShift(4 * config.base, outputs)
        self.second = zero_parameters(Convolution(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv3d(inputs, outputs, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.apply_residual(self.first(x), x, embedding)

    def apply_residual(self, h: Tensor, x: Tensor, embedding: Tensor) -> Tensor:
        return self.second(F.silu(self.time.modulate(self.norm(h), embedding))) + self.shortcut(x)


class DownBlock(Block):
    def forward(self, x: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        width = x.shape[1]
        low, details = dwt(self.first(x)).split([width, 7 * width], dim=1)
        x = dwt(x)[:, :width]
        return self.apply_residual(low / LOW_BAND_DIVISOR, x / LOW_BAND_DIVISOR, embedding), details


class UpBlock(Block):
    def forward(self, x: Tensor, embedding: Tensor, details: Tensor) -> Tensor:  # type: ignore[override]
        h, x = (idwt(torch.cat([LOW_BAND_DIVISOR * low, details], 1)) for low in (self.first(x), x))
        return self.apply_residual(h, x, embedding)


class EncoderLevel(nn.Module):
    def __init__(self, inputs: int, width: int, pyramid: int, config: WavUNetConfig) -> None:
        super().__init__()
        self.first, self.second = Block(inputs, width, config), Block(width, width, config)
        self.down = DownBlock(width, width, config)
        self.pyramid = Convolution(8 * pyramid, width)


class DecoderLevel(nn.Module):
    def __init__(self, inputs: int, width: int, config: WavUNetConfig) -> None:
        super().__init__()
        self.first, self.second = Block(inputs, width, config), Block(width, width, config)
        self.up = UpBlock(width, width, config)


class WavUNet(Network):
    def __init__(self, config: WavUNetConfig) -> None:
        super().__init__()
        base, widths = config.base, [config.base * factor for factor in config.multipliers]
        above, pyramids, below = (
            [base, *widths],
            [INPUT_CHANNELS, *widths],
            [*widths[1:], widths[-1]],
        )
        self.repeats = 2 if config.repeat_decoder_block else 1
        self.time = TimeEmbedding(base)
        self.stem = Convolution(INPUT_CHANNELS, base)
        self.encoder = nn.ModuleList(
            EncoderLevel(above[i], width, pyramids[i], config) for i, width in enumerate(widths)
        )
        self.middle = nn.ModuleList(Block(widths[-1], widths[-1], config) for _ in range(2))
        self.decoder = nn.ModuleList(
            DecoderLevel(below[i], widths[i], config) for i in reversed(range(len(widths)))
        )
        self.last = nn.ModuleList(Block(inputs, base, config) for inputs in (widths[0], base))
        self.head = nn.Sequential(
            nn.GroupNorm(config.groups, base), nn.SiLU(), Convolution(base, 8)
        )

    def build_condition(self, context: Context) -> Tensor:
        return torch.cat(
            [encode_wavelet(context.voided), encode_signed_mask(context.unknown)], dim=1
        )

    def forward(self, noisy: Tensor, condition: Tensor, t: Tensor) -> Prediction:
        embedding = self.time(t)
        pyramid = torch.cat([noisy, condition], dim=1)
        x, skips = self.stem(pyramid), []
        level: Any  # a ModuleList forgets its members' types
        for level in self.encoder:
            for block in (level.first, level.second):
                x = self.run_block(block, x, embedding)
            x, details = self.run_block(level.down, x, embedding)
            skips.append(details)
            x = pyramid = level.pyramid(dwt(pyramid) / LOW_BAND_DIVISOR) + x
        for block in self.middle:
            x = self.run_block(block, x, embedding)
        for level in self.decoder:
            for block in (level.first, *[level.second] * self.repeats):
                x = self.run_block(block, x, embedding)
            x = self.run_block(level.up, x, embedding, skips.pop())
        for block in self.last:
            x = self.run_block(block, x, embedding)
        return Prediction(self.head(x).float())
