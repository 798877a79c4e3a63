"""Carrying out the arguments that say how to quantize."""

import argparse
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torchao.quantization import FqnToConfig, quantize_

from .. import heap
from ..calibration import Source, calibrate_streamed
from ..checkpoints.kinds import check_not_foreign, is_quantized, load_model
from ..checkpoints.streaming import StreamedModel
from ..config import SCHEMES, BaseConfig, NPUW8A8Config
from ..evaluation.text import read_windows
from ..layers import skip_head, slots, surveying
from ..models import rotate_
from ..models.caches import context_length
from ..models.parallel import for_tensor_parallel
from ..models.rotation import untie_head_
from ..progress import progress
from .models import check_language_model, needed_tokenizer
from .schemes import CALIBRATION_WINDOW, CALIBRATION_WINDOWS

_CALIBRATING = ("calibration", "effort", "average_bits", "exportable")
_CHOICES = ("scheme", "rotation", "skip", "layer", "offline_rotation", *_CALIBRATING)


def quantized_model(arguments: argparse.Namespace, folder: Path, dtype: torch.dtype | None) -> Any:
    """The model in `folder`, on the CPU, quantized as the arguments say."""
    asked = arguments.tensor_parallel_size > 1 or any(getattr(arguments, n) for n in _CHOICES)
    if asked or arguments.command == "quantize":
        check_not_foreign(folder)
    if arguments.command == "quantize":  # `generate` would pay for it with every large activation
        heap.bypass_for_large_tensors()
    source = StreamedModel(folder, dtype)
    if asked or not is_quantized(folder):
        _quantize_layers(arguments, folder, source)
        source.load(source.model)  # the layers that stay in float
    quantize_head(arguments, source.model)
    return source.model


def float_model(arguments: argparse.Namespace, folder: Path, dtype: torch.dtype | None) -> Any:
    """For --scheme float, under which only the head may be quantized."""
    if is_quantized(folder):
        raise ValueError(f"{arguments.model} is quantized; --scheme float needs a float model.")
    for name in (name for name in _CHOICES if name != "scheme" and getattr(arguments, name)):
        option = name.replace("_", "-")
        warnings.warn(f"--{option} has no effect with --scheme float.", stacklevel=1)
    quantize_head(arguments, model := load_model(folder, dtype))
    return model


def quantize_head(arguments: argparse.Namespace, model: Any) -> None:
    if arguments.head == "int8":
        check_language_model(model, arguments.model)
        quantize_(model.get_output_embeddings(), NPUW8A8Config(rotation="kronecker"))
        untie_head_(model)


def _quantize_layers(arguments: argparse.Namespace, folder: Path, source: StreamedModel) -> None:
    if arguments.exportable and arguments.head == "int8":
        raise ValueError("Servers keep the output head in float; leave out --head int8.")
    model, batches = source.model, None
    config = FqnToConfig(_layer_configs(arguments, model))
    if (arguments.calibration or "self").lower() != "self":
        window = min(CALIBRATION_WINDOW, context_length(model.config))
        path = Path(arguments.calibration)
        count = arguments.calibration_windows or CALIBRATION_WINDOWS
        batches = read_windows(path, needed_tokenizer(folder), window, count).split(1)
    elif arguments.calibration_windows:
        warnings.warn(
            "--calibration-windows has no effect without --calibration FILE.", stacklevel=1
        )
    if arguments.offline_rotation:
        source.load_for_good()
        rotate_(model, batches, arguments.seed)
    static = any(getattr(each, "static", False) for each in config.fqn_to_config.values())
    if static or any(getattr(arguments, name) for name in _CALIBRATING):
        report = calibrate_streamed(
            Source(model, source.load, source.release, source.keeping_only),
            config,
            batches,
            None,
            effort=arguments.effort or "fast",
            average_bits=arguments.average_bits,
            exportable=arguments.exportable,
            tensor_parallel_size=arguments.tensor_parallel_size,
            device=arguments.device,
            seed=arguments.seed,
        )
        print(report.totals())
        return
    configs = for_tensor_parallel(model, config, arguments.tensor_parallel_size).fqn_to_config
    chosen = {slot.module: configs[slot.name] for slot in slots(model) if slot.name in configs}
    # Within one survey, layers that share a weight share the result, and errors name their layer.
    with surveying(model):
        for module, each in progress(chosen.items(), "Quantizing", "layer"):
            source.load(module)
            quantize_(module.to(arguments.device), each, lambda _, name: not name)
            source.release(module.cpu())


def _layer_configs(arguments: argparse.Namespace, model: Any) -> OrderedDict[str, BaseConfig]:
    with surveying(model):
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
