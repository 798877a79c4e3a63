"""`Target`: all that the package knows about one other program's format."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..config import BaseConfig, NPUW4A8Config, as_w8a8
from ..formats import Grid
from ..graph.norms import NormSite
from ..graph.wiring import Wiring
from ..layers import Slot
from .layer_form import LayerForm
from .rules import Obstacle, Remedy

# A shard is held in memory until it is written, so its size bounds what an export needs.
SHARD_BYTES = 500_000_000


@dataclass(frozen=True)
class ExportOptions:
    """As `export_ascend` describes them."""

    dtype: torch.dtype | None = None
    tensor_parallel_size: int = 1
    tokenizer: Any = None
    overwrite: bool = False
    max_shard_size: int = SHARD_BYTES


@dataclass(frozen=True)
class Limits:
    """The nearest to a layer's config that a target can hold."""

    config: BaseConfig
    wide: BaseConfig  # what the layer takes if it is given 8 bits; `config` if it cannot be
    note: str = ""  # why `config` is not what was asked for


class Target(ABC):
    """A file format, with the server that reads it. Add one by listing a subclass in `TARGETS`.

    Calibration calls `limit` for each layer and `check` on the planned model before it does any
    work. `write` calls the same `check`, so whatever calibration accepts can be written.
    """

    name: str
    has_8_bit_layers: bool = True

    @abstractmethod
    def obstacles(self, layer: LayerForm) -> Iterator[Obstacle]:
        """Each reason why the server could not run the layer, the most basic first."""

    @abstractmethod
    def check(self, model: Any, weights: Mapping[Slot, Tensor], ranks: int) -> None:
        """Raise `LayerRefusedError` unless `ranks` ranks can serve `model` with these weights.

        `weights` has every slot, with scales and shifts moved wherever they can go. Only their
        forms are read, so they may be on the meta device.
        """

    @abstractmethod
    def write(self, model: Any, folder: str | os.PathLike[str], options: ExportOptions) -> str:
        """Write the folder whole or not at all. Returns advice on serving it, which may be ""."""

    @abstractmethod
    def holds(self, folder: Path) -> bool:
        """Whether a model's folder is in this format."""

    @abstractmethod
    def read(self, folder: Path, dtype: torch.dtype | None) -> Any:
        """The transformers model in such a folder, on the CPU."""

    def check_options(self, options: ExportOptions) -> None:
        """Refuse what no model could be written with. It is cheap, so callers may ask early."""
        ranks = options.tensor_parallel_size
        if type(ranks) is not int or ranks < 1:
            raise ValueError(f"tensor_parallel_size must be 1 or more, not {ranks!r}.")

    def limit(self, slot: Slot, config: BaseConfig, ranks: int) -> Limits:
        """Apply remedies to `config` until none is called for. `check` refuses what is left."""
        wide = self.preferred(slot, as_w8a8(config), ranks)
        wide, _ = self._remedied(slot, wide, wide, ranks)
        config, note = self._remedied(slot, self.preferred(slot, config, ranks), wide, ranks)
        is_refused = any(self.obstacles(LayerForm.of_config(slot, wide, ranks)))
        return Limits(config, config if is_refused else wide, note)

    def preferred(self, slot: Slot, config: BaseConfig, ranks: int) -> BaseConfig:
        """`config` with the kind of rotation that the server has, if it has one kind only."""
        return config

    def served_token_grid(self, layer: LayerForm) -> Grid:
        """What the server rounds the layer's tokens to, and so what calibration does."""
        return layer.token_grid

    def keeps_in_float(self, slot: Slot) -> bool:
        """Whether calibration must leave the layer alone, though it was selected."""
        return False

    def applies_input_rule(self, slot: Slot, config: BaseConfig) -> bool:
        """Whether the server scales, shifts and clips such a layer's tokens, so none need fold."""
        return False

    def takes_shift(self, site: NormSite, config: BaseConfig) -> bool:
        """Whether the format can store a shift of the input that layers read from this norm."""
        return False

    def move_shifts(self, state: dict[str, Any], wiring: Wiring) -> None:  # noqa: B027
        """Move each such shift out of its weights in `state`, to where the format keeps it."""

    def _remedied(
        self, slot: Slot, config: BaseConfig, wide: BaseConfig, ranks: int
    ) -> tuple[BaseConfig, str]:
        note = ""
        for _ in Remedy:  # none is needed twice
            found = self.obstacles(LayerForm.of_config(slot, config, ranks))
            obstacle = next((each for each in found if each.remedy or each.is_final), None)
            if obstacle is None or obstacle.is_final:
                break
            note = obstacle.note or note
            if obstacle.remedy is Remedy.W8A8:
                config = wide
            elif obstacle.remedy is Remedy.W4A8:
                config = NPUW4A8Config(
                    **{f.name: getattr(wide, f.name) for f in fields(BaseConfig)}
                )
            elif obstacle.remedy is Remedy.NO_ROTATION:
                config = replace(config, rotation=None)
            else:
                config = replace(config, clip_ratio=1.0)  # type: ignore[call-arg]
        return config, note
