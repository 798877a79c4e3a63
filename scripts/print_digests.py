"""Digests of every scheme's packed weights and logits, with and without calibration.

A change that should move no number must leave them as they are. They depend on the processor and
on torch, so compare two checkouts on one machine, each with its kernels built:

    PYTHONPATH=BEFORE python scripts/print_digests.py > before.txt
    PYTHONPATH=AFTER python scripts/print_digests.py | diff before.txt -
"""

import copy
import hashlib
import warnings
from functools import partial

import torch
from torchao.quantization import quantize_
from transformers import AutoConfig, AutoModelForCausalLM

import torchao_npu as tn

CONFIGS = {
    "w4a4": tn.NPUW4A4Config(),
    "w4a4 in blocks": tn.NPUW4A4Config(rotation="block", weight_scale="absmax"),
    "w4a8": tn.NPUW4A8Config(),
    "w4a8 by heads": tn.NPUW4A8Config(rotation="heads", head_dim=32),
    "w8a8": tn.NPUW8A8Config(),
    "w8a8-static": tn.NPUW8A8Config(static=True),
    "qqq": tn.MarlinQQQConfig(),
    "qqq-g128": tn.MarlinQQQConfig(group_size=128),
}
FAMILIES = {
    "llama": {"intermediate_size": 320, "num_key_value_heads": 2},
    "gpt2": {"n_inner": 192},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 160},
}
INNER_TENSORS = (
    *("qdata", "scale", "group_scale", "shift", "pre_scale", "left", "right"),
    *("static_scale", "static_offset", "quant_bias", "bias_correction"),
)
IDS = torch.randint(1, 256, (8, 64), generator=torch.Generator().manual_seed(0))


def digest(tensors):
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(b"|" if tensor is None else tensor.numpy(force=True).tobytes())
    return hashed.hexdigest()[:16]


@torch.no_grad()
def describe(model):
    weights = [each for each in model.parameters() if isinstance(each, tn.AffineQuantizedTensor)]
    inner = [getattr(weight, name) for weight in weights for name in INNER_TENSORS]
    logits = [model(IDS[:1, :length]).logits for length in (1, 5, 64)]  # each takes other kernels
    with tn.use_backend("reference"):
        reference = [model(IDS[:1]).logits]
    return f"weights {digest(inner)}, logits {digest(logits)}, reference {digest(reference)}"


def float_model(family):
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | FAMILIES[family])
    return AutoModelForCausalLM.from_config(config).eval()


def methods(family, name):
    calibrate = partial(tn.calibrate_, batches=[IDS])
    if name != "w8a8-static":
        yield "without data", partial(quantize_, filter_fn=tn.skip_head)
    if family == "llama" or name in ("w4a4", "qqq-g128"):
        yield "fast", calibrate
    if (family, name) == ("llama", "w4a4"):
        yield "best", partial(calibrate, effort="best")
        yield "5 bits", partial(calibrate, average_bits=5)
        yield "exportable", partial(calibrate, exportable=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for family in FAMILIES:
        exact = float_model(family)
        for name, config in CONFIGS.items():
            for label, method in methods(family, name):
                method(model := copy.deepcopy(exact), config)
                print(f"{family}, {name}, {label}: {describe(model)}", flush=True)
