import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import relative_error

from torchao_npu.transforms import (
    Transform,
    flat_orthogonal,
    kronecker_shape,
    make_rotation,
    server_shape,
)


@pytest.mark.parametrize("width", [1, 7, 576, 3584, 4099, 11008, 29568])
@pytest.mark.parametrize("kind", ["kronecker", "heads", "block"])
def test_a_rotated_layer_gives_the_float_output(kind, width):
    rotation = make_rotation(kind, width, head_dim=64)
    x, weight = torch.randn(3, width), torch.randn(5, width)
    rotated = rotation.apply_to_weight(weight)
    assert relative_error(rotation.apply(x) @ rotated.T, x.double() @ weight.double().T) < 1e-5
    assert relative_error(rotation.restore_weight(rotated), weight) < 1e-5


@given(st.integers(1, 9), st.integers(2, 9), st.integers(0, 1))
def test_the_transform_is_scales_times_a_kronecker_product(rows, columns, padding):
    width = rows * columns - padding
    left, right = (torch.randn(n, n) + 5 * torch.eye(n) for n in (rows, columns))
    transform = Transform(width, rows, columns, left, right, torch.rand(width) + 0.5)
    dense = transform.pre_scale[:, None] * torch.kron(left, right)[:width]
    x, weight = torch.randn(2, 4, width)
    assert relative_error(transform.apply(x), x.double() @ dense.double()) < 1e-5
    assert (
        relative_error(transform.apply(x) @ transform.apply_to_weight(weight).T, x @ weight.T)
        < 1e-3
    )


@pytest.mark.parametrize("size", [*range(1, 41), 52, 56, 86, 100, 112, 168, 176])
def test_factors_are_orthogonal_and_flat(size):
    matrix = flat_orthogonal(size)
    assert np.allclose(matrix @ matrix.T, np.eye(size))
    limit = 1 if size <= 2 or size % 4 == 0 else 2**0.5  # Hadamard where one can exist
    assert abs(matrix).max() * size**0.5 <= limit + 1e-9


def test_shapes_are_the_servers_where_its_kernel_allows():
    known = {4096: (64, 64), 5120: (64, 80), 11008: (86, 128), 25600: (160, 160)}
    assert {width: kronecker_shape(width) for width in known} == known
    for width in (4864, 18944):
        rows, columns = kronecker_shape(width)
        assert server_shape(width) is None and rows * columns == width and columns % 8 == 0


def test_an_outlier_is_spread_and_the_seed_alone_picks_the_signs():
    spike = torch.eye(576)[:1]
    first, again, other = (make_rotation("kronecker", 576, seed=s).apply(spike) for s in (1, 1, 2))
    assert first.abs().max() == pytest.approx(1 / 24)
    ones = torch.ones(1, 576)
    assert torch.equal(first, again) and other.abs().max() == pytest.approx(1 / 24)
    assert not torch.equal(*(make_rotation("kronecker", 576, seed=s).apply(ones) for s in (1, 2)))
