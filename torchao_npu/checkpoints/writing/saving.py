"""Saving a quantized transformers model so that `from_pretrained` reads it."""

import copy
import os
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

from torch import Tensor, distributed
from torchao.quantization import FqnToConfig

from ..._compat.transformers import forget_adapters
from ..._utils.devices import has_several_ranks
from ...layers import slots
from ...nn.norm import norms_with_added_bias
from ...passes.rescaling import unscaled_weights
from ...passes.ties import must_untie
from ...tensor import AffineQuantizedTensor
from ..files.staging import destination_for
from .config_names import with_package
from .flattening import flattened
from .model_card import model_card
from .origin import check_not_origin, tensors_to_carry
from .sentence_models import encoders_of, is_sentence_model, write_sentence_model
from .writable import check_loaded_whole, check_transformers_model, warn_of_additions


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a transformers model, quantized or not, so that `from_pretrained` reads it back.

    Reading it needs only `import torchao_npu`. A quantized model gets a card in README.md, unless
    the folder has a README of your own. Other files of the model's source are not copied.
    Under torch.distributed only rank 0 writes, as in transformers.

    Args:
        model: a transformers model that is loaded whole, or a `SentenceTransformer`. It is left
            unchanged.
        folder: the folder to write. After an error it is as it was.
        tokenizer: a tokenizer or a processor to save beside the model.
        overwrite: replace the model that `folder` holds. Other files stay.
        max_shard_size: the most in one file, in bytes or as transformers spells it.

    Example:
        >>> save_pretrained(model, "smollm2-w4a4", tokenizer=tokenizer)
        >>> again = AutoModelForCausalLM.from_pretrained("smollm2-w4a4")
    """
    embeds_sentences = is_sentence_model(model)
    parts = encoders_of(model) if embeds_sentences else [model]
    for part in parts:
        _check_writable(part)
    if has_several_ranks() and distributed.get_rank():
        warnings.warn("Only rank 0 saves a model, so this rank writes nothing.", stacklevel=2)
        return
    stand_ins = {}
    for part in parts:
        check_not_origin(part, folder, "torchao" if _quantized_weights(part) else None)
        warn_of_additions(part)
        carried = dict(tensors_to_carry(part, folder)) | unscaled_weights(part)
        stand_ins[part] = _stand_in(part, carried)

    def write(part: Any, path: Path) -> None:
        # transformers cannot undo its loading conversions for quantized tensors.
        options = {"save_original_format": False, "max_shard_size": max_shard_size}
        stand_ins[part].save_pretrained(path, **options)

    with destination_for(folder, overwrite) as out, out.staged() as staging:
        if embeds_sentences:
            write_sentence_model(model, staging, write)
        else:
            write(model, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        if parts:
            out.card = model_card(
                parts[0], staging, out.source, out.calibration_data, embeds_sentences
            )


def _check_writable(model: Any) -> None:
    check_transformers_model(model, "save_pretrained")
    check_loaded_whole({slot.key: slot.weight for slot in slots(model, embeddings=True)}, "save")
    for name, _ in norms_with_added_bias(model):
        raise ValueError(f"{name} has a bias, which from_pretrained would drop; use export_ascend.")


def _stand_in(model: Any, carried: dict[str, Tensor]) -> Any:
    """The model's own layers under a config of their own, as if transformers had quantized them.

    The model itself stays as it is, since another thread may be using it.
    """
    from transformers import TorchAoConfig
    from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

    stand_in = copy.copy(model)
    config = stand_in.config = copy.deepcopy(model.config)
    forget_adapters(stand_in)
    if must_untie(model):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    configs = OrderedDict((name, w.made_by()) for name, w in _quantized_weights(model).items())
    if not configs:
        stand_in.state_dict = lambda: model.state_dict() | carried
        return stand_in
    distinct = set(configs.values())
    options = TorchAoConfig(
        distinct.pop() if len(distinct) == 1 else FqnToConfig(configs),
        modules_to_not_convert=[slot.name for slot in slots(model) if slot.name not in configs],
    )
    config.quantization_config = with_package(options.to_dict())
    quantizer: Any = TorchAoHfQuantizer(options)
    quantizer.get_state_dict_and_metadata = lambda _: flattened(model, config, carried)
    stand_in.hf_quantizer = quantizer
    return stand_in


def _quantized_weights(model: Any) -> dict[str, AffineQuantizedTensor]:
    weights = {slot.name: slot.weight for slot in slots(model, embeddings=True)}
    return {name: w for name, w in weights.items() if isinstance(w, AffineQuantizedTensor)}
