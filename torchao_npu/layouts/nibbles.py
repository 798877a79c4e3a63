"""Eight 4-bit values to an int32 word, lowest nibble first."""

import torch
from torch import Tensor


def pack_nibbles(values: Tensor) -> Tensor:
    """int8 (..., 8n) to int32 (..., n). Only the low four bits of each value are kept."""
    pairs = (values[..., 0::2] & 15) | (values[..., 1::2] << 4)
    return pairs.contiguous().view(torch.int32)


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 (..., n) to int8 (..., 8n), reading each nibble as two's complement."""
    pairs = words.flatten().contiguous().view(torch.int8)
    values = torch.stack(((pairs << 4) >> 4, pairs >> 4), dim=-1)
    return values.view(*words.shape[:-1], 8 * words.shape[-1])
