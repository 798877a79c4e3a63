"""Run by torchrun on two gloo ranks. Rank 0 writes what it measured into the given folder."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import CONFIGS, relative_error, tiny_model, token_ids
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.quantization import quantize_

import torchao_npu as tn

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "attention_bias": True}
# Every rank holds the whole of each rotation, which only a toy model's weights would not dwarf.
WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 256, "num_hidden_layers": 1}
IDS = token_ids(4, 32)


def sharded(model, mesh, source=None):
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns}
    plan |= {
        f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")
    }
    return parallelize_module(model, mesh, plan, src_data_rank=source)


def adapted(model, config):
    quantize_(model, tn.for_tensor_parallel(model, config, 2), filter_fn=None)
    return model


@torch.enable_grad()
def gradient(model):
    x = torch.linspace(-1, 1, 512).view(1, 2, 256).requires_grad_()
    return torch.autograd.grad(model.model.layers[0].mlp(x).square().sum(), x)[0]


def held_bytes(model):
    weights = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    quantized = (w for w in weights if isinstance(w, tn.AffineQuantizedTensor))
    return sum(t.untyped_storage().nbytes() for w in quantized for t in w._inner().values())


def refusal(call):
    try:
        call()
    except (ValueError, NotImplementedError) as error:
        return str(error)


@torch.no_grad()
def main(folder):
    mesh, results = init_device_mesh("cpu", (2,)), {}
    exact = tiny_model(**SIZES)
    wanted = exact(IDS).logits
    for name, config in (*CONFIGS.items(), ("calibrated", CONFIGS["w4a4"])):
        model = copy.deepcopy(exact)
        if name == "calibrated":
            options = {"effort": "best", "average_bits": 4.5, "tensor_parallel_size": 2}
            tn.calibrate_(model, config, [token_ids(13, 64, seed=1)], **options)
            for rank in (0, 1):  # the later one must not replace the other's weights with nothing
                if rank == dist.get_rank():
                    tn.save_pretrained(model, folder / "whole", overwrite=True)
                dist.barrier()
            torch.save(model.state_dict(), folder / f"calibrated-{dist.get_rank()}.pt")
        else:
            adapted(model, config)
        whole, slope = model(IDS).logits, gradient(model)
        split = sharded(model, mesh)(IDS).logits
        errors = [relative_error(logits, wanted) for logits in (whole, split)]
        results[name] = {"errors": errors, "gradient": relative_error(gradient(model), slope)}
        dcp.save(model.state_dict(), checkpoint_id=folder / name)
        torch.save(whole, folder / name / f"logits-{dist.get_rank()}.pt")
    for name, config in CONFIGS.items():
        wide = adapted(tiny_model(**WIDE), config)
        whole_bytes = held_bytes(wide)
        results[name]["share"] = held_bytes(sharded(wide, mesh)) / whole_bytes
    layer, x = tn.SplitLinear(model.model.layers[0].self_attn.q_proj), torch.randn(3, 256)
    results["schemes"] = [layer.scheme for layer in tn.summary(model)]
    results["split"] = torch.equal(layer.matmul(layer.quantize(x)), layer.linear(x))
    other = sharded(adapted(tiny_model(seed=1, **SIZES), CONFIGS["w4a4"]), mesh)
    dcp.load(
        other.state_dict(), checkpoint_id=folder / "calibrated", planner=tn.load_planner(other)
    )
    results["reloaded"] = torch.equal(other(IDS).logits, split)
    results["save"] = refusal(lambda: tn.save_pretrained(other, folder / "never"))
    results["scatter"] = refusal(lambda: sharded(adapted(copy.deepcopy(exact), config), mesh, 0))
    quantize_(unadapted := copy.deepcopy(exact), CONFIGS["w4a4"], filter_fn=tn.skip_head)
    results["unadapted"] = refusal(lambda: sharded(unadapted, mesh))
    results["order"] = refusal(lambda: quantize_(sharded(exact, mesh), CONFIGS["w4a4"]))
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
