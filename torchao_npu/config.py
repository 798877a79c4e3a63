"""The configs that `quantize_` and `calibrate_` take. Each makes a `Scheme` and an `InputRule`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real

from torch import Tensor
from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig

from .formats import (
    GROUPED_INT4,
    INT4,
    INT8,
    MAX_WIDTH,
    MXFP4,
    MXFP8,
    Grid,
    InputRule,
    Scheme,
    default_grid,
)
from .formats.grid import WEIGHT_SCALES
from .formats.qqq_grid import absmax_in_float16
from .layouts import Int8Layout, MarlinQQQLayout, NPUInt4PackLayout, Plain
from .transforms import ROTATIONS, Transform, make_rotation

# A dense factor of this size already costs as much per token as the layer that it serves.
_MAX_BLOCK_SIZE = 4096
# Told by identity from a ratio that the user chose, since calibration may look for a better one.
# A subclass of float would do that too, but YAML and `torch.load` refuse one.
DEFAULT_CLIP = float("0.85")  # not a literal, which an interpreter may share with the user's


@dataclass(frozen=True, kw_only=True)
class BaseConfig(AOBaseConfig):
    """The options that every config takes.

    Args:
        rotation: "kronecker" mixes all inputs, "heads" mixes attention heads of `head_dim`
            inputs, "block" mixes within runs of `block_size` inputs, and None mixes nothing.
        head_dim: needed by "heads".
        block_size: for "block"; by default the largest power of two up to 128 that divides K.
        seed: picks the rotation's random signs.
        weight_scale: "mse" searches each scale; "absmax" is the format's own rule.
    """

    rotation: str | None = "kronecker"
    head_dim: int | None = None
    block_size: int | None = None
    seed: int = 0
    weight_scale: str = "mse"

    # Not annotated, so they are options only of the configs that declare them.
    clip_ratio = 1.0
    static = False

    def __post_init__(self) -> None:
        _check_choice("rotation", self.rotation, ROTATIONS)
        _check_choice("weight_scale", self.weight_scale, WEIGHT_SCALES)
        _check_integer("seed", self.seed, 0, 2**64 - 1)
        if self.head_dim is not None:
            _check_integer("head_dim", self.head_dim, 1, MAX_WIDTH)
        elif self.rotation == "heads":
            raise ValueError("rotation='heads' needs head_dim, the width of one attention head.")
        if self.block_size is not None:
            _check_integer("block_size", self.block_size, 1, _MAX_BLOCK_SIZE)

    def _scheme(self, padded_width: int) -> Scheme:
        """What a subclass decides: the formats of a layer whose rows have this many codes."""
        raise NotImplementedError

    def _round(self, rows: Tensor, grid: Grid, from_float16: bool) -> Plain:
        """Round float32 rows without data. `from_float16` if they are a float16 weight's own."""
        return grid.quantize_weight(rows, self.weight_scale)


@dataclass(frozen=True)
class NPUW4A4Config(BaseConfig):
    """4-bit weights and 4-bit tokens: the fastest scheme, and the one that most needs calibrating.

    Weights are int4pack with one scale for each output, and each token has a scale of its own.
    It also takes the options of `BaseConfig`, by keyword.

    Args:
        clip_ratio: the share of a token's peak that the codes cover. `calibrate_` keeps a ratio
            that is passed, and otherwise searches for one.
        group_size: 32, 64 or 128 gives each run of that many inputs a scale of its own, in the
            weight and in the token. An NPU has no kernels for that.

    Example:
        >>> quantize_(model, NPUW4A4Config(), filter_fn=skip_head)
    """

    clip_ratio: float = DEFAULT_CLIP
    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _int4_grid(self.group_size)
        ratio = self.clip_ratio
        if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 < float(ratio) <= 1:
            raise ValueError(f"clip_ratio must be a number in (0, 1], not {ratio!r}.")
        object.__setattr__(self, "clip_ratio", float(ratio))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"clip_is_given": self.clip_ratio is not DEFAULT_CLIP}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Unpickling makes a new float of the default."""
        is_given = state.pop("clip_is_given", state["clip_ratio"] != DEFAULT_CLIP)
        self.__dict__.update(state if is_given else state | {"clip_ratio": DEFAULT_CLIP})

    def _scheme(self, padded_width: int) -> Scheme:
        grid = _int4_grid(self.group_size)
        return Scheme(grid, NPUInt4PackLayout(), grid)


@dataclass(frozen=True)
class NPUW4A8Config(BaseConfig):
    """4-bit weights and 8-bit tokens: as small as W4A4, more accurate, and slower on prompts.

    Weights are int4pack. It takes the options of `BaseConfig`, by keyword.

    Args:
        group_size: 32, 64 or 128 gives each run of that many weights a scale of its own. A token
            keeps one scale. An NPU has no kernels for that.

    Example:
        >>> quantize_(model, NPUW4A8Config(), filter_fn=skip_head)
    """

    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _int4_grid(self.group_size)

    def _scheme(self, padded_width: int) -> Scheme:
        return Scheme(_int4_grid(self.group_size), NPUInt4PackLayout(), INT8)


@dataclass(frozen=True)
class NPUMXFP4Config(BaseConfig):
    """The OCP's MXFP4: FP4 weights with a power-of-two scale for each 32 inputs.

    Tokens round by the standard's rule, and so do weights with `weight_scale="absmax"`. It has
    kernels for a CPU, CUDA and an Ascend 950. It also takes `BaseConfig`'s options, by keyword.

    Args:
        activations: "mxfp4", or "mxfp8" for tokens in E4M3, which is more accurate and slower.

    Example:
        >>> quantize_(model, NPUMXFP4Config(), filter_fn=skip_head)
    """

    activations: str = "mxfp4"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("activations", self.activations, (MXFP4.name, MXFP8.name))

    def _scheme(self, padded_width: int) -> Scheme:
        tokens = MXFP4 if self.activations == MXFP4.name else MXFP8
        return Scheme(MXFP4, NPUInt4PackLayout(), tokens)


@dataclass(frozen=True)
class NPUW8A8Config(BaseConfig):
    """8-bit weights and tokens. It takes the options of `BaseConfig`, and rotates only if told.

    Args:
        static: fix one scale for all of a layer's tokens. That needs `calibrate_`.

    Example:
        >>> calibrate_(model, NPUW8A8Config(static=True), batches)
    """

    static: bool = False
    rotation: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("static", self.static, (False, True))

    def _scheme(self, padded_width: int) -> Scheme:
        return Scheme(INT8, Int8Layout(), INT8)


@dataclass(frozen=True)
class MarlinQQQConfig(BaseConfig):
    """4-bit weights in Marlin QQQ tiles, and 8-bit tokens. It takes the options of `BaseConfig`.

    Args:
        group_size: 128 for a second scale to each 128 inputs; None (or -1) for none.

    Example:
        >>> quantize_(model, MarlinQQQConfig(group_size=128), filter_fn=skip_head)
    """

    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "group_size", MarlinQQQLayout(self.group_size).group_size)

    def _scheme(self, padded_width: int) -> Scheme:
        # In this format, a group that spans the whole row means one scale per channel.
        has_groups = self.group_size is not None and padded_width > self.group_size
        layout = MarlinQQQLayout(self.group_size if has_groups else None)
        return Scheme(default_grid(layout), layout, INT8)

    def _round(self, rows: Tensor, grid: Grid, from_float16: bool) -> Plain:
        if from_float16 and self.weight_scale == "absmax":
            return absmax_in_float16(rows, grid)
        return super()._round(rows, grid, from_float16)


# By the names that saved files use. `quantize.register_config` adds to it.
CONFIGS: dict[str, type[BaseConfig]] = {
    kind.__name__: kind
    for kind in (NPUW4A4Config, NPUW4A8Config, NPUW8A8Config, NPUMXFP4Config, MarlinQQQConfig)
}

# By the names that the command line and reports use. Every back end has kernels for these.
SCHEMES: dict[str, Callable[..., BaseConfig]] = {
    "w4a4": NPUW4A4Config,
    "w4a8": NPUW4A8Config,
    "w8a8": NPUW8A8Config,
    "w8a8-static": partial(NPUW8A8Config, static=True),
    "qqq": MarlinQQQConfig,
    "qqq-g128": partial(MarlinQQQConfig, group_size=128),
}
DYNAMIC_SCHEMES = [name for name in SCHEMES if not name.endswith("static")]
# Not every back end has kernels for these.
GROUPED_SCHEMES: dict[str, Callable[..., BaseConfig]] = {
    "mxfp4": NPUMXFP4Config,
    "mxfp4-a8": partial(NPUMXFP4Config, activations="mxfp8"),
    "w4a8-g128": partial(NPUW4A8Config, group_size=128),
    "w4a8-g64": partial(NPUW4A8Config, group_size=64),
    "w4a8-g32": partial(NPUW4A8Config, group_size=32),
    "w4a4-g32": partial(NPUW4A4Config, group_size=32),
}
ALL_SCHEMES = SCHEMES | GROUPED_SCHEMES


def formats_for(config: BaseConfig, width: int) -> tuple[Scheme, InputRule]:
    """The scheme of a layer with `width` inputs, and its input rule without data, on the CPU."""
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(f"it has {width} inputs, and the kernels take from 1 to {MAX_WIDTH}")
    rotation = make_rotation(
        config.rotation,
        width,
        seed=config.seed,
        head_dim=config.head_dim,
        block_size=config.block_size,
    )
    transform = rotation or Transform.identity(width)
    scheme = config._scheme(transform.padded_width)
    return scheme, InputRule(transform, scheme.token_grid, config.clip_ratio)


def scheme_for(config: BaseConfig, width: int) -> Scheme:
    return formats_for(config, width)[0]


def can_be_cut(config: BaseConfig) -> bool:
    """Whether its weights take a slice of their inputs at any usual place."""
    return config.rotation is None and config._scheme(MAX_WIDTH).cut_multiple(axis=1) <= 8


def advice_for_groups(position: int) -> str:
    """For error messages: the groups that end at this input."""
    sizes = [size for size in GROUPED_INT4 if position % size == 0]
    return f"group_size={max(sizes)}" if sizes else "a scheme without groups"


def as_w8a8(config: BaseConfig) -> BaseConfig:
    """The W8A8 config with the same rotation."""
    return NPUW8A8Config(**{f.name: getattr(config, f.name) for f in fields(BaseConfig)})


def describe(config: BaseConfig) -> str:
    """For messages: the config's name, and the options that differ from their defaults."""
    changed = (f for f in fields(config) if getattr(config, f.name) != f.default)
    options = ", ".join(f"{f.name}={getattr(config, f.name)!r}" for f in changed)
    return f"{type(config).__name__}({options})"


def is_ours(config: object) -> bool:
    """Whether a torchao config quantizes with our configs, and with no others."""
    if not isinstance(config, FqnToConfig):
        return isinstance(config, BaseConfig)
    chosen = [each for each in config.fqn_to_config.values() if each is not None]
    return bool(chosen) and all(isinstance(each, BaseConfig) for each in chosen)


def _int4_grid(group_size: object) -> Grid:
    if group_size is None:
        return INT4
    if type(group_size) is not int or group_size not in GROUPED_INT4:
        raise ValueError(f"group_size must be one of {(*GROUPED_INT4, None)}, not {group_size!r}.")
    return GROUPED_INT4[group_size]


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


def _check_integer(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
