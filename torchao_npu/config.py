"""The configs that `quantize_` and `calibrate_` take."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from numbers import Real

from torchao.core.config import AOBaseConfig
from torchao.quantization import FqnToConfig

from .kernels import MAX_WIDTH
from .layouts import GROUP_SIZE, Int8Layout, Layout, MarlinQQQLayout, NPUInt4PackLayout
from .tensor import AffineQuantizedTensor
from .tensor.rounding import WEIGHT_SCALES
from .tensor.saved_format import RECORD_READERS
from .transforms import ROTATIONS, Transform, make_rotation

# A dense factor of this size already costs as much per token as the layer that it serves.
_MAX_BLOCK_SIZE = 4096
# Told by identity from a ratio that the user chose, since calibration may look for a better one.
# A subclass of float would do that too, but YAML and `torch.load` refuse one.
DEFAULT_CLIP = float("0.85")  # not a literal, which an interpreter may share with the user's


@dataclass(frozen=True)
class Scheme:
    """What a config decides for a layer of one width."""

    layout: Layout
    activation_bits: int
    clip_ratio: float
    transform: Transform | None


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

    def _formats(self, padded_width: int) -> tuple[Layout, int, float]:
        """The layout, the activation bits and the clip ratio."""
        raise NotImplementedError


@dataclass(frozen=True)
class NPUW4A4Config(BaseConfig):
    """int4pack weights and per-token int4 activations, clipped at `clip_ratio` of their peak."""

    clip_ratio: float = DEFAULT_CLIP

    def __post_init__(self) -> None:
        super().__post_init__()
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

    def _formats(self, padded_width: int) -> tuple[Layout, int, float]:
        return NPUInt4PackLayout(), 4, self.clip_ratio


@dataclass(frozen=True)
class NPUW4A8Config(BaseConfig):
    """int4pack weights and per-token int8 activations."""

    def _formats(self, padded_width: int) -> tuple[Layout, int, float]:
        return NPUInt4PackLayout(), 8, 1.0


@dataclass(frozen=True)
class NPUW8A8Config(BaseConfig):
    """int8 weights and activations. `static=True` fixes one input scale, through `calibrate_`."""

    static: bool = False
    rotation: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_choice("static", self.static, (False, True))

    def _formats(self, padded_width: int) -> tuple[Layout, int, float]:
        return Int8Layout(), 8, 1.0


@dataclass(frozen=True)
class MarlinQQQConfig(BaseConfig):
    """Marlin QQQ tiles and per-token int8 activations. `group_size` is None (or -1), or 128."""

    group_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "group_size", MarlinQQQLayout(self.group_size).group_size)

    def _formats(self, padded_width: int) -> tuple[Layout, int, float]:
        # In this format, a group that spans the whole row means one scale per channel.
        return MarlinQQQLayout(self.group_size if padded_width > GROUP_SIZE else None), 8, 1.0


CONFIGS = (NPUW4A4Config, NPUW4A8Config, NPUW8A8Config, MarlinQQQConfig)

# By the names that the command line and reports use.
SCHEMES: dict[str, Callable[..., BaseConfig]] = {
    "w4a4": NPUW4A4Config,
    "w4a8": NPUW4A8Config,
    "w8a8": NPUW8A8Config,
    "w8a8-static": partial(NPUW8A8Config, static=True),
    "qqq": MarlinQQQConfig,
    "qqq-g128": partial(MarlinQQQConfig, group_size=128),
}
DYNAMIC_SCHEMES = [name for name in SCHEMES if not name.endswith("static")]


def scheme_for(config: BaseConfig, width: int) -> Scheme:
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(f"it has {width} inputs, and the kernels take from 1 to {MAX_WIDTH}")
    transform = make_rotation(
        config.rotation,
        width,
        seed=config.seed,
        head_dim=config.head_dim,
        block_size=config.block_size,
    )
    return Scheme(*config._formats(transform.padded_width if transform else width), transform)


def can_be_cut(config: BaseConfig) -> bool:
    """Whether its weights take a slice of their inputs at any usual place."""
    return config.rotation is None and not isinstance(config, MarlinQQQConfig)


def widened(config: BaseConfig) -> BaseConfig:
    """The W8A8 config with the same rotation."""
    return NPUW8A8Config(**{f.name: getattr(config, f.name) for f in fields(BaseConfig)})


def describe(config: BaseConfig) -> str:
    """The config's name and the options that differ from their defaults. Weights record it."""
    changed = (f for f in fields(config) if getattr(config, f.name) != f.default)
    options = ", ".join(f"{f.name}={getattr(config, f.name)!r}" for f in changed)
    return f"{type(config).__name__}({options})"


@lru_cache
def recorded_config(record: str) -> BaseConfig | None:
    """The inverse of `describe`; None if the record names none of our configs."""
    kind = next((kind for kind in CONFIGS if record.startswith(f"{kind.__name__}(")), None)
    if kind is None:
        return None
    try:
        call = ast.parse(record, mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError("only named options may follow the name")
        options = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
        if unknown := options.keys() - {f.name for f in fields(kind)}:
            raise ValueError(f"this torchao_npu knows no option {min(unknown)}")
        return kind(**options)
    except (SyntaxError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its config is {record!r}: {error}") from error


def is_ours(config: object) -> bool:
    """Whether a torchao config quantizes with our configs, and with no others."""
    if not isinstance(config, FqnToConfig):
        return isinstance(config, BaseConfig)
    chosen = [each for each in config.fqn_to_config.values() if each is not None]
    return bool(chosen) and all(isinstance(each, BaseConfig) for each in chosen)


def config_of(weight: AffineQuantizedTensor) -> BaseConfig:
    """The config that `weight` records, or else the nearest one for its formats."""
    if (recorded := recorded_config(weight.spec.config)) is not None:
        return recorded
    rotation = None if weight.transform is None else "kronecker"
    if isinstance(layout := weight.layout, MarlinQQQLayout):
        return MarlinQQQConfig(layout.group_size, rotation=rotation)
    if layout.bits == 8:
        return NPUW8A8Config(weight.static_scale is not None, rotation=rotation)
    if weight.spec.activation_bits == 8:
        return NPUW4A8Config(rotation=rotation)
    return NPUW4A4Config(weight.spec.clip_ratio, rotation=rotation)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")


def _check_integer(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}.")


RECORD_READERS.append(recorded_config)
