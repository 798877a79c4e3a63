"""One forward pass through native blocks: their caches, their angles, and the calls."""

import os
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import FLOAT_DTYPES
from ..graph.decoder_spec import AttentionSpec, RotarySpec
from ..kernels.cpu import library
from ..kernels.cpu.addresses import DTYPE_CODES, checked
from ..kv_cache import GrowingLayer
from ..kv_cache.cache import UNEQUAL_LAYERS
from ..kv_cache.storage import TILE, Storage, rotations
from .binding import NativeBlock

# Tokens that go through a block together. Their activations then stay in the processor's cache.
_CHUNK_TOKENS = 256
_SHORTEST_CHUNK = 16  # tokens of each sequence
# Multiplications in one call, which is some tenths of a second. Ctrl-C is seen between calls.
_CALL_PRODUCTS = 4e10
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_FLOAT32 = (torch.float32,)

Angles = dict[RotarySpec, tuple[Tensor, Tensor]]


class Step(NamedTuple):
    """A native block, with its cache."""

    block: NativeBlock
    attention: AttentionSpec
    layer: GrowingLayer | None  # None if the pass keeps no cache


class NativePass:
    """Its caches count the new tokens only after `commit`, so an interruption leaves them whole.

    Args:
        like: the hidden states (batch, tokens, width).
        past: how many tokens the caches hold.
        mask: bool (batch, at least past + tokens), false for padding; or None.
        angles: the cosines and sines (batch or 1, tokens, channels that turn) of each RoPE.
    """

    def __init__(self, like: Tensor, past: int, mask: Tensor | None, angles: Angles) -> None:
        self.batch, self.tokens, self.width = like.shape
        self.dtype, self.past = like.dtype, past
        self.mask = None
        if mask is not None:
            shape = self.batch, max(mask.shape[1], past + self.tokens)
            self.mask = checked("attention_mask", mask, shape, (torch.bool,))
        self.angles = {rotary: self._checked_angles(*pair) for rotary, pair in angles.items()}
        self._filled: list[Storage] = []
        self._memory: list[object] = []  # what a call points to

    def run(self, hidden: Tensor, steps: Sequence[Step]) -> Tensor:
        """The hidden states after these blocks. `hidden` is not changed."""
        if hidden.shape != (self.batch, self.tokens, self.width) or not hidden.is_cpu:
            raise ValueError(f"A block gave hidden states of shape {tuple(hidden.shape)}.")
        if torch.is_grad_enabled() and hidden.requires_grad:
            raise RuntimeError("Native blocks give no gradients; call unfuse_blocks_(model).")
        attention, products = steps[0].attention, max(step.block.products for step in steps)
        # Attention multiplies floats, at about half the rate.
        products += 4 * attention.heads * attention.head_dim * (self.past + self.tokens)
        # Whole tiles where time allows, so that a quantized cache is centred as in one long pass.
        length = max(_CHUNK_TOKENS // self.batch // TILE, 1) * TILE
        length = min(length, max(int(_CALL_PRODUCTS / products / self.batch), _SHORTEST_CHUNK))

        pieces = hidden.split(length, 1) if self.tokens > length else [hidden]
        options = {"copy": True, "memory_format": torch.contiguous_format}
        chunks = [piece.to(torch.float32, **options) for piece in pieces]  # type: ignore[call-overload]
        # With several chunks, a block meets them all while its weights are in the cache.
        together = max(int(_CALL_PRODUCTS / products / self.batch / self.tokens), 1)
        together = together if len(chunks) == 1 else 1
        for first in range(0, len(steps), together):
            self._run_blocks(chunks, steps[first : first + together])
        return (chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)).to(self.dtype)

    def commit(self) -> None:
        for storage in self._filled:
            storage.length, storage.tracked = storage.length + self.tokens, None

    def _run_blocks(self, chunks: list[Tensor], steps: Sequence[Step]) -> None:
        self._memory.clear()
        blocks = b"".join([step.block.struct for step in steps])
        caches = [self._cache_fields(step) for step in steps]
        mask = (0, 0) if self.mask is None else (self.mask.data_ptr(), self.mask.shape[1])
        done = 0
        for chunk in chunks:
            states = array("q")
            for step, (fields, length, dropped) in zip(steps, caches, strict=True):
                states.extend((*fields, length + done, dropped, *self._rotary_fields(step, done)))
            sequences = chunk.data_ptr(), self.batch, chunk.shape[1], *mask
            machine = library.active_isa, torch.get_num_threads()
            library.native.run_blocks(*machine, *sequences, blocks, states.tobytes())
            done += chunk.shape[1]

    def _cache_fields(self, step: Step) -> tuple[tuple[int, ...], int, int]:
        """A `Cache` of csrc/decoder.h: its fixed fields, its length, and what it has dropped."""
        layer, attention = step.layer or GrowingLayer(), step.attention
        form = self.batch, attention.kv_heads, attention.head_dim
        if layer.key_storage is None:
            empty = torch.empty(*form[:2], 0, form[2], dtype=self.dtype, device="cpu")
            layer.lazy_initialization(empty, empty)
        keys, values = layer.make_room(form, self.tokens)
        if keys.capacity != values.capacity:  # one of them was assigned
            keys.reserve(self.tokens)
            values.reserve(self.tokens)
        if layer.dropped + keys.length != self.past:
            raise ValueError(UNEQUAL_LAYERS)
        is_alike = values.form == form and keys.dtype is values.dtype and keys.dtype in FLOAT_DTYPES
        if not (is_alike and keys.data.is_cpu and values.data.is_cpu):
            raise ValueError(
                f"The cache holds {keys.dtype} keys on {keys.data.device} and {values.dtype} "
                f"values {values.form}, which do not fit this model; start a new cache."
            )
        parts = *keys.parts(), *values.parts()
        parts += (rotations(form[2], keys.data.device) if keys.bits else None,)  # type: ignore[assignment]
        self._memory.append(parts)
        if step.layer is not None:
            self._filled += keys, values
        addresses = [0 if part is None else part.data_ptr() for part in parts]
        fields = *addresses, keys.bits or 0, DTYPE_CODES[keys.dtype], keys.capacity
        return fields, keys.length, layer.dropped

    def _rotary_fields(self, step: Step, first_token: int) -> tuple[int, int, int, int]:
        """A `Rotary` of csrc/decoder.h."""
        if step.attention.rotary is None:
            return 0, 0, 0, 0
        cos, sin, width, batch_stride, _ = self.angles[step.attention.rotary]
        if width > step.attention.head_dim:
            raise ValueError(f"RoPE turns {width} channels of a head of {step.attention.head_dim}.")
        offset = 4 * first_token * width
        return cos + offset, sin + offset, width, batch_stride

    def _checked_angles(self, cos: Tensor, sin: Tensor) -> tuple[int, int, int, int, object]:
        """Two addresses, the width, the stride between sequences, and the memory."""
        rows, width = self.batch if len(cos) > 1 else 1, cos.shape[-1]
        shape = rows, self.tokens, width + width % 2
        cos = checked("RoPE's cosines", cos.float(), shape, _FLOAT32)
        sin = checked("RoPE's sines", sin.float(), shape, _FLOAT32)
        batch_stride = self.tokens * width if rows > 1 else 0
        return cos.data_ptr(), sin.data_ptr(), width, batch_stride, (cos, sin)


def check_memory(
    shape: Sequence[int],
    dtype: torch.dtype,
    past: int,
    attentions: Iterable[AttentionSpec],
    layers: Sequence[Any],
) -> None:
    """The system would grant the memory, and kill the process hours later."""
    batch, tokens = shape
    sizes = []
    for attention, layer in zip(attentions, layers, strict=True):
        bits = (layer and layer.bits) or 8 * dtype.itemsize
        slots = tokens + min(past, attention.window or past)
        sizes.append(batch * slots * 2 * attention.kv_heads * attention.head_dim * bits // 8)
    needed = max(sizes) if layers[0] is None else sum(sizes)
    if needed > _MEMORY_BYTES:
        is_smallest = layers[0] is not None and layers[0].bits == 4
        alternative = "" if is_smallest else ", or KVCache(model.config, bits=4)"
        raise MemoryError(
            f"The keys and values of {batch} x {past + tokens} tokens take {needed / 1e9:.1f} GB, "
            f"and this machine has {_MEMORY_BYTES / 1e9:.1f} GB; use fewer tokens{alternative}."
        )
