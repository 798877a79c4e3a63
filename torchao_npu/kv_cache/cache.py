"""`KVCache`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .layer import GrowingLayer

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
UNEQUAL_LAYERS = "The cache's layers hold unequally many tokens; start a new cache."
# By the id of each cache that a pass is writing to. A lock on the cache could not be copied.
_WRITERS: dict[int, object] = {}


class KVCache(Cache):
    """A transformers `Cache` that holds keys and values at 8 or 4 bits, and grows in place.

    Each head is rotated before it is rounded, and has a scale for each token. A fused model on a
    CPU reads the codes directly. Any other model gets them decoded, one block at a time.

    Args:
        config: the config of the decoder-only model that will fill it.
        bits: 8, 4, or None to keep the model's floats.

    Attributes:
        nbytes: the memory that it holds, with the room that it has kept for more tokens.

    Example:
        >>> cache = KVCache(model.config, bits=8)
        >>> model.generate(ids, past_key_values=cache)
    """

    def __init__(self, config: Any, bits: int | None = 8) -> None:
        if bits is not None and (type(bits) is not int or bits not in (8, 4)):
            raise ValueError(f"bits must be 8, 4 or None, not {bits!r}.")
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"KVCache takes model.config, not a {type(config).__name__}.")
        if config.is_encoder_decoder:
            raise ValueError(
                f"{config.model_type} is an encoder-decoder model; KVCache serves decoders alone."
            )
        layers = DynamicCache(config=config).layers
        if others := {type(each).__name__ for each in layers if type(each) not in _PLAIN_LAYERS}:
            raise ValueError(
                f"{config.model_type} keeps a {min(others)}, which is not keys and values alone; "
                "use the model's own cache."
            )
        super().__init__(layers=[GrowingLayer(bits, window) for window in windows_of(config)])
        self.bits = bits

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx >= len(self.layers):
            raise _of_another_model(len(self.layers), "more")
        # A pass reaches the layers in order, so only an interrupted one leaves some behind.
        length = self.layers[layer_idx].get_seq_length() + key_states.shape[2]
        if length < self.layers[0].get_seq_length():
            raise ValueError(UNEQUAL_LAYERS)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    __iter__ = DynamicCache.__iter__

    def __repr__(self) -> str:
        return f"KVCache(bits={self.bits}, tokens={self.get_seq_length()}, nbytes={self.nbytes})"


def windows_of(config: Any) -> list[int | None]:
    """The sliding window of each layer in the cache that transformers makes for this config."""
    return [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]


def carries_gradients(cache: Any) -> bool:
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, GrowingLayer):
            storages = filter(None, (layer.key_storage, layer.value_storage))
            states = [storage.tracked for storage in storages]
        else:
            states = [getattr(layer, "keys", None), getattr(layer, "values", None)]
        if any(each is not None and each.requires_grad for each in states):
            return True
    return False


@contextmanager
def writing_to(cache: Any) -> Iterator[None]:
    """Refuses a second thread, which would write to the same slots."""
    token = object()
    if cache is not None and _WRITERS.setdefault(id(cache), token) is not token:
        raise RuntimeError("Another thread is using this cache; give each thread its own.")
    try:
        yield
    finally:
        _WRITERS.pop(id(cache), None)


def can_grow(cache: Any) -> bool:
    """False for a kind of cache that must keep its own layers."""
    if type(cache) not in (KVCache, DynamicCache) or cache.offloading:
        return False
    return set(map(type, cache.layers)) <= {GrowingLayer, *_PLAIN_LAYERS}


def growing_layers(cache: Any, count: int) -> list[GrowingLayer]:
    """The layers for `count` blocks, of a cache that `can_grow`.

    A `DynamicCache`, which `generate` makes by default, has its layers exchanged for ours.
    """
    layers = cache.layers
    if not layers:
        layers += [GrowingLayer() for _ in range(count)]
    if len(layers) != count:
        raise _of_another_model(len(layers), count)
    if set(map(type, layers)) != {GrowingLayer}:
        layers[:] = [
            layer if type(layer) is GrowingLayer else GrowingLayer.continuing(layer)
            for layer in layers
        ]
    return layers


def _of_another_model(layers: int, blocks: object) -> ValueError:
    return ValueError(
        f"The cache has {layers} layers, and the model {blocks}; make it from this model's config."
    )
