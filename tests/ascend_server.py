"""A reader of Ascend folders that does what vllm-ascend does, on the stand-in's operators.

It is written from the format's description and imports nothing from torchao_npu. Ranks are
simulated one after another, each with only its own slice of every layer.
"""

import json
import math

import npu_stand_in as npu
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
SHARED = ("input_scale", "input_offset", "left_trans", "right_trans", "clip_ratio")
DYNAMIC = {"weight", "weight_scale", "weight_offset"}
PARTS = {
    "FLOAT": {"weight"},
    "W8A8_DYNAMIC": DYNAMIC,
    "W4A4_DYNAMIC": DYNAMIC,
    "W4A4_FLATQUANT_DYNAMIC": DYNAMIC | {"left_trans", "right_trans", "clip_ratio"},
    "W8A8": {"weight", "input_scale", "input_offset", "deq_scale", "quant_bias"},
}


def factor_sizes(width):
    """The closest pair of equal parity."""
    middle = math.isqrt(width - 1) + 1
    while math.isqrt(gap := middle**2 - width) ** 2 != gap:
        middle += 1
    return middle - math.isqrt(gap), middle + math.isqrt(gap)


def on_one_rank(kind, parts, x, first):
    dtype, weight = x.dtype, parts["weight"]
    bias = parts.get("bias") if first else None
    if kind == "FLOAT":
        return torch.nn.functional.linear(
            x, weight.to(dtype), None if bias is None else bias.to(dtype)
        )
    assert weight.dtype == torch.int8
    if kind == "W8A8":
        assert parts["deq_scale"].dtype == (
            torch.float32 if dtype == torch.bfloat16 else torch.int64
        )
        steps = 1 / parts["input_scale"].to(dtype), parts["input_offset"].to(torch.int8).to(dtype)
        codes = npu.npu_quantize(x, *steps, torch.qint8, -1, False)
        bias = parts["quant_bias"] if first else None
        return npu.npu_quant_matmul(
            codes, weight.T, parts["deq_scale"], bias=bias, output_dtype=dtype
        )
    scale = parts["weight_scale"].flatten()
    if kind == "W8A8_DYNAMIC":
        codes, per_token = npu.npu_dynamic_quant(x)
        scale = scale.to(dtype) if dtype == torch.bfloat16 else scale.to(dtype).float()
        return npu.npu_quant_matmul(
            codes, weight.T, scale, pertoken_scale=per_token, bias=bias, output_dtype=dtype
        )
    if kind == "W4A4_DYNAMIC":
        (codes, per_token), output = npu.npu_dynamic_quant(x, dst_type=torch.quint4x2), torch.half
    else:
        factors = parts["left_trans"].T.to(dtype), parts["right_trans"].to(dtype)
        matrix = x.reshape(-1, *factor_sizes(x.shape[1]))
        codes, per_token = npu.npu_kronecker_quant(matrix, *factors, float(parts["clip_ratio"]))
        codes, output = codes.flatten(1), dtype
    y = npu.npu_quant_matmul(
        codes, npu.pack(weight).T, scale, pertoken_scale=per_token, output_dtype=output
    )
    return y.to(dtype) if bias is None else y.to(dtype) + bias.to(dtype)


class ServedLinear(torch.nn.Module):
    def __init__(self, kind, parts, by_rows, ranks):
        super().__init__()
        self.kind, self.parts, self.by_rows, self.ranks = kind, parts, by_rows, ranks

    def forward(self, x):
        tokens, outputs = x.flatten(0, -2), []
        for rank in range(self.ranks):
            if self.by_rows:
                parts = self.parts | {"weight": self.parts["weight"].chunk(self.ranks, 1)[rank]}
                outputs.append(
                    on_one_rank(self.kind, parts, tokens.chunk(self.ranks, 1)[rank], not rank)
                )
            else:
                parts = {
                    n: t if n in SHARED else t.chunk(self.ranks)[rank]
                    for n, t in self.parts.items()
                }
                outputs.append(on_one_rank(self.kind, parts, tokens, True))
        npu.calls.clear()
        return (sum(outputs) if self.by_rows else torch.cat(outputs, 1)).view(*x.shape[:-1], -1)


def serve(folder, dtype, ranks=1):
    description = json.loads((folder / "quant_model_description.json").read_text())
    tensors = {
        n: t
        for file in folder.glob("quant_model_weights*.safetensors")
        for n, t in load_file(file).items()
    }
    assert tensors.keys() == {name for name in description if "." in name}
    config = AutoConfig.from_pretrained(folder)
    assert not hasattr(config, "quantization_config")
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, module in list(model.named_modules()):
        parts = {
            key.rpartition(".")[2]: tensors[key]
            for key in tensors
            if key.rpartition(".")[0] == name
        }
        if not isinstance(module, torch.nn.Linear) or name == "lm_head":
            if "norm" in name and "bias" in parts:
                bias = parts.pop("bias").to(dtype)
                module.register_forward_hook(lambda _, args, y, bias=bias: y + bias)
            assert parts.keys() == dict(module.named_parameters(recurse=False)).keys()
            for key, tensor in parts.items():
                assert description[f"{name}.{key}"] == "FLOAT"
                getattr(module, key).copy_(tensor)
            continue
        kind, (parent, _, own) = description[f"{name}.weight"], name.rpartition(".")
        assert parts.keys() == PARTS[kind] | ({"bias"} if module.bias is not None else set())
        for group in (group for group in JOINED if own in group):  # one copy serves the group
            assert description[f"{parent}.{group[-1]}.weight"] == kind
            parts |= {key: tensors[f"{parent}.{group[-1]}.{key}"] for key in SHARED if key in parts}
        model.set_submodule(name, ServedLinear(kind, parts, own in ("o_proj", "down_proj"), ranks))
    return model
