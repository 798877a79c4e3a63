"""Writing a model folder so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.index.json", "quant_model_*.json")
# Left over from another model, these would change what the new one says.
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.*",
)


def check_destination(folder: Path, overwrite: bool) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file; choose another folder to save into.")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} is not writable; choose another folder to save into.")
    if not overwrite and _matching(folder, _WEIGHT_FILES):
        raise FileExistsError(
            f"{folder} already holds a model; choose another folder, or pass overwrite=True."
        )


@contextmanager
def staged_folder(folder: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` once the block has succeeded.

    With `overwrite`, they replace the model that was there. Unrelated files are kept.
    """
    folder = Path(folder).resolve()
    check_destination(folder, overwrite)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Scratch space must be on the folder's file system, where a move cannot stop halfway.
    beside = not os.path.ismount(folder) and os.access(folder.parent, os.W_OK)
    with tempfile.TemporaryDirectory(
        prefix=f".{folder.name}-partial-", dir=folder.parent if beside else folder
    ) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        for path in new.glob("*.safetensors"):  # written as private, whatever the umask says
            path.chmod(new.stat().st_mode & 0o666)
        if folder.exists():
            old.mkdir()
            _swap_files(folder, new, old)
        else:
            new.rename(folder)


def _swap_files(folder: Path, new: Path, old: Path) -> None:
    incoming = sorted(new.iterdir())
    outgoing = _matching(folder, _WEIGHT_FILES) | {folder / path.name for path in incoming}
    if _matching(new, _TOKENIZER_FILES):
        outgoing |= _matching(folder, _TOKENIZER_FILES)
    moves = [(path, old / path.name) for path in outgoing if os.path.lexists(path)]
    moves += [(path, folder / path.name) for path in incoming]
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(_move_back, source, target)
            shutil.move(source, target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        shutil.move(target, source)


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
