"""What calibration is asked to do with a layer."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..config import BaseConfig, NPUW4A4Config, formats_for, scheme_for
from ..formats import Grid, InputRule, Scheme


@dataclass(frozen=True, eq=False)
class Recipe:
    """A layer's config, and what may be fitted for it."""

    config: BaseConfig
    wide: BaseConfig  # what the layer takes if it is given 8 bits
    shift: bool = True
    scales: bool = True
    shared_scale_ids: Tensor | None = None  # (width,): inputs with equal ids must share a scale
    scales_are_powers_of_two: bool = False  # so that an MX layer's rows can take them over
    served_grid: Grid | None = None  # a server's own grid for the tokens, unless it takes `wide`
    clip_ratios: tuple[float, ...] = (0.7, 0.76, 0.82, 0.88, 1.0)  # for 4-bit tokens, to pick from
    widen_if_uneven: bool = False  # take 8 bits if the unrotated input is much worse than rotated
    note: str = ""
    singular: bool = False  # found: its inputs varied in at most half of their directions

    @property
    def kind(self) -> tuple[BaseConfig, tuple[float, ...]]:
        """Layers that read one input share its fit if this is equal."""
        clips = isinstance(self.config, NPUW4A4Config)
        return self.config, (self.clip_ratios if clips else ())

    @property
    def weight_bits(self) -> int:
        return scheme_for(replace(self.config, rotation=None), 1).layout.bits

    @property
    def has_served_grid(self) -> bool:
        return self.served_grid is not None and self.config != self.wide

    def formats(self, width: int) -> tuple[Scheme, InputRule]:
        """`formats_for` the config, with tokens rounded as they will be served."""
        scheme, rule = formats_for(self.config, width)
        if self.served_grid is None or not self.has_served_grid:
            return scheme, rule
        return scheme._replace(token_grid=self.served_grid), replace(rule, grid=self.served_grid)

    def noting(self, note: str) -> "Recipe":
        return replace(self, note="; ".join(filter(None, (self.note, note))))
