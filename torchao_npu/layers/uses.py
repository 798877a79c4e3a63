"""Finding the weights that a module computes with itself, in ways that need floats.

`quantize_` has no input to run the model on, so this reads the source of `forward` and of the
methods that it calls. It reports only what a quantized weight is sure to refuse.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from torch import Tensor

_TRANSPOSES = {"T", "mT", "t", "transpose"}
_CONVERSIONS = {
    *("bfloat16", "clone", "contiguous", "cpu", "cuda", "data", "detach", "float", "half"),
    *("to", "type", "type_as"),
}
_SUPPORTED_METHOD = re.compile(
    r"chunk|copy_|data_ptr|dequantize|dim|div_|element_size|get_device|is_\w+|matmul|mm|mul_"
    r"|narrow|nelement|numel|permute|requires_grad_|size|split|stride"
)
_FLOAT_FUNCTION = re.compile(
    r"abs|cat|concat|conv\dd|einsum|embedding|mean|norm|normalize|sigmoid|softmax|stack|sum|tanh"
)


@lru_cache(maxsize=1024)
def float_uses(kind: type) -> dict[str, str]:
    """What modules of this class do to a `weight` that needs floats, by the path to its layer.

    The path is empty for the module's own weight, which is taken to be (out, in).
    """
    uses: dict[str, str] = {}
    for tree in _forward_code(kind):
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for node in parents:
            if isinstance(node, ast.Attribute) and node.attr == "weight":
                root, _, path = ast.unparse(node.value).partition(".")
                if root == "self" and (use := _float_use(node, parents)):
                    uses.setdefault(path.replace("[", ".").replace("]", ""), use)
    return uses


def _forward_code(kind: type) -> Iterator[ast.AST]:
    """`forward` and the methods that it names, as far as they mention a weight and have source."""
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        method: Any = inspect.getattr_static(kind, waiting.pop(), None)
        if not inspect.isfunction(method):
            continue
        names = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())
        waiting += sorted(set(names) - seen)
        seen.update(names)
        if "weight" in names:
            try:
                yield ast.parse(textwrap.dedent(inspect.getsource(method)))
            except (OSError, SyntaxError):
                continue


def _float_use(node: ast.AST, parents: dict[ast.AST, ast.AST], flipped: bool = False) -> str | None:
    """Follows the weight outwards through its expression. `flipped` if it now reads (in, out)."""
    match user := parents[node]:
        case ast.Attribute(attr=name) if name in _TRANSPOSES | _CONVERSIONS:
            call = parents[user]
            result = call if isinstance(call, ast.Call) and call.func is user else user
            return _float_use(result, parents, flipped ^ (name in _TRANSPOSES))
        case ast.Attribute(attr=name):
            supported = _SUPPORTED_METHOD.fullmatch(name)
            return name if callable(getattr(Tensor, name, None)) and not supported else None
        case ast.BinOp(op=ast.MatMult()):
            return None if (user.right is node) == flipped else "a matmul along its outputs"
        case ast.BinOp() | ast.UnaryOp(op=ast.USub()):
            return "arithmetic"
        case ast.Subscript(slice=index) if index is not node:
            parts = index.elts if isinstance(index, ast.Tuple) else [index]
            return None if all(isinstance(part, ast.Slice) for part in parts) else "indexing"
        case ast.List() | ast.Tuple() if isinstance(parents[user], ast.Call):
            return _float_use(user, parents, flipped)
        case ast.Call(func=ast.Attribute(attr="matmul" | "mm"), args=[*_, last]) if last is node:
            return None if flipped else "a matmul along its outputs"
        case ast.Call(func=ast.Attribute(attr="linear")) if flipped:
            return "a matmul along its outputs"
        case ast.Call(func=ast.Attribute(attr=name)) if _FLOAT_FUNCTION.fullmatch(name):
            return name
    return None
