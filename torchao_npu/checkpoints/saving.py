"""Saving a quantized transformers model so that `from_pretrained` reads it."""

import copy
import json
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, distributed
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import FqnToConfig

from ..config import config_of
from ..devices import has_several_ranks
from ..layers import slots
from ..nn.norm import FusedNorm, RMSNorm
from ..tensor import AffineQuantizedTensor
from .exporting import check_loaded_whole, check_transformers_model
from .staging import staged_folder


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a transformers model, and a tokenizer if given, into `folder`.

    After `import torchao_npu`, `AutoModelForCausalLM.from_pretrained(folder)` reads it back.
    A folder that already holds a model is refused unless `overwrite` is set.
    Under torch.distributed only rank 0 writes, as in transformers.
    """
    check_transformers_model(model, "save_pretrained")
    check_loaded_whole({slot.key: slot.weight for slot in slots(model)}, "save")
    for name, module in model.named_modules():
        own = module.unfused() if isinstance(module, FusedNorm) else module
        if isinstance(own, RMSNorm) and own.bias is not None:
            raise ValueError(
                f"{name} has a bias, which from_pretrained would drop; use export_ascend."
            )
    if has_several_ranks() and distributed.get_rank():
        warnings.warn("Only rank 0 saves a model, so this rank writes nothing.", stacklevel=2)
        return
    with staged_folder(folder, overwrite) as staging, _marked_as_quantized(model):
        # transformers cannot undo its loading conversions for quantized tensors.
        model.save_pretrained(staging, save_original_format=False, max_shard_size=max_shard_size)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)


@contextmanager
def _marked_as_quantized(model: Any) -> Iterator[None]:
    """For the time of a save, make the model look as if transformers had quantized it."""
    from transformers import TorchAoConfig
    from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

    weights = {slot.name: slot.weight for slot in slots(model)}
    configs = OrderedDict(
        (name, config_of(weight))
        for name, weight in weights.items()
        if isinstance(weight, AffineQuantizedTensor)
    )
    if not configs:
        yield
        return
    distinct = set(configs.values())
    original = model.config, getattr(model, "hf_quantizer", None)
    config = copy.deepcopy(model.config)
    config.quantization_config = TorchAoConfig(
        distinct.pop() if len(distinct) == 1 else FqnToConfig(configs),
        modules_to_not_convert=[name for name in weights if name not in configs],
    )
    if isinstance(getattr(model.get_output_embeddings(), "weight", None), AffineQuantizedTensor):
        # Or a later tie_weights() would put the float embedding back in the head's place.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    quantizer: Any = TorchAoHfQuantizer(config.quantization_config)
    quantizer.get_state_dict_and_metadata = _flattened
    model.config, model.hf_quantizer = config, quantizer
    try:
        yield
    finally:
        model.config, model.hf_quantizer = original
        if model.hf_quantizer is None:
            del model.hf_quantizer


def _flattened(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What torchao makes of the state dict, without its second copy of all the codes."""
    state, storages = model.state_dict(), set()
    tensors, metadata = dict[str, Tensor](), dict[str, str]()
    for name, tensor in state.items():
        quantized = isinstance(tensor, AffineQuantizedTensor)
        storage = (tensor.qdata if quantized else tensor).untyped_storage().data_ptr()
        # transformers saves only one of the tensors that share memory, and loading restores the
        # others only if the config ties them.
        if storage in storages and not quantized and not _ties_weights(model.config):
            tensor = tensor.clone()
        parts, description = flatten_tensor_state_dict({name: tensor})
        if quantized and storage not in storages:
            parts |= {key: tensor.qdata for key in parts if key.endswith("_qdata")}
        storages.add(storage)
        tensors |= parts
        metadata |= description
    # torchao cannot read a name without a dot, and transformers loads such a tensor by itself.
    return tensors, metadata | {"tensor_names": json.dumps([name for name in state if "." in name])}


def _ties_weights(config: Any) -> bool:
    return any(getattr(c, "tie_word_embeddings", False) for c in (config, config.get_text_config()))
