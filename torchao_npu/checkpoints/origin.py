"""What a writer owes to the folder that its model was read from."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from .model_files import ASCEND_DESCRIPTION, weight_files
from .shards import Shards, read_json
from .staging import Destination, is_same_model
from .unplaced import carried_tensors


def check_not_origin(model: Any, folder: str | os.PathLike[str], written: str | None) -> None:
    """A model may be saved back in the format that it was read in, but no other may replace that.

    `written` is "ascend", a `quant_method`, or None for a float model.
    """
    real = Path(os.path.realpath(folder))
    if _was_read_from(model, real) and _format_of(real) != written:
        raise FileExistsError(
            f"{Path(folder)} holds the original that this model was read from; "
            "choose another folder."
        )


def tensors_to_carry(model: Any, folder: str | os.PathLike[str]) -> Iterator[tuple[str, Tensor]]:
    """The tensors that the class lacks, such as `mtp.*`, under their stored names.

    They come from a command's source, or from the very folder that the model is saved back into.
    """
    if isinstance(folder, Destination):
        source = folder.source
    else:
        real = Path(os.path.realpath(folder))
        is_same_class = model.config.architectures == [type(model).__name__]
        source = real if is_same_class and _was_read_from(model, real) else None
    if source is not None:
        shards = Shards(source)
        for name in carried_tensors(model, source):
            yield name, shards.read(name)


def _was_read_from(model: Any, folder: Path) -> bool:
    name = str(model.name_or_path or "")
    if not name or not weight_files(folder) or not (folder / "config.json").exists():
        return False
    in_the_hub_cache = folder.parts[-3:-1] == (f"models--{name.replace('/', '--')}", "snapshots")
    return in_the_hub_cache or is_same_model(folder, Path(name))


def _format_of(folder: Path) -> str | None:
    if (folder / ASCEND_DESCRIPTION).exists():
        return "ascend"
    return (read_json(folder / "config.json").get("quantization_config") or {}).get("quant_method")
