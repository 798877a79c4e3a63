"""Factorizations, which run on the CPU unless the device is known to have them."""

import torch
from torch import Tensor


def on_host(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_cuda else matrix.cpu()


def damped_cholesky(gram: Tensor, damping: float) -> Tensor:
    """Lower `L` with `L @ L.T = gram + d * I`, where `d` is a share of the mean diagonal."""
    matrix = on_host(gram).clone()
    extra = damping * float(matrix.diagonal().mean()) or 1.0
    while True:  # rounding can leave a singular statistic slightly indefinite
        matrix.diagonal().add_(extra)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return factor.to(gram.device)
        extra *= 4


def damped_solve(gram: Tensor, damping: float, right_side: Tensor) -> Tensor:
    factor = damped_cholesky(on_host(gram), damping)
    return torch.cholesky_solve(on_host(right_side), factor).to(gram.device)


def power(symmetric: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(symmetric)
    return (vectors * values**exponent) @ vectors.mT
