"""The arguments that say how to quantize, and carrying them out."""

import argparse
import re
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchao.quantization import FqnToConfig, quantize_

from ..checkpoints.loading import is_quantized
from ..checkpoints.streaming import StreamedModel
from ..config import BaseConfig, MarlinQQQConfig, NPUW4A4Config, NPUW4A8Config, NPUW8A8Config
from ..evaluation.text import read_windows
from ..layers import skip_head, slots
from ..progress import progress
from .options import at_least, context_length, needed_tokenizer

SCHEMES: dict[str, Callable[..., BaseConfig]] = {
    "w4a4": NPUW4A4Config,
    "w4a8": NPUW4A8Config,
    "w8a8": NPUW8A8Config,
    "qqq": MarlinQQQConfig,
    "qqq-g128": partial(MarlinQQQConfig, group_size=128),
}
_CALIBRATION_WINDOW = 512
_CHOICES = ("scheme", "rotation", "skip", "layer", "calibration", "effort", "average_bits")


def add_arguments(parser: argparse.ArgumentParser, *more_schemes: str) -> None:
    add = parser.add_argument_group("quantization (the output head stays in float)").add_argument
    add("--scheme", type=str.lower, choices=[*SCHEMES, *more_schemes], help="default: w4a4")
    add(
        "--rotation",
        type=str.lower,
        choices=["kronecker", "heads", "block", "none"],
        help="default: kronecker for 4-bit weights, none for 8-bit",
    )
    add(
        "--skip",
        type=_pattern,
        action="append",
        metavar="REGEX",
        help="leave in float the layers whose names contain a match; may be repeated",
    )
    add(
        "--layer",
        type=_layer_rule,
        action="append",
        metavar="REGEX=SCHEME",
        help="another scheme for matching layers; may be repeated, and the last match wins",
    )
    add("--seed", type=at_least(0), default=0, help="for rotations and sampling; default: 0")
    add(
        "--calibration",
        metavar="FILE|self",
        help="calibrate on plain text, on JSON Lines with a text field, or on the model's samples",
    )
    add(
        "--calibration-windows",
        type=at_least(1),
        default=32,
        metavar="N",
        help=f"windows of {_CALIBRATION_WINDOW} tokens to take from FILE; default: 32",
    )
    add("--effort", type=str.lower, choices=["fast", "best"], help="of calibration; default: fast")
    add(
        "--average-bits",
        type=at_least(4, float),
        metavar="BITS",
        help="give the most sensitive layers 8 bits, within this mean weight width",
    )


def quantized_model(arguments: argparse.Namespace, folder: Path, dtype: torch.dtype | None) -> Any:
    """The model in `folder`, on the CPU, quantized as the arguments say."""
    source = StreamedModel(folder, dtype)
    model = source.model
    if is_quantized(folder) and not any(getattr(arguments, name) for name in _CHOICES):
        return model
    configs = _layer_configs(arguments, model)
    if arguments.calibration or arguments.effort or arguments.average_bits:
        _calibrate(arguments, folder, source, configs)
    else:
        for name, config in progress(configs.items(), "Quantizing", "layer"):
            layer = model.get_submodule(name)
            source.load(layer)
            layer.to(arguments.device)
            quantize_(model, config, filter_fn=lambda _, each, name=name: each == name)
            layer.cpu()
    source.load(model)  # the layers that stay in float
    return model


def _calibrate(
    arguments: argparse.Namespace,
    folder: Path,
    source: StreamedModel,
    configs: OrderedDict[str, BaseConfig],
) -> None:
    from ..calibration import calibrate_streamed

    batches = None
    if (arguments.calibration or "self").lower() != "self":
        window = min(_CALIBRATION_WINDOW, context_length(source.model.config))
        path, count = Path(arguments.calibration), arguments.calibration_windows
        batches = read_windows(path, needed_tokenizer(folder), window, count).split(1)
    calibrate_streamed(
        source.model,
        FqnToConfig(configs),
        batches,
        None,
        load=source.load,
        release=source.release,
        effort=arguments.effort or "fast",
        average_bits=arguments.average_bits,
        device=arguments.device,
        seed=arguments.seed,
    )


def _layer_configs(arguments: argparse.Namespace, model: Any) -> OrderedDict[str, BaseConfig]:
    names = [slot.path for slot in slots(model) if skip_head(slot.module, slot.path)]
    schemes: dict[str, str | None] = dict.fromkeys(names, arguments.scheme or "w4a4")
    for pattern, scheme in [*(arguments.layer or ()), *((p, None) for p in arguments.skip or ())]:
        if not (matched := list(filter(pattern.search, names))):
            raise ValueError(
                f"'{pattern.pattern}' matches no layer that can be quantized; "
                "`torchao-npu inspect MODEL` lists the names."
            )
        schemes |= dict.fromkeys(matched, scheme)
    options: dict[str, Any] = {"seed": arguments.seed}
    if arguments.rotation:
        options["rotation"] = None if arguments.rotation == "none" else arguments.rotation
    if arguments.rotation == "heads":
        options["head_dim"] = _head_dim(model.config.get_text_config())
    configs = OrderedDict(
        (n, SCHEMES[scheme](**options)) for n, scheme in schemes.items() if scheme
    )
    if not configs:
        raise ValueError("No layer is left to quantize; check the model and --skip.")
    return configs


def _head_dim(config: Any) -> int:
    if not hasattr(config, "num_attention_heads"):
        raise ValueError("This model has no attention heads; choose another --rotation.")
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a regular expression ({error})"
        ) from None


def _layer_rule(text: str) -> tuple[re.Pattern[str], str]:
    pattern, _, scheme = text.rpartition("=")
    if not pattern or scheme.lower() not in SCHEMES:
        raise argparse.ArgumentTypeError(
            f"expected REGEX=SCHEME with one of {', '.join(SCHEMES)}, not '{text}'"
        )
    return _pattern(pattern), scheme.lower()
