"""Finding the weights that a module computes with itself, without calling their layers.

`quantize_` has no input to run the model on, so this reads the source of `forward` and of the
methods that it calls. A use needs floats only if a quantized weight is sure to refuse it.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, nn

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


class DirectUse(NamedTuple):
    owner: nn.Module  # whose code names the weight
    layer: nn.Linear
    float_operation: str | None  # what the owner does with it that needs floats, if anything


def direct_uses(model: nn.Module) -> Iterator[DirectUse]:
    for owner in model.modules():
        for path, operation in _uses_by(type(owner)).items():  # type: ignore[arg-type]
            try:
                layer = owner.get_submodule(path)
            except AttributeError:  # a layer that only other configurations have
                continue
            if isinstance(layer, nn.Linear):
                yield DirectUse(owner, layer, operation)


@lru_cache(maxsize=1024)
def _uses_by(kind: type) -> dict[str, str | None]:
    """By the path from a module of this class to the weight's layer, which may be empty."""
    uses: dict[str, str | None] = {}
    for tree in _forward_code(kind):
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for node in parents:
            if isinstance(node, ast.Attribute) and node.attr == "weight":
                dotted = ast.unparse(node.value).replace("[", ".").replace("]", "")
                root, _, path = dotted.partition(".")
                if root == "self":
                    uses[path] = uses.get(path) or _float_use(node, parents)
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
