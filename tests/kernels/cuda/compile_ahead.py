"""Compiles, without a GPU, the kernels that the back end would launch. Prints them as JSON.

python compile_ahead.py 90
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchao_npu.kernels import Norm, PackedWeight, TokenRule
from torchao_npu.kernels.cuda import operators
from torchao_npu.layouts import LAYOUTS

POINTERS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int32": "i32", "int8": "i8"}
compiled = {}


def compile_instead(kernel, grid, *arguments, **options):
    signature, constants, aligned = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        name = parameter.name
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        if isinstance(value, torch.Tensor):
            signature[name] = "*" + POINTERS[str(value.dtype).removeprefix("torch.")]
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
        whole = isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize
        if whole or isinstance(value, torch.Tensor):
            aligned[index,] = [["tt.divisibility", 16]]
    key = repr((kernel.__name__, signature, constants, aligned, options))
    if key not in compiled:
        target = GPUTarget("cuda", int(sys.argv[1]), 32)
        source = ASTSource(kernel, signature, constants, aligned)
        binary = triton.compile(source, target, options | {"enable_fp_fusion": False})
        compiled[key] = {
            "name": kernel.__name__,
            "shared": binary.metadata.shared,
            "int8_tensor_cores": bool(re.search(r"mma.*\.s8\.s8", binary.asm["ptx"])),
        }


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


operators._launch = compile_instead
for name, layout in LAYOUTS.items():
    stored = {k: empty(*s, dtype=d) for k, (s, d) in layout.signatures(4096, 4096).items()}
    weight = PackedWeight(name, 4096, 4096, **stored, bias_correction=empty(4096))
    for count in (1, 2, 16, 17, 64, 128, 129, 4096):
        codes = empty(count, 4096, dtype=torch.int8)
        operators.matmul(codes, empty(count), 8, weight, None, torch.bfloat16)
for rows, columns, bits in ((64, 64, 4), (112, 128, 8), (1, 4096, 8)):
    width = rows * columns
    factors = (
        (empty(rows, rows), empty(columns, columns))
        if rows > 1
        else (None, None, empty(1), empty(1))
    )
    rule = TokenRule(width, rows, columns, bits, 1.0, empty(width), empty(width), *factors)
    for norm in (None, Norm(empty(width), empty(width), 1e-5)):
        operators.quantize(empty(3, width, dtype=torch.bfloat16), rule, norm)
print(json.dumps(list(compiled.values())))
