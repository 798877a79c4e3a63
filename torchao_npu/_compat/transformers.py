"""The private parts of a transformers model that building, saving and exporting it need."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def build_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """A model with fresh weights, and the attention and experts code that loading would pick."""
    return model_class._from_config(config, **options)


def keeps_in_float32(model: Any) -> Callable[[str], bool]:
    """Tells by its key whether `from_pretrained` keeps a tensor of a 16-bit model in float32."""
    from transformers.core_model_loading import build_glob_alternation

    globs = list(model._get_dtype_plan(model.config.dtype))
    pattern = build_glob_alternation(globs)[0]
    return lambda key: bool(globs and pattern.search(key))


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def compiles_as_one_graph(model: Any) -> bool:
    """Whether its makers promise no graph break with a static cache."""
    return bool(getattr(model, "_can_compile_fullgraph", False))


def foreign_compressor(model: Any) -> Any:
    """What unpacks a model that was loaded from a compressed-tensors folder, or else None."""
    return getattr(getattr(model, "hf_quantizer", None), "compressor", None)


def unpacked(model: Any) -> Any:
    """Packed layers of compressed-tensors have no `weight`, until the model first runs."""
    if (compressor := foreign_compressor(model)) is not None:
        compressor.decompress_model(model)
    return model


def run_initializer(model: Any, module: nn.Module) -> None:
    """Give `module` the starting values that `model` has for its kind, computed buffers too."""
    model._init_weights(module)


def ignored_key_patterns(model: Any) -> list[str]:
    """Regular expressions for the stored tensors that the model's class passes over on purpose."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def forget_adapters(model: Any) -> None:
    """Otherwise `save_pretrained` writes only an adapter, even one that has been merged."""
    model._hf_peft_config_loaded = False


def hub_form_of(model: Any) -> Callable[[str, Tensor], dict[str, Tensor]]:
    """Gives, for a key and a tensor of the state dict, what a hub checkpoint holds instead."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, revert_weight_conversion

    # The architecture's own names apply, however this one was loaded. Left to itself,
    # transformers would walk the whole model to find them for each tensor.
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    plain = copy.copy(model)
    plain._weight_conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    return lambda key, tensor: revert_weight_conversion(plain, {key: tensor})
