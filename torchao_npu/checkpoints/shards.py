"""Reading single tensors from a folder's safetensors files, and its JSON files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from ..extras import require


class Shards:
    """The tensors of `<stem>.safetensors`, or of the shards that its index lists."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        for path in _shard_paths(folder, stem):
            with _opened(path) as shard:
                self.metadata |= shard.metadata() or {}
                for name in shard.keys():  # noqa: SIM118  (it is not a dict)
                    self.files[name] = path
                    self.shapes[name] = tuple(shard.get_slice(name).get_shape())

    def read(self, name: str) -> Tensor:
        """A copy of one tensor. The file is closed again, so none of it stays mapped."""
        if name not in self.files:
            raise ValueError(f"The checkpoint lacks the tensor {name}; copy the folder again.")
        with _opened(self.files[name]) as shard:
            return shard.get_tensor(name).clone()


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); copy it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; copy it again.")
    return content


def _shard_paths(folder: Path, stem: str) -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        return []
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map; copy it again.")
    names = sorted({str(name) for name in weight_map.values()})
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{index} names the shard {name!r}, which is outside its folder.")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"The shard {folder / name} is missing; copy the folder again.")
    return [folder / name for name in names]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors", "transformers")
    try:
        with safetensors.safe_open(path, framework="pt") as shard:
            yield shard
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); copy it again.") from None
