"""What each layer of a model is stored as, and which kernel will run it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from .._utils.devices import local_part
from .._utils.tables import format_bytes, format_table, printable
from ..decoder.fuse import BlockSummary, block_summaries, last_obstacle
from ..kernels import choose_kernel
from ..layers import Slot, SlotKind, Survey, slots
from ..tensor import AffineQuantizedTensor

LOOKUP = "lookup"  # in place of a kernel, for an embedding


class LayerSummary(NamedTuple):
    name: str
    scheme: str  # "float" for a layer that is not quantized
    bytes: int
    kernel: str
    reason: str  # why the layer is in float or on the slow path; otherwise empty


class Summary(list[LayerSummary]):
    """One record per linear layer and quantized embedding. Prints as a table, with totals."""

    total_bytes = 0
    float_bytes = 0
    embeddings = 0  # how many of the records are quantized embeddings
    blocks: tuple[BlockSummary, ...] = ()  # after `fuse_blocks_`
    last_pass = ""  # why the latest pass left the fused blocks aside, if it did

    def fusion(self) -> list[str]:
        """What `fuse_blocks_` achieved, and each reason that stopped it, as lines."""
        fused = Counter(block.fusion for block in self.blocks if block.fusion != "none")
        lines = [f"{count} of {len(self.blocks)} blocks {how}" for how, count in fused.items()]
        names: dict[str, list[str]] = {}
        for block in self.blocks:
            if block.fusion == "none":
                names.setdefault(block.reason, []).append(block.name or "the model")
        for reason, (first, *others) in names.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"not fused: {first}{more}, since {reason}")
        if self.last_pass:
            lines.append(f"the last pass was not fused, since {self.last_pass}")
        return list(map(printable, lines))

    def totals(self) -> str:
        quantized = sum(layer.scheme != "float" for layer in self) - self.embeddings
        tables = f", and {self.embeddings} embedding{'s' * (self.embeddings > 1)}"
        return (
            f"{quantized} of {len(self) - self.embeddings} linear layers quantized"
            f"{tables if self.embeddings else ''}; "
            f"{format_bytes(self.total_bytes)} of parameters, "
            f"{self.float_bytes / max(self.total_bytes, 1):.0%} of it in float"
        )

    def __repr__(self) -> str:
        rows = ((*layer[:2], f"{layer.bytes:,}", *layer[3:]) for layer in self)
        return "\n".join((format_table(LayerSummary._fields, rows), self.totals(), *self.fusion()))


def summary(model: nn.Module) -> Summary:
    """What each linear layer and quantized embedding is stored as, and what will run it.

    Args:
        model: any module, quantized or not.

    Returns:
        A list of records with `name`, `scheme`, `bytes`, `kernel`, and the `reason` why a layer
        is in float or on the slow path. It prints as a table, with totals for the model. After
        `fuse_blocks_`, its `blocks` give each block's `name`, `fusion` and `reason`.

    Example:
        >>> slow = [layer.name for layer in summary(model) if layer.kernel == "reference"]
    """
    survey = Survey(model)
    result = Summary(_describe_all(survey))
    result.embeddings = sum(layer.kernel == LOOKUP for layer in result)
    result.blocks, result.last_pass = tuple(block_summaries(model)), last_obstacle(model) or ""
    for parameter in map(local_part, model.parameters()):
        result.total_bytes += parameter.nbytes
        if not isinstance(parameter, AffineQuantizedTensor):
            result.float_bytes += parameter.nbytes
    return result


def _describe_all(survey: Survey) -> Iterator[LayerSummary]:
    """A quantized table's bytes stand at its first holder alone."""
    tables: set[int] = set()
    for slot in slots(survey.model, embeddings=True):
        weight, is_table = local_part(slot.weight), slot.kind is SlotKind.EMBEDDING
        if not is_table:
            record = _describe(slot, survey)
        elif isinstance(weight, AffineQuantizedTensor):
            record = LayerSummary(slot.name, weight.scheme, weight.nbytes, LOOKUP, "")
        else:
            continue
        if id(slot.weight) in tables:
            record = record._replace(bytes=0)
        elif record.scheme != "float" and (is_table or slot.is_tied_to_embedding):
            tables.add(id(slot.weight))
        yield record


def _describe(slot: Slot, survey: Survey) -> LayerSummary:
    name, module, weight = slot.name, slot.module, local_part(slot.weight)
    if isinstance(weight, AffineQuantizedTensor):
        operands = weight.input_rule(), weight.packed_weight()
        kernel, reason = choose_kernel(weight.device, *operands)
        route = kernel.describe(*operands, weight.dtype)
        return LayerSummary(name, weight.scheme, weight.nbytes, route, reason or "")
    why = survey.reason_for_float(module, slot.path) or survey.cut_layers.get(module)
    if hasattr(module, "quantization_scheme"):
        why = "unpacked by compressed-tensors"
    return LayerSummary(name, "float", weight.nbytes, "torch", why or "not selected")
