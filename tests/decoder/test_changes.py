"""What native blocks cannot take runs as before, changes are followed, and bad input is named."""

import copy
import signal

import pytest
import torch
from decoders import W8A8, assert_agree, assert_ran_natively, build, plain_and_fused, with_cache
from peft import LoraConfig, get_peft_model
from support import hooks, relative_error, tiny_model, token_ids
from torch import nn
from torchao.quantization import quantize_
from transformers import AttentionInterface, DynamicCache

import torchao_npu as tn
from torchao_npu.decoder import native_pass
from torchao_npu.kernels.cpu import library

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = token_ids(12, 12)


def reasons(model):
    return [block.reason for block in tn.summary(model).blocks]


def other_model(config=W8A8):
    quantize_(other := build("llama", seed=1), config, filter_fn=tn.skip_head)
    return other


def key_layer(model):
    return model.model.layers[1].self_attn.k_proj


def take_weight(model):
    key_layer(model).weight = key_layer(other_model(tn.MarlinQQQConfig())).weight


def load_other_rotations(model):
    state = other_model(tn.NPUW8A8Config(rotation="kronecker", seed=5)).state_dict()
    model.load_state_dict({key: state[key] for key in state if "k_proj" in key}, strict=False)


FOLLOWED = {
    "weight replaced": take_weight,
    "state loaded": load_other_rotations,
    "scale changed": lambda model: key_layer(model).weight.mul_(3),
    "factor changed unseen": lambda model: key_layer(model).weight.left.numpy()[0].fill(0.3),
    "part given memory": lambda model: setattr(key_layer(model).weight.left, "data", torch.eye(8)),
    "shift added": lambda model: setattr(key_layer(model).weight, "shift", torch.ones(128)),
    "bias given memory": lambda model: setattr(key_layer(model).bias, "data", torch.ones(64)),
    "bias removed": lambda model: setattr(model.model.layers[0].mlp.up_proj, "bias", None),
    "norm changed": lambda model: model.model.layers[0].input_layernorm.weight.data.add_(1),
    "moved, then changed": lambda model: key_layer(model.share_memory()).weight.mul_(3),
    "rounded": lambda model: model.bfloat16().float(),
}


@pytest.mark.parametrize("change", FOLLOWED.values(), ids=FOLLOWED)
def test_a_change_after_fusing_is_followed(change):
    plain, fused = plain_and_fused()
    before = fused(IDS).logits
    change(plain), change(fused)
    after = fused(IDS).logits
    assert not torch.allclose(after, before, atol=1e-3)
    assert_agree(after, plain(IDS).logits)
    assert_ran_natively(fused)


def make_float(model):
    key_layer(model).weight = nn.Parameter(key_layer(model).weight.dequantize())


def wrap_forward(model):
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: 2 * type(mlp).forward(mlp, x)


UNFUSING = {
    "self_attn.k_proj has a hook": lambda m: key_layer(m).register_forward_hook(lambda *a: -a[2]),
    "it has a hook": lambda m: m.model.layers[1].register_forward_pre_hook(lambda _, x: -x[0]),
    "mlp has a hook": wrap_forward,
    "self_attn.k_proj is not quantized": make_float,
    "mlp.act_fn was replaced after fusing; call fuse_blocks_ again": lambda m: setattr(
        m.model.layers[1].mlp, "act_fn", nn.Tanh()
    ),
}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("reason", "change"), UNFUSING.items(), ids=UNFUSING)
def test_one_block_runs_as_before_and_summary_says_why(family, reason, change):
    plain, fused = plain_and_fused(family)
    fused(IDS)
    change(plain), change(fused)
    results = []
    for model in (fused, plain):
        cache = with_cache(model, DynamicCache(config=model.config))
        results.append(torch.cat([model(ids, **cache).logits for ids in IDS.split(7, 1)], 1))
    assert_agree(*results)
    assert reasons(fused) == ["", reason]
    assert f"1 of 2 blocks native\nnot fused: model.layers.1, since {reason}" in repr(
        tn.summary(fused)
    )


def test_a_hook_is_not_called_by_fusing_and_its_removal_is_noticed():
    plain, _ = plain_and_fused()
    calls = []
    handle = key_layer(plain).register_forward_hook(lambda *_: calls.append(1))
    assert tn.fuse_blocks_(plain) == 1 and not calls
    handle.remove()
    assert reasons(plain) == ["", ""]


@pytest.mark.parametrize("fuses_first", [False, True])
def test_a_block_with_an_adapter(fuses_first):
    plain, fused = plain_and_fused()
    model = fused if fuses_first else copy.deepcopy(plain)
    tuned = []
    for base in (model, plain):
        torch.manual_seed(0)
        options = {"layers_to_transform": [0], "init_lora_weights": False}
        tuned.append(get_peft_model(base, LoraConfig(target_modules=["q_proj"], **options)).eval())
    assert tn.fuse_blocks_(tuned[0]) == (0 if fuses_first else 1)
    assert_agree(*(each(IDS).logits for each in tuned))
    assert reasons(tuned[0]) == ["self_attn.q_proj has an adapter", ""]


CALLS = {
    "it was called with output_hidden_states": {"output_hidden_states": True},
    "it was called with is_causal": {"is_causal": False},
    "its attention mask was not": {"attention_mask": torch.ones(12, 1, 12, 12).bool()},
    "packed several sequences": {"position_ids": torch.arange(12)[None] % 5, "use_cache": False},
}


@pytest.mark.parametrize(("reason", "options"), CALLS.items(), ids=CALLS)
def test_a_call_that_needs_the_models_own_code(reason, options):
    plain, fused = plain_and_fused()
    assert torch.equal(fused(IDS, **options).logits, plain(IDS, **options).logits)
    assert reason in tn.summary(fused).last_pass
    fused(IDS)
    assert_ran_natively(fused)


def test_gradients_arrive():
    plain, fused = plain_and_fused()
    with torch.enable_grad():
        for model in (plain, fused):
            model(IDS, labels=IDS).loss.backward()
    assert torch.equal(key_layer(fused).bias.grad, key_layer(plain).bias.grad)
    assert tn.summary(fused).last_pass == "gradients were wanted; use torch.no_grad()"


def test_fewer_blocks_in_the_config():
    plain, fused = plain_and_fused()
    plain.config.num_hidden_layers = fused.config.num_hidden_layers = 1
    assert torch.equal(fused(IDS).logits, plain(IDS).logits)
    assert "config.num_hidden_layers was changed" in reasons(fused)[0]


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [("gpt2", W8A8, "'gpt2' is none of the known families"), ("llama", None, "is not quantized")],
)
def test_a_model_that_cannot_be_fused_still_runs(family, config, reason):
    model = tiny_model(family)
    if config:
        quantize_(model, config, filter_fn=tn.skip_head)
    wanted = model(IDS).logits
    with pytest.warns(UserWarning, match=f"No block was fused: .*{reason}"):
        assert tn.fuse_blocks_(model) == 0
    assert torch.equal(model(IDS).logits, wanted) and reason in repr(tn.summary(model))


def test_unfusing_leaves_no_trace():
    plain, fused = plain_and_fused()
    assert (tn.fuse_blocks_(fused), tn.unfuse_blocks_(fused), tn.unfuse_blocks_(fused)) == (0, 2, 0)
    assert torch.equal(fused(IDS).logits, plain(IDS).logits)
    assert not hooks(fused) and not tn.summary(fused).blocks


def filled_cache(ids=IDS, **options):
    model = build("llama", **options)
    model(ids, **with_cache(model, cache := DynamicCache(config=model.config)))
    return cache


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_ids": torch.tensor([[1, 320]])}, "token id 320 is outside the vocabulary of 320"),
        ({"input_ids": torch.tensor([[-1]])}, "token id -1 is outside"),
        ({"attention_mask": torch.ones(12, 11)}, r"shape \(12, 11\), but must be \(12, 12\)"),
        ({"attention_mask": torch.ones(5, 12)}, r"shape \(5, 12\)"),
        ({"position_ids": torch.arange(13)[None]}, r"position_ids has shape \(1, 13\)"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 2, 64)}, "of width 128, not"),
        (
            {"cache": lambda: filled_cache(IDS[:3])},
            r"\(3, 2, 32\), but this pass has \(12, 2, 32\)",
        ),
        ({"cache": lambda: filled_cache(head_dim=16)}, "use a new cache for another model"),
        ({"cache": lambda: filled_cache(num_hidden_layers=3)}, "has 3 layers, and the model 2"),
        ({"cache": lambda: tn.KVCache(build("mistral").config)}, "keeps 5 tokens .* sees all"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_usable(options, cause):
    _, fused = plain_and_fused()
    wanted = fused(IDS).logits
    if "cache" in options:
        options = with_cache(fused, options["cache"]())
    with pytest.raises((ValueError, IndexError), match=cause):
        fused(**{"input_ids": IDS} | options)
    assert torch.equal(fused(IDS).logits, wanted)


@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}], ids=["native", "own"])
def test_a_misused_cache_is_refused_whichever_code_runs(options):
    _, fused = plain_and_fused()
    with pytest.raises(ValueError, match=r"keeps 5 tokens .* sees all"):
        fused(IDS, **with_cache(fused, tn.KVCache(build("mistral").config)), **options)
    with pytest.raises(ValueError, match="pass use_cache=True"):
        fused(IDS, **with_cache(fused, tn.KVCache(fused.config)), use_cache=False, **options)


@pytest.mark.parametrize(
    ("name", "view"),
    [("mlp.gate", lambda data: data[:2]), ("input_layernorm", lambda data: data[:1].expand(128))],
    ids=["fewer experts", "other strides"],
)
def test_another_view_at_the_same_address_is_followed(name, view):
    plain, fused = plain_and_fused("mixtral")
    fused(IDS)
    for block in (*plain.model.layers, *fused.model.layers):
        weight = block.get_submodule(name).weight
        weight.data = view(weight.data)
    assert_agree(fused(IDS).logits, plain(IDS).logits)


def test_one_block_in_training_mode_drops_out():
    _, fused = plain_and_fused(attention_dropout=0.5)
    fused.model.layers[0].train()
    assert not torch.equal(fused(IDS).logits, fused(IDS).logits)
    assert "training mode" in tn.summary(fused).last_pass


def test_a_weight_that_lost_its_memory_is_not_read():
    _, fused = plain_and_fused()
    fused(IDS)
    key_layer(fused).weight.qdata.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="qdata has no memory"):
        fused(IDS)


def test_a_context_past_the_memory_is_refused_at_once(monkeypatch):
    _, fused = plain_and_fused()
    monkeypatch.setattr(native_pass, "_MEMORY_BYTES", 12 * 12 * 2 * 2 * 2 * 32 * 4 - 1)
    with pytest.raises(MemoryError, match="12 x 12 tokens take"):
        fused(IDS)
    assert fused(IDS, **with_cache(fused, tn.KVCache(fused.config, 4))).logits.isfinite().all()
    endless = IDS[:1, :1].expand(1, 10**12)  # whose embeddings alone cannot be allocated
    with pytest.raises(MemoryError, match=r"use fewer tokens\.$"):
        fused(endless, **with_cache(fused, tn.KVCache(fused.config, 4)))


def test_a_new_cache_is_new_again_after_ctrl_c(monkeypatch):
    _, fused = plain_and_fused()
    cache = tn.KVCache(fused.config)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library.native, "run_blocks", lambda *_: signal.raise_signal(signal.SIGINT))
        fused(IDS, **with_cache(fused, cache))
    assert cache.nbytes == 0
    fused(IDS[:1], **with_cache(fused, cache))
    assert cache.get_seq_length() == 12


def test_ctrl_c_stops_a_long_prompt_between_calls_and_leaves_the_cache_as_it_was(monkeypatch):
    _, fused = plain_and_fused("gemma2")
    cache, ids = tn.KVCache(fused.config, 8), token_ids(1, 2000)
    fused(ids[:, :70], **with_cache(fused, cache))
    wanted = fused(ids[:, 70:80], **with_cache(fused, copy.deepcopy(cache))).logits
    calls, run_blocks = [], library.native.run_blocks

    def interrupted(*arguments):
        calls.append(run_blocks(*arguments))
        if len(calls) == 10:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library.native, "run_blocks", interrupted)
        fused(ids[:, 70:], **with_cache(fused, cache))
    assert torch.equal(fused(ids[:, 70:80], **with_cache(fused, cache)).logits, wanted)


def steer(model, vector):
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + vector)
    return {}


def shift_embeddings(model, vector):
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: output + vector)
    return {}


def tune_a_prefix(model, vector):
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(IDS, **with_cache(model, cache))
    states = vector.view(1, 2, 2, 32).expand(12, -1, -1, -1)
    for layer in cache.layers:
        layer.update(states, states)
    model(IDS, **with_cache(model, cache))
    return with_cache(model, cache)


@pytest.mark.parametrize("bring_in", [steer, shift_embeddings, tune_a_prefix])
def test_gradients_reach_a_tensor_from_outside_a_frozen_model(bring_in):
    gradients = []
    for model in plain_and_fused():
        vector = torch.linspace(-1, 1, 128).requires_grad_()
        with torch.enable_grad():
            options = bring_in(model.requires_grad_(False), vector)
            gradients += torch.autograd.grad(model(IDS, labels=IDS, **options).loss, vector)
    assert relative_error(*gradients) < 0.02


def replace_rotary(model):
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] = 10.0
    model.model.rotary_emb = type(model.model.rotary_emb)(config)


def attend_to_itself(model):
    def own_value(module, query, key, value, *args, **kwargs):
        return value[:, :, -query.shape[2] :].repeat_interleave(2, 1).transpose(1, 2), None

    AttentionInterface.register("own_value", own_value)
    model.set_attn_implementation("own_value")


WHOLE = {
    "rotary_emb was replaced": replace_rotary,
    "its attention is 'own_value'": attend_to_itself,
    "the blocks were changed": lambda model: model.model.layers.pop(1),
}


@pytest.mark.parametrize(("reason", "change"), WHOLE.items(), ids=WHOLE)
def test_a_change_to_the_whole_model(reason, change):
    plain, fused = plain_and_fused()
    fused(IDS)
    change(plain), change(fused)
    assert torch.equal(fused(IDS).logits, plain(IDS).logits) and reason in reasons(fused)[0]


@pytest.mark.parametrize("pruned", [False, True])
def test_a_config_that_disagrees_with_the_blocks_still_generates(pruned):
    model = other_model()
    if pruned:
        del model.model.layers[1]
    else:
        model.config.sliding_window = 4096  # which Llama's blocks ignore
    wanted = model.generate(IDS, max_new_tokens=2)
    with pytest.warns(UserWarning, match="disagrees with the blocks"):
        tn.fuse_blocks_(model)
    assert torch.equal(model.generate(IDS, max_new_tokens=2), wanted)


def test_a_failure_after_a_blocks_own_code_leaves_the_cache_as_it_was():
    _, fused = plain_and_fused("smollm3")
    fused(IDS, **with_cache(fused, cache := DynamicCache(config=fused.config)))

    def interrupt(*_):
        raise KeyboardInterrupt

    fused.model.layers[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fused(IDS, **with_cache(fused, cache))
    assert [layer.get_seq_length() for layer in cache.layers] == [12, 12]


def test_a_second_user_of_one_cache_is_refused_before_it_writes():
    _, fused = plain_and_fused()
    cache = with_cache(fused, tn.KVCache(fused.config))
    fused.model.embed_tokens.register_forward_hook(lambda *_: fused(IDS, **cache))
    with pytest.raises(RuntimeError, match="Another thread is using this cache"):
        fused(IDS, **cache)


def test_prepared_masks_are_served_if_they_are_plainly_causal():
    plain, fused = plain_and_fused("gemma3_text")
    causal = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    masks = {"full_attention": None, "sliding_attention": causal.triu(-4)}
    assert_agree(fused(IDS, attention_mask=masks).logits, plain(IDS).logits)
    assert_ran_natively(fused)
    masks["sliding_attention"] = causal
    assert torch.equal(*(model(IDS, attention_mask=masks).logits for model in (plain, fused)))
