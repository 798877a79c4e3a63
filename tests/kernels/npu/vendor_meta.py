"""Replays recorded calls on the real torch-npu wheel's schemas and meta functions.

    python vendor_meta.py WHEEL CALLS

It runs in a process of its own, because the vendor's file also overrides some aten kernels.
"""

import pickle
import sys
import types
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}


def load(wheel):
    library = torch.library.Library("npu", "FRAGMENT")
    schemas = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
    for entry in yaml.safe_load(schemas)["custom"]:
        library.define(entry["func"])
    for name, contents in {
        "": DTYPE_CODES,
        ".utils._error_code": {"ErrCode": MagicMock(), "ops_error": lambda _: ""},
        ".npu.utils": {
            "get_cann_version": lambda *_: "8.5.0",
            "_is_gte_cann_version": lambda *_: True,
        },
        ".npu._backends": {"get_soc_version": lambda: 220},
    }.items():
        sys.modules["torch_npu" + name] = module = types.ModuleType(name)
        vars(module).update(contents)
    namespace = {"__name__": "vendor"}
    exec(wheel.read("torch_npu/op_plugin/meta/_meta_registrations.py"), namespace)
    return library, namespace


def on_meta(tensor):
    return torch.empty_strided(
        tensor["shape"], tensor["stride"], dtype=tensor["dtype"], device="meta"
    )


def main(wheel, calls):
    _alive = load(zipfile.ZipFile(wheel))
    for name, args, kwargs, expected in pickle.loads(Path(calls).read_bytes()):
        args, kwargs = tree_map_only(
            types.SimpleNamespace, lambda t: on_meta(vars(t)), (args, kwargs)
        )
        try:
            results = tree_leaves(getattr(torch.ops.npu, name)(*args, **kwargs))
        except Exception as error:
            print(f"{name} rejected: {str(error).splitlines()[0]}")
            continue
        for found, wanted in zip(results, expected, strict=True):
            if wanted is not None and (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                print(f"{name} returns {found.dtype} {found.shape}, not {wanted}")


if __name__ == "__main__":
    main(*sys.argv[1:])
