import pytest
import torch

from torchao_npu.kernels.cpu import library


@pytest.fixture(params=library.paths or ["missing"], scope="module")
def path(request):
    """Each instruction set that this processor has. Fails if the extension is not built."""
    library.require()
    with library.use_path(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
