"""Turning a user's text file into windows of tokens."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_CHUNK = 1 << 16
# The last tokens of a text that is cut short may differ from those of the whole text.
_SPARE_TOKENS = 64


def read_windows(path: Path, tokenizer: Any, window: int, count: int | None = None) -> Tensor:
    """Up to `count` consecutive windows (n, window) from the start of the text.

    The file is plain UTF-8 text or, by its suffix, JSON Lines with a "text" field. Only as much
    is read as is needed. A text shorter than one window gives one short window.
    """
    text, ids, tokenized = "", None, 0
    with closing(_pieces(path)) as pieces:
        for piece in pieces:
            text += piece
            # Doubling keeps the total tokenizing time linear in the text that is used.
            if count is not None and len(text) >= max(2 * tokenized, window * count):
                start, tokenized = _tokenize(tokenizer, text), len(text)
                if len(start) >= window * count + _SPARE_TOKENS:
                    ids = start
                    break
    ids = _tokenize(tokenizer, text) if ids is None else ids
    if len(ids) < 2 or not text.strip():
        raise ValueError(f"{path} holds too little text; give at least a few sentences.")
    window = min(window, len(ids))
    return torch.tensor(ids[: len(ids) // window * window]).view(-1, window)[:count]


def _tokenize(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, verbose=False)["input_ids"]


def _pieces(path: Path) -> Generator[str, None, None]:
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"The text file {path} does not exist.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in _JSON_LINES:
                yield from _records(file, path)
                return
            for piece in iter(lambda: file.read(_CHUNK), ""):
                if "\0" in piece:
                    raise UnicodeError
                yield piece
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def _records(file: TextIO, path: Path) -> Iterator[str]:
    separator = ""
    for number, line in enumerate(file, start=1):
        if "\0" in line:
            raise UnicodeError
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number} of {path} is not valid JSON ({error.msg}); "
                "write one object on each line."
            ) from None
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise ValueError(f'Line {number} of {path} needs a "text" field that holds a string.')
        if _HALF_CHARACTER.search(record["text"]):
            raise ValueError(
                f"Line {number} of {path} holds half a \\u surrogate pair; complete or remove it."
            )
        yield separator + record["text"]
        separator = "\n\n"
