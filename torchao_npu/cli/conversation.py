"""The turns of a chat, and the key-value cache that is kept between them."""

from collections.abc import Callable
from typing import Any

import torch

from ..calibration.data.tokens import chat_ids
from ..decoder.decoding import cache_arguments
from ..graph.caches import cache_keyword, context_length


class ContextFullError(ValueError):
    """The conversation leaves no room for an answer."""


class Conversation:
    """Each turn runs the model only on the tokens that its cache does not hold yet."""

    def __init__(
        self, model: Any, tokenizer: Any, opening: list[dict[str, str]], kv_bits: int | None
    ) -> None:
        self.model, self.tokenizer, self.kv_bits = model, tokenizer, kv_bits
        self.messages, self.context = list(opening), context_length(model.config)
        self.length = 0  # in tokens, with the last answer
        self._cache: Any = None
        self._cached_ids: list[int] = []

    def answer(
        self, text: str, max_new_tokens: int, should_stop: Callable[[], bool], **options: Any
    ) -> list[int]:
        """The answer's ids. After an error, the conversation is as it was before this turn."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = chat_ids(self.tokenizer, messages, add_generation_prompt=True)
        if len(prompt) >= self.context:
            raise ContextFullError
        inputs = torch.tensor([prompt], device=self.model.device)

        def stop(*_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([should_stop()], device=inputs.device)

        with torch.inference_mode():
            options |= cache_arguments(self.model, self._take_cache(prompt))
            output = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(max_new_tokens, self.context - len(prompt)),
                num_beams=1,  # beams cannot be streamed
                stopping_criteria=[stop],
                return_dict_in_generate=True,
                **options,
            )
        ids = output.sequences[0].tolist()
        # The model has not read its own last token.
        self._cached_ids = ids[:-1]
        self._cache = getattr(output, cache_keyword(self.model), None)
        said = self.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
        self.messages, self.length = [*messages, {"role": "assistant", "content": said}], len(ids)
        return ids[len(prompt) :]

    def _take_cache(self, prompt: list[int]) -> Any:
        """A cache that holds a start of `prompt`, or None for the model's own empty one."""
        from transformers import DynamicCache

        from ..kv_cache import KVCache

        # A turn that fails halfway leaves some layers longer than others, so it is not kept.
        cache, self._cache = self._cache, None
        held = len(self._cached_ids)
        if type(cache) in (DynamicCache, KVCache) and cache.get_seq_length() == held:
            # A template may rewrite earlier turns, and an answer may tokenize in another way.
            shared = _common_start(self._cached_ids, prompt[:-1])
            if shared == held:
                return cache
            if shared and getattr(cache, "is_croppable", True) and not any(cache.is_sliding):
                cache.crop(shared - held)
                return cache
        return KVCache(self.model.config, self.kv_bits) if self.kv_bits else None


def _common_start(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
