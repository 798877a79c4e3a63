"""Writes one tiny file of each kind that a release can save, with what they must read back as.

Run it once for each saved format, on the release that introduced it, in an empty folder:

    PYTHONPATH=THAT_CHECKOUT python ../make_files.py
"""

import copy
import hashlib
import json
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torchao.quantization import FqnToConfig, quantize_
from transformers import AutoConfig, AutoModelForCausalLM

import torchao_npu as tn

IDS = torch.arange(256).view(8, 32) * 37 % 61
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 160,  # more than one group of 128
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EVERY_SCHEME = {
    "self_attn.q_proj": tn.NPUW4A4Config(),
    "self_attn.k_proj": tn.NPUW4A8Config(rotation="block"),
    "self_attn.v_proj": tn.NPUW8A8Config(static=True),
    "self_attn.o_proj": tn.NPUW4A4Config(rotation="heads", head_dim=16, seed=3),
    "mlp.gate_proj": tn.MarlinQQQConfig(),
    "mlp.up_proj": tn.NPUW8A8Config(),
    "mlp.down_proj": tn.MarlinQQQConfig(group_size=128),
}
SMALL_TENSORS = "shift pre_scale left right static_scale static_offset quant_bias bias_correction"


def digests(state):
    """For each entry of a state dict, a digest of its numbers that no storage format changes."""
    return {name: digest(tensor) for name, tensor in state.items()}


def digest(tensor):
    parts, label = [tensor], "float"
    if isinstance(tensor, tn.AffineQuantizedTensor):
        parts = [*tensor.get_plain(), *(getattr(tensor, name) for name in SMALL_TENSORS.split())]
        label = f"{tensor.scheme} clipped at {tensor.spec.clip_ratio:.6f}"
    values = b"|".join(b"" if p is None else p.detach().double().numpy().tobytes() for p in parts)
    return f"{label} {tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(values).hexdigest()[:16]}"


def float_model(family="llama", **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | options)).eval()


def calibrated_with_every_scheme():
    model = float_model(attention_bias=True, tie_word_embeddings=True)
    configs = OrderedDict((f"model.layers.0.{name}", c) for name, c in EVERY_SCHEME.items())
    tn.calibrate_(model, FqnToConfig(configs), [IDS])
    return model


def quantized(model, config):
    quantize_(model, config, filter_fn=tn.skip_head)
    return model


class EveryOperator(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.experts = experts

    def forward(self, x):
        x = self.second(self.first(tn.QuantizedActivation.from_hp(x, self.first.weight)))
        return torch.bmm(x.view(2, -1, 32), self.experts.mT)


def write_exported_program(experts):
    module = EveryOperator(experts).requires_grad_(False)
    quantize_(module, tn.NPUW4A8Config())
    x = torch.randn(6, 32)
    program = torch.export.export(module, (x,)).run_decompositions()
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, "exported.pt2")
    return {"exported.pt2 input": x, "exported.pt2": module(x)}


@torch.no_grad()
def main():
    mixed = calibrated_with_every_scheme()
    experts = float_model(
        "qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=16, head_dim=16
    )
    folders = {
        "llama": mixed,
        "experts": quantized(experts.bfloat16(), tn.NPUW4A8Config()),
        "gpt2": quantized(
            float_model("gpt2", n_positions=32, n_inner=48).half(), tn.NPUW4A4Config()
        ),
    }
    for name, model in folders.items():
        tn.save_pretrained(model, name, max_shard_size="20KB" if name == "llama" else "1GB")
    served = float_model(hidden_size=64, intermediate_size=64, dtype=torch.bfloat16)
    tn.calibrate_(served, tn.NPUW4A4Config(), [IDS], exportable=True)
    tn.export_ascend(served, "ascend")
    tiled = float_model(
        hidden_size=128, intermediate_size=64, vocab_size=62, tie_word_embeddings=True
    )
    tn.export_qqq(quantized(tiled, tn.MarlinQQQConfig(rotation=None)), "qqq")
    folders |= {"ascend": tn.load_ascend("ascend"), "qqq": tn.load_qqq("qqq")}
    torch.save(mixed.state_dict(), "llama.pt")
    dcp.save(mixed.state_dict(), checkpoint_id="llama.dcp")

    outputs = {name: copy.deepcopy(m).float()(IDS[:1, :8]).logits for name, m in folders.items()}
    weight = copy.deepcopy(experts).float().model.layers[0].mlp.experts.gate_up_proj
    save_file(outputs | write_exported_program(weight), "outputs.safetensors")
    weights = {name: digests(model.state_dict()) for name, model in folders.items()}
    Path("weights.json").write_text(json.dumps(weights, indent=1) + "\n")
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("torchao_npu::"))
    Path("schemas.txt").write_text("".join(sorted(f"{schema}\n" for schema in schemas)))


if __name__ == "__main__":
    main()
