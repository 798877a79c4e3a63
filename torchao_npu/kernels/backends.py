"""Which back end serves a device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from .operands import Norm, PackedWeight, TokenRule
from .prepared import Prepared

BACKENDS = ("reference", "cpu", "cuda", "npu")

forced_backend: ContextVar[str | None] = ContextVar("torchao_npu_backend", default=None)


class Backend(Protocol):
    """What each back-end module offers. `reference.py` documents the functions.

    A back end may add:
    - `simulated() -> bool`: true when its kernels run on CPU tensors, so it may be forced there.
    - `add_quantize(x, residual, rule, norm)`: `quantize(x + residual, ...)`, and that sum.
    - `linear(x, rule, weight, bias)`: `quantize` and `matmul` in one.
    - `prepare(rule, weight)`: a `Prepared` layer with less overhead than the general one.
    - `grouped_matmul(...)` for the experts that `takes_groups(experts, bits, dtype)` accepts.
    - `PACKS_CODES = True`: its 4-bit token codes are int32 words of eight, low nibble first.
    """

    def unavailable_reason(self) -> str | None: ...

    def rejects(self, weight: PackedWeight) -> str | None: ...

    def route(self, rule: TokenRule, weight: PackedWeight, dtype: torch.dtype) -> str: ...

    def quantize(
        self, x: Tensor, rule: TokenRule, norm: Norm | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def matmul(
        self,
        codes: Tensor,
        token_scale: Tensor,
        bits: int,
        weight: PackedWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor: ...


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's quantized layers on "reference", "cpu", "cuda" or "npu", or raise."""
    if name not in BACKENDS:
        raise ValueError(f"The back end must be one of {BACKENDS}, not {name!r}.")
    if reason := unavailable_reason(name):
        raise RuntimeError(f"The {name} back end is unavailable: {reason}")
    token = forced_backend.set(name)
    try:
        yield
    finally:
        forced_backend.reset(token)


@cache
def load_backend(name: str) -> Backend:
    return cast(Backend, import_module(f".{name}", __package__))


def unavailable_reason(name: str) -> str | None:
    if name not in BACKENDS:
        return f"torchao_npu has no integer kernel for {name} devices."
    return load_backend(name).unavailable_reason()


def choose_backend(
    device: torch.device, weight: PackedWeight | None = None
) -> tuple[Backend, str | None]:
    """The back end for tensors on `device`, and the reason if it is a slow fallback.

    Whatever multiplies by a weight passes it here, since a back end may not read its layout.
    """
    forced = forced_backend.get()
    if forced is None:
        reason = unavailable_reason(name := device.type)
        if reason is None and weight is not None:
            reason = load_backend(name).rejects(weight)
        return load_backend("reference" if reason else name), reason
    backend = load_backend(forced)
    if forced not in ("reference", device.type) and not is_simulated(backend):
        raise RuntimeError(
            f"The {forced} back end cannot serve a weight on {device}; "
            f"move the model with .to({forced!r})."
        )
    if weight is not None and (reason := backend.rejects(weight)):
        raise ValueError(f"The {forced} back end cannot serve this weight: {reason}")
    return backend, None


def is_simulated(backend: Backend) -> bool:
    return hasattr(backend, "simulated") and backend.simulated()


def backend_for(device: torch.device, weight: PackedWeight | None = None) -> Backend:
    """`choose_backend` for code that is about to run a kernel: a fallback is announced."""
    backend, reason = choose_backend(device, weight)
    if reason:
        _announce_slow_path(reason)
    return backend


def prepare(device: torch.device, rule: TokenRule, weight: PackedWeight) -> Prepared:
    backend = backend_for(device, weight)
    if hasattr(backend, "prepare"):
        return backend.prepare(rule, weight)
    return Prepared(backend, rule, weight)


@cache
def _announce_slow_path(reason: str) -> None:
    warnings.warn(
        f"torchao_npu is on its slow reference path: {reason}", RuntimeWarning, stacklevel=2
    )
