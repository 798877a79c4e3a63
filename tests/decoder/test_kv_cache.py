"""`KVCache`: its rounding, its size, and that PyTorch and the C++ fill it alike."""

import copy

import pytest
import torch
from decoders import assert_agree, build, plain_and_fused, with_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error, tiny_model, token_ids
from transformers import AutoConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import torchao_npu as tn
from torchao_npu.kernels.cpu import library
from torchao_npu.kv_cache import GrowingLayer

pytestmark = pytest.mark.usefixtures("no_grad")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    window=st.sampled_from([None, 2, 70]),
    steps=st.lists(st.tuples(st.integers(1, 150), st.integers(0, 3), st.booleans()), max_size=8),
)
def test_in_floats_it_gives_what_transformers_layers_give(window, steps):
    ours = GrowingLayer(None, window)
    theirs = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
    for count, taken_back, reorders in steps:
        assert ours.get_mask_sizes(count) == theirs.get_mask_sizes(count)
        states = torch.randn(2, 3, 2, count, 4)
        assert all(map(torch.equal, ours.update(*states), theirs.update(*states)))
        for layer in (ours, theirs):
            if taken_back and taken_back < count and not window:
                layer.crop(-taken_back)
            if reorders:
                layer.reorder_cache(torch.tensor([2, 0, 0]))
            if taken_back == 1:
                layer.keys, layer.values = layer.keys * 2, layer.values * 2
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)


# A normal variable, rounded in steps of a 64-channel peak of 2.6 over 127 or over 7.5.
@pytest.mark.parametrize(("bits", "error"), [(8, 0.0065), (4, 0.105)])
def test_outlier_channels_and_a_large_mean_key_cost_nothing(bits, error):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 1, 2, 300, 64) * torch.tensor([20.0] * 4 + [1.0] * 60)
    mean, layer = 500 * torch.randn(64), GrowingLayer(bits)
    for part in torch.arange(300).split([50, 1, 13, 1, 235]):
        found = layer.update(keys[:, :, part] + mean, values[:, :, part])
    assert relative_error(found[0] - mean, keys) < error
    assert error / 2 < relative_error(found[1], values) < error


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("size", [32, 10])
def test_native_attention_reads_what_pytorch_decodes(family, bits, size):
    plain, fused = plain_and_fused(family, head_dim=size)
    pieces = token_ids(3, 270).split([70, 1, 1, 120, 1, 77], 1)

    def run(model):
        cache = tn.KVCache(model.config, bits)
        logits = [model(ids, **with_cache(model, cache)).logits for ids in pieces]
        return torch.cat(logits, 1), cache.layers[0]

    wanted, layer = run(plain)
    for path in library.paths:
        with library.use_path(path):
            found, native = run(fused)
        assert_agree(found, wanted, exact_share=0.15, worst=0.4)
        assert relative_error(found, wanted) < 0.04
        assert_agree(native.keys, layer.keys, exact_share=0.3, worst=0.2)
        assert_agree(native.values, layer.values, exact_share=0.9, worst=0.2)


@pytest.mark.parametrize(("bits", "token_bytes"), [(None, 512), (8, 140), (4, 76)])
def test_its_size_and_that_it_grows_in_place(bits, token_bytes):
    layer, moves = GrowingLayer(bits), set()
    layer.update(*torch.randn(2, 1, 1, 512, 64))
    assert layer.nbytes == 512 * token_bytes
    for _ in range(200):
        layer.update(*torch.randn(2, 1, 1, 1, 64))
        moves.add(layer.key_storage.capacity)
    assert len(moves) == 2 and layer.nbytes < 1.4 * 712 * token_bytes


def test_a_window_lets_go_of_what_it_has_passed():
    layer = GrowingLayer(8, sliding_window=100)
    for count in (3000, *[1] * 300):
        layer.update(*torch.randn(2, 1, 1, count, 8))
    assert layer.get_seq_length() == 3300 and layer.key_storage.capacity <= 320
    with pytest.raises(ValueError, match="cannot go back to 2300 tokens"):
        layer.crop(-1000)


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3"])
def test_any_float_decoder_can_use_it(family):
    options = {"num_key_value_heads": 4, "head_dim": 64} if family == "deepseek_v3" else {}
    model, ids = tiny_model(family, **options), token_ids(2, 80)
    cache = tn.KVCache(model.config)
    found = torch.cat(
        [model(part, **with_cache(model, cache)).logits for part in ids.split(50, 1)], 1
    )
    assert 0 < relative_error(found, model(ids).logits) < 0.01
    assert cache.nbytes == sum(layer.nbytes for layer in cache.layers) > 0


@pytest.mark.parametrize("held", [0, 4])
def test_after_an_interrupted_unfused_pass_it_refuses_to_go_on(held):
    model, ids = tiny_model(), token_ids(1, 12)
    caching = with_cache(model, tn.KVCache(model.config))
    if held:
        model(ids[:, :held], **caching)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(ids[:, held:], **caching)
    with pytest.raises(ValueError, match="unequally many tokens; start a new cache"):
        model(ids[:, held:], **caching)


def test_gradients_pass_through_it():
    model, gradients = build("llama"), []
    for cache in (None, tn.KVCache(model.config)):
        with torch.enable_grad():
            loss = model(token_ids(), labels=token_ids(), **with_cache(model, cache)).loss
        gradients += torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)
    assert relative_error(*gradients) < 0.1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: (build("llama").config, 2), "bits must be 8, 4 or None, not 2"),
        (lambda: (build("llama"),), "takes model.config, not a LlamaForCausalLM"),
        (lambda: (AutoConfig.for_model("t5"),), "t5 is an encoder-decoder model"),
        (lambda: (AutoConfig.for_model("qwen3_next"),), "not keys and values alone"),
    ],
)
def test_what_it_cannot_hold_is_refused(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        tn.KVCache(*arguments())


def test_snapshots_iteration_and_selection():
    cache = tn.KVCache(build("mistral").config, None)
    keys = torch.randn(3, 2, 9, 32)
    for layer in cache.layers:
        layer.update(keys, keys)
    snapshot = copy.copy(cache.layers[0])
    cache.batch_select_indices(slice(1, 2))
    (found, _, window), _ = cache
    assert torch.equal(found, keys[1:2, :, -4:]) and window == 5 and len(snapshot.keys) == 3
    with pytest.raises(ValueError, match="with a 1-D tensor"):
        cache.batch_select_indices(torch.tensor(0))
