"""The loop of gradient descent, and running a block with differentiable stand-ins."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..._compat.shadowing import replaced_forward
from ..._utils import ranks
from ..._utils.trees import first_tensor
from ..options import CalibrationOptions

Item = TypeVar("Item")


def count_steps(
    items: int, epochs: float, device: torch.device, options: CalibrationOptions
) -> int:
    """Every rank must take the same number, however many items it has."""
    most_items = torch.tensor(items, device=device)
    ranks.max_(most_items)
    return max(int(epochs * most_items), options.min_steps)


class Descent:
    """Adam, with a warm-up and a cosine decay. Gradients are summed over the ranks."""

    def __init__(self, param_groups: list[dict], steps: int, options: CalibrationOptions) -> None:
        def warmup_then_cosine(step: int) -> float:
            warmup = (step + 1) / options.warmup_steps
            return min(warmup, (1 + math.cos(math.pi * step / steps)) / 2)

        self._tensors = [tensor for group in param_groups for tensor in group["params"]]
        self._optimizer = torch.optim.Adam(param_groups, eps=1e-20)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, warmup_then_cosine)
        self._zero_gradients()

    def step(self, normalized: bool = False) -> None:
        """With `normalized`, every step's gradient counts alike, whatever its size."""
        gradients = [tensor.grad for tensor in self._tensors if tensor.grad is not None]
        ranks.sum_(*gradients)
        if normalized and (size := float(nn.utils.get_total_norm(gradients))) > 0:
            for gradient in gradients:
                gradient.div_(size)
        self._optimizer.step()
        self._schedule.step()
        self._zero_gradients()

    def has_diverged(self) -> bool:
        return not all(tensor.isfinite().all() for tensor in self._tensors)

    def _zero_gradients(self) -> None:
        for tensor in self._tensors:
            tensor.grad = torch.zeros_like(tensor)


def shuffled_forever(items: list[Item], seed: int) -> Iterator[Item]:
    """Epoch after epoch. Without items, it ends at once."""
    generator = torch.Generator().manual_seed(seed)
    while items:
        order = torch.randperm(len(items), generator=generator, device="cpu").tolist()
        yield from (items[index] for index in reversed(order))


def standing_in(
    layer: nn.Module, product: Callable[[Tensor], Tensor]
) -> AbstractContextManager[None]:
    """For a while, `product` takes the place of the layer's matmul. Its bias is still added."""

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        x = first_tensor((args, kwargs))
        y = product(x) if x.dim() > 1 else product(x[None])[0]
        return y + bias if isinstance(bias := layer.bias, Tensor) else y

    return replaced_forward(layer, forward)
