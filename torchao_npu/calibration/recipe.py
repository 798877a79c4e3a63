"""What calibration is asked to do with a layer, and what it found for the layer's input."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..config import BaseConfig, NPUW4A4Config, Scheme
from ..kernels import TokenRule, quantize_tokens
from ..layouts.nibbles import unpack_nibbles
from ..transforms import Transform


@dataclass(frozen=True, eq=False)
class Recipe:
    """A layer's config, and what may be fitted for it."""

    config: BaseConfig
    wide: BaseConfig  # what the layer takes if it is given 8 bits
    shift: bool = True
    scales: bool = True
    ties: Tensor | None = None  # (width,): inputs with equal values must share a scale
    clip_ratios: tuple[float, ...] = (0.7, 0.76, 0.82, 0.88, 1.0)  # for 4-bit tokens, to pick from
    widen_if_uneven: bool = False  # take 8 bits if the unrotated input is much worse than rotated
    note: str = ""
    singular: bool = False  # found: its inputs varied in at most half of their directions

    @property
    def kind(self) -> tuple[BaseConfig, tuple[float, ...]]:
        """Layers that read one input share its fit if this is equal."""
        return self.config, self.clip_ratios if isinstance(self.config, NPUW4A4Config) else ()

    def noting(self, note: str) -> "Recipe":
        return replace(self, note="; ".join(filter(None, (self.note, note))))


@dataclass(frozen=True, eq=False)
class InputFit:
    """How a group of layers quantizes the input that it shares."""

    scheme: Scheme  # with the fitted clip ratio
    transform: Transform  # an identity rather than None
    shift: Tensor | None = None
    static_scale: Tensor | None = None
    static_offset: Tensor | None = None

    def centred(self, x: Tensor) -> Tensor:
        return x if self.shift is None else x - self.shift

    def rounded(self, x: Tensor) -> Tensor:
        """The values (tokens, padded width) that the kernel's codes for `x` stand for."""
        t = self.transform
        sizes = (t.width, t.rows, t.columns, self.scheme.activation_bits, self.scheme.clip_ratio)
        tensors = (self.shift, t.pre_scale, t.left, t.right, self.static_scale, self.static_offset)
        codes, scale = quantize_tokens(x, TokenRule(*sizes, *tensors))
        if codes.element_size() > 1:
            codes = unpack_nibbles(codes)[:, : t.padded_width]
        levels = codes if self.static_offset is None else codes - self.static_offset
        return levels * scale[:, None]
