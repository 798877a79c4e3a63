"""Opening a model, float or quantized, by hub name or folder."""

import warnings
from pathlib import Path
from typing import Any

import torch

from ..._compat.renaming import Renamer
from ..._compat.transformers import unpacked
from ..._utils.extras import require
from ..files.hub import download
from ..files.model_files import ADAPTER_CONFIG
from ..files.scratch import recover
from ..files.shards import Shards
from .configs import blaming, cause_of, check_json, load_config, load_generation_config
from .empty import BUILDING, empty_model, model_class
from .methods import Method, foreign_method_error, method_of, needs_bfloat16, open_shards
from .tokenizer import load_tokenizer
from .unplaced import check_placed, whole_name
from .values import check_kinds, check_values

__all__ = [
    "check_folder",
    "find_folder",
    "load_config",
    "load_pretrained",
    "load_tokenizer",
    "model_class",
    "open_empty",
    "open_float",
    "stored_dtype",
]


def find_folder(name: str) -> Path:
    """The local folder of a model, downloaded first if `name` is a hub name."""
    if not name.strip():
        raise FileNotFoundError("The model's name is empty; give a folder or a hub name.")
    folder = Path(name)
    if not folder.exists():
        if name.count("/") > 1 or name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"The folder {name} does not exist.")
        folder = download(name)
    recover(folder)
    if (folder / "config.json").is_file():
        return folder
    if folder.is_file():
        raise FileNotFoundError(f"{name} is a file; name the folder that holds config.json.")
    if (folder / ADAPTER_CONFIG).exists():
        raise FileNotFoundError(
            f"{name} holds an adapter but no config.json; load it onto its base model in Python, "
            "call merge_adapter_ and save the result."
        )
    raise FileNotFoundError(f"{name} is not a model folder, since it has no config.json.")


def open_empty(folder: Path, config: Any, dtype: torch.dtype | None = None) -> Any:
    """The float model that the folder's `config` describes, without its weights."""
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    with blaming(folder / "config.json"):
        return empty_model(config, dtype)


def open_float(folder: Path, dtype: torch.dtype | None = None) -> Any:
    """`open_empty` for a float folder, in its saved dtype by default."""
    config = load_config(folder)
    return open_empty(folder, config, dtype or stored_dtype(config, open_shards(folder)))


def stored_dtype(config: Any, shards: Shards) -> torch.dtype:
    """What `dtype="auto"` means: the config's, or else that of the first float tensor."""
    dtypes = (shards.read(name).dtype for name in shards.files if name not in shards.integers)
    return config.dtype or next((each for each in dtypes if each.itemsize > 1), torch.float32)


def check_folder(folder: Path, shards: Shards, empty: Any) -> None:
    """What the names and dtypes in the files can tell, before any tensor is read."""
    check_placed(empty, shards.files, folder)
    whole = [name for name in shards.files if name == whole_name(name)]
    if len(whole) < len(shards.files) and method_of(folder) is Method.FLOAT:
        raise ValueError(
            f"{folder} holds quantized weights, but its config.json has no quantization_config; "
            "restore the config.json that was saved with them."
        )
    check_kinds(shards, Renamer(empty).keys(whole), empty)


def load_pretrained(folder: Path, dtype: torch.dtype | None = None) -> Any:
    """The whole model on the CPU, in its saved dtype by default. No weight is left at random."""
    config, method, shards = load_config(folder), method_of(folder), open_shards(folder)
    for index in folder.glob("*model.*.index.json"):
        check_json(index)
    generation_config = load_generation_config(folder)
    if method is Method.FOREIGN:
        if dtype not in (None, torch.bfloat16) and needs_bfloat16(folder):
            warnings.warn(
                f"{folder} runs in bfloat16, the only dtype that the compressed-tensors library "
                "unpacks MXFP4 into.",
                stacklevel=2,
            )
            dtype = torch.bfloat16
        try:
            return unpacked(_from_pretrained(folder, dtype or "auto"))
        except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
            raise foreign_method_error(folder, cause_of(error)) from error
    empty = open_empty(folder, config, dtype or stored_dtype(config, shards))
    if method is Method.MXFP4:
        options = require("transformers", "transformers").Mxfp4Config(dequantize=True)
        return _from_pretrained(folder, dtype or "auto", quantization_config=options)
    check_folder(folder, shards, empty)
    if method is not Method.FP8:
        return _from_pretrained(folder, dtype or "auto")
    # transformers' own FP8 reader refuses or misreads a matrix whose last block is cut short.
    keys, state = Renamer(empty).keys(shards.files), empty.state_dict()
    tensors = {n: shards.read(n).to(state[key].dtype) for n, key in keys.items() if key in state}
    model = _from_pretrained(folder, empty.config.dtype, config=config, state_dict=tensors)
    model.config.name_or_path = model.name_or_path = str(folder)
    if generation_config is not None:
        model.generation_config = generation_config
    return model


def _from_pretrained(folder: Path, dtype: torch.dtype | str, **options: Any) -> Any:
    with BUILDING:
        model, report = model_class(load_config(folder)).from_pretrained(
            None if "state_dict" in options else folder,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    if report["missing_keys"]:
        raise ValueError(
            f"{folder} lacks {min(report['missing_keys'])}, which its config.json calls for; "
            "restore the config.json that was saved with these weights, or copy the folder again."
        )
    if mismatched := [name for name, *_ in report["mismatched_keys"]]:
        raise ValueError(
            f"The shape of {min(mismatched)} in {folder} disagrees with config.json; "
            "restore the config.json that was saved with these weights."
        )
    for key, tensor in model.state_dict(keep_vars=True).items():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.itemsize > 1:
            check_values(key, tensor, folder)
    return model
