"""What `generate` can do, it can do on a fused model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from decoders import assert_agree, assert_ran_natively, plain_and_fused, with_cache
from support import token_ids
from transformers import AutoModelForCausalLM, DynamicCache

import torchao_npu as tn

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = token_ids(1, 6).repeat(1, 3)


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def models(request):
    return plain_and_fused(request.param)


def generated(model, ids=IDS, count=12, **options):
    torch.manual_seed(0)
    return model.generate(ids, max_new_tokens=count, eos_token_id=None, **options)


def assert_likeliest(plain, sequences, start):
    """Each new token is the plain model's first choice, or within a flipped code of it."""
    logits = plain(sequences[:, :-1]).logits[:, start - 1 :]
    chosen = logits.gather(-1, sequences[:, start:, None])[..., 0]
    assert (logits.amax(-1) - chosen).max() < 0.1 * logits.std()


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 5}],
    ids=str,
)
def test_greedy_search(models, options):
    plain, fused = models
    assert_likeliest(plain, generated(fused, **options), IDS.shape[1])
    assert_ran_natively(fused)


@pytest.mark.parametrize("bits", [None, 8])
def test_an_assistant_whose_guesses_are_taken_back(models, bits):
    plain, fused = models
    _, assistant = plain_and_fused(plain.config.model_type, tn.NPUW4A8Config())
    cache = with_cache(fused, tn.KVCache(fused.config, bits))
    ids = token_ids(1, 190)  # so that a window drops tokens on the way
    assert_likeliest(plain, generated(fused, ids, 30, assistant_model=assistant, **cache), 190)
    assert_ran_natively(fused)
    assert_ran_natively(assistant)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 4}],
    ids=["beams", "sampling"],
)
def test_several_continuations_have_the_plain_models_scores(models, options):
    plain, fused = models
    output = generated(fused, output_logits=True, return_dict_in_generate=True, **options)
    beams, start = getattr(output, "beam_indices", None), IDS.shape[1]
    found = fused.compute_transition_scores(output.sequences, output.logits, beams, True)
    scores = plain(output.sequences[:, :-1]).logits[:, start - 1 :].log_softmax(-1)
    wanted = scores.gather(-1, output.sequences[:, start:, None])[..., 0]
    assert (found - wanted).abs().median() < 1e-4 and (found - wanted).abs().max() < 0.15
    assert_ran_natively(fused)


def test_a_padded_batch_gives_what_each_sequence_does_alone(models):
    plain, fused = models
    ids, mask = token_ids(3, 80), torch.ones(3, 80, dtype=torch.long)
    mask[1, :70] = mask[2, :5] = 0
    sequences = generated(fused, ids, attention_mask=mask)
    for row, padding in enumerate((0, 70, 5)):
        assert_likeliest(plain, sequences[row : row + 1, padding:], 80 - padding)
    assert_ran_natively(fused)


def test_a_streamer_gets_every_token(models):
    class Collected(list):
        put, end = list.append, lambda self: None

    sequence = generated(models[1], streamer=(pieces := Collected()))
    assert torch.equal(torch.cat([piece.flatten() for piece in pieces]), sequence[0])


@pytest.mark.parametrize("kind", [DynamicCache, tn.KVCache], ids=["dynamic", "ours"])
def test_a_cache_passes_between_turns_copies_and_unfused_models(models, kind):
    plain, fused = models
    cache, sequence = kind(config=plain.config), IDS
    for turn, model in enumerate((plain, fused, plain, fused)):
        prompt = torch.cat((sequence, token_ids(1, 70, seed=turn)), 1)
        with torch.inference_mode(turn < 2):
            sequence = generated(model, prompt, 4, **with_cache(model, cache))
            cache = copy.deepcopy(cache)
        assert_likeliest(plain, sequence, prompt.shape[1])
        assert cache.get_seq_length() == sequence.shape[1] - 1


def test_a_static_cache_runs_the_models_own_code(models):
    plain, fused = models
    assert_likeliest(plain, generated(fused, cache_implementation="static"), IDS.shape[1])
    assert "the last pass was not fused, since its cache was a StaticCache" in repr(
        tn.summary(fused)
    )


def test_several_threads_share_a_model(models):
    fused, prompts = models[1], [token_ids(1, 9 + 30 * i, seed=i) for i in range(4)]
    wanted = [generated(fused, prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: generated(fused, prompt), prompts * 2))
    assert all(map(torch.equal, found, wanted * 2))


def test_it_saves_as_the_plain_model_and_copies_as_a_fused_one(models, tmp_path):
    plain, fused = models
    wanted = fused(IDS).logits
    tn.save_pretrained(fused, tmp_path)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, plain(IDS).logits
    )
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert torch.equal(twin(IDS).logits, wanted)
        twin.model.layers[0].input_layernorm.weight.mul_(2)
        assert not torch.equal(twin(IDS).logits, wanted)
        assert_ran_natively(twin)
    assert torch.equal(fused(IDS).logits, wanted)


def test_it_compiles_whole(models):
    plain, fused = models
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    assert_agree(compiled(IDS).logits, plain(IDS).logits)
