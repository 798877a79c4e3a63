"""What takes the place of a fused backbone's `forward`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from .._compat.modules import foreign_forward_hooks
from .._compat.torch import in_functorch_transform, is_being_traced
from ..formats import FLOAT_DTYPES
from ..graph.caches import cache_keyword
from ..graph.decoder_spec import DecoderSpec
from ..kernels.registry import forced_backend
from ..kv_cache import GrowingLayer, KVCache
from ..kv_cache.cache import UNEQUAL_LAYERS, carries_gradients, growing_layers, writing_to
from ..layers.families import FAMILIES
from ..tensor.ops.embedding import check_ids
from .binding import parts_of
from .inputs import (
    Inputs,
    are_causal,
    argument_obstacle,
    holds_packed_sequences,
    padding_mask,
    position_ids,
)
from .native_pass import Angles, NativePass, Step, check_memory
from .plan import Plan, fixed_options

_MEMORY_CHECK_TOKENS = 256  # between two checks, while decoding


class FusedForward:
    """Runs the native blocks in as few calls as it can, and any other block as before.

    A call that native blocks cannot serve goes to the backbone's own `forward`, whole.

    Attributes:
        last_obstacle: why the latest call did so, or None.
    """

    def __init__(self, spec: DecoderSpec) -> None:
        backbone: Any = spec.backbone
        self.spec, self.backbone = spec, backbone
        self.last_obstacle: str | None = None
        self._parts = [parts_of(block.module) for block in spec.blocks]
        # Attention's own mode decides whether it drops out.
        self._modes: list[Any] = [backbone, *(block.module.self_attn for block in spec.blocks)]
        self._options = fixed_options(backbone.config)
        self._argument_names = list(self.__signature__.parameters)
        self._cache_keyword = cache_keyword(backbone)
        self._rotaries = list(
            {each.attention.rotary for each in spec.blocks if each.attention.rotary}
        )
        has_experts = FAMILIES[spec.family].normalizes_routing is not None
        self._output_class = MoeModelOutputWithPast if has_experts else BaseModelOutputWithPast
        self._plan: Plan | None = None

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads it to learn which arguments a model takes."""
        return inspect.signature(type(self.backbone).forward.__get__(self.backbone))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}  # a copy has other addresses

    def plan(self) -> Plan:
        plan = self._plan
        if plan is None or not plan.watch.has_seen_no_change():
            self._plan = None  # so that memory which the model has left is freed
            self._plan = plan = Plan(self.spec, self._parts, self._options)
        return plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_being_traced() and len(args) < len(self._argument_names):
            output = self._try_natively(dict(zip(self._argument_names, args), **kwargs))  # noqa: B905
            if output is not None:
                return output
        return type(self.backbone).forward(self.backbone, *args, **kwargs)

    def _try_natively(self, arguments: dict[str, Any]) -> Any:
        """None if the backbone's own code has to run. Nothing has been changed then."""
        plan, inputs = self.plan(), Inputs.of(arguments)
        if isinstance(inputs.cache, KVCache):  # the backbone's own code would not check it
            self._check_cache(inputs.cache, arguments.get("use_cache"))
        self.last_obstacle = argument_obstacle(arguments, inputs) or self._obstacle(plan, inputs)
        if self.last_obstacle or not plan.has_native_blocks:
            return None
        if isinstance(inputs.mask, dict):
            if not self._has_causal_masks(inputs):
                self.last_obstacle = "its prepared masks held padding or an image"
                return None
            inputs = inputs._replace(mask=None)
        use_cache = arguments.get("use_cache")
        if inputs.cache is None and (plan.use_cache if use_cache is None else use_cache):
            inputs = inputs._replace(cache=DynamicCache(config=self.backbone.config))
        if holds_packed_sequences(inputs):
            self.last_obstacle = "its position_ids packed several sequences into one row"
            return None
        layers: Any = [None] * len(plan.blocks)
        if inputs.cache is not None:
            layers = growing_layers(inputs.cache, len(plan.blocks))
        with writing_to(inputs.cache):
            hidden = self.backbone.norm(self._run(plan, inputs, layers))
        output = self._output_class(last_hidden_state=hidden, **{self._cache_keyword: inputs.cache})
        return_dict = arguments.get("return_dict", plan.return_dict)
        return output.to_tuple() if return_dict is False else output

    def _obstacle(self, plan: Plan, inputs: Inputs) -> str | None:
        if any(module.training for module in self._modes):
            return "the model was in training mode; call model.eval()"
        if torch.is_grad_enabled() and self._may_need_gradients(plan, inputs):
            return "gradients were wanted; use torch.no_grad()"
        if in_functorch_transform():
            return "it ran under one of torch.func's transforms"
        if forced_backend.get() not in (None, "cpu"):
            return f"the {forced_backend.get()} back end was forced"
        return None

    def _may_need_gradients(self, plan: Plan, inputs: Inputs) -> bool:
        """A hook, on the embedding or in a block, can bring in any tensor."""
        table = self.backbone.embed_tokens
        if not plan.is_all_native or foreign_forward_hooks(table) or "forward" in vars(table):
            return True
        sources = table.parameters() if inputs.embeddings is None else [inputs.embeddings]
        tensors = *sources, *plan.parameters, *self.backbone.rotary_emb.parameters()
        return any(tensor.requires_grad for tensor in tensors) or carries_gradients(inputs.cache)

    def _has_causal_masks(self, inputs: Inputs) -> bool:
        tokens = inputs.sequences.shape[1]
        past = 0 if inputs.cache is None else int(inputs.cache.get_seq_length())
        window = getattr(self.backbone.config, "sliding_window", None)
        return are_causal(inputs.mask, window, past, tokens)  # type: ignore[arg-type]

    def _run(self, plan: Plan, inputs: Inputs, layers: list[Any]) -> Tensor:
        batch, tokens = inputs.sequences.shape[:2]
        past = 0 if layers[0] is None else layers[0].get_seq_length()
        self._check_windows(layers)
        if tokens > 1 or past % _MEMORY_CHECK_TOKENS == 0:
            attentions = (block.attention for block in self.spec.blocks)
            check_memory((batch, tokens), self.backbone.dtype, past, attentions, layers)
        hidden = self._embed(inputs)
        mask = padding_mask(inputs.mask, batch, past + tokens)
        positions = position_ids(inputs.positions, batch, past, tokens)
        angles = {rotary: rotary.cos_sin(hidden, positions) for rotary in self._rotaries}
        native = NativePass(hidden, past, mask, angles)
        with _undone_on_failure(layers, past):
            if plan.is_all_native:
                hidden = native.run(hidden, self._steps(plan, plan.runs[0], layers))
            else:
                inputs = inputs._replace(positions=positions)
                hidden = self._run_mixed(plan, inputs, layers, native, hidden, angles)
        native.commit()
        return hidden

    def _steps(self, plan: Plan, run: list[int], layers: list[Any]) -> list[Step]:
        blocks: list[Any] = plan.blocks
        return [Step(blocks[i], self.spec.blocks[i].attention, layers[i]) for i in run]

    def _run_mixed(
        self,
        plan: Plan,
        inputs: Inputs,
        layers: list[Any],
        native: NativePass,
        hidden: Tensor,
        angles: Angles,
    ) -> Tensor:
        masks = self._masks(inputs, hidden)
        # A block without RoPE still unpacks the angles that it is given.
        unused = next(iter(angles.values()), (None, None))
        for run in plan.runs:
            if plan.is_native(run[0]):
                hidden = native.run(hidden, self._steps(plan, run, layers))
                continue
            for block in (self.spec.blocks[index] for index in run):
                rotary = block.attention.rotary
                hidden = block.module(
                    hidden,
                    attention_mask=masks[block.attention.window],
                    position_embeddings=unused if rotary is None else angles[rotary],
                    position_ids=inputs.positions,
                    **{self._cache_keyword: inputs.cache},
                )
        return hidden

    def _embed(self, inputs: Inputs) -> Tensor:
        hidden, table = inputs.embeddings, self.backbone.embed_tokens
        if hidden is None:
            try:
                hidden = table(inputs.ids)
            except IndexError:
                check_ids(inputs.ids, len(table.weight))  # type: ignore[arg-type]
                raise
        if hidden.shape[-1] != self.spec.width or hidden.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"The embeddings must be float32, bfloat16 or float16 of width {self.spec.width}, "
                f"not {hidden.dtype} of width {hidden.shape[-1]}."
            )
        return hidden if self.spec.input_scale == 1 else hidden * self.spec.input_scale

    def _check_cache(self, cache: KVCache, use_cache: bool | None) -> None:
        if use_cache is False:
            raise ValueError(
                "With use_cache=False, generate would add each token to the KVCache again at "
                "every step; pass use_cache=True. The model's saved settings may have it off."
            )
        self._check_windows(cache.layers)

    def _check_windows(self, layers: list[GrowingLayer | None]) -> None:
        for layer, block in zip(layers, self.spec.blocks, strict=False):
            if layer is not None and layer.is_sliding:
                kept, seen = layer.sliding_window, block.attention.window
                if seen is None or seen > kept:  # type: ignore[operator]
                    raise ValueError(
                        f"The cache keeps {kept} tokens for {block.path}, which sees "
                        f"{seen or 'all'}; make it from this model's config."
                    )

    def _masks(self, inputs: Inputs, hidden: Tensor) -> dict[int | None, Any]:
        """For the blocks that run their own code, by window."""
        arguments = self.backbone.config, hidden, inputs.mask
        options = {"position_ids": inputs.positions, self._cache_keyword: inputs.cache}
        return {
            window: (create_sliding_window_causal_mask if window else create_causal_mask)(
                *arguments, **options
            )
            for window in {block.attention.window for block in self.spec.blocks}
        }


@contextmanager
def _undone_on_failure(layers: list[Any], past: int) -> Iterator[None]:
    """A block's own code adds to its cache at once, while native blocks do so at the end."""
    layers = [layer for layer in layers if layer is not None]
    if any(layer.get_seq_length() != past for layer in layers):
        raise ValueError(UNEQUAL_LAYERS)
    try:
        yield
    except BaseException:
        for layer in layers:
            if past:
                layer.crop(past - layer.get_seq_length())
            else:
                layer.reset()  # which frees it for another batch size
        raise
