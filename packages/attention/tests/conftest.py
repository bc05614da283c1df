import re

import pytest
import torch

# For these ops, the slowest contracts that need no GPU wait for the nightly tier. Those of torch.compile also
# run on a GPU, at the full tier.
SLOW = re.compile(
    r"test_(compile_\w+|opcheck|gradients_compiled|new_lengths|compiles)"
    r"\[(NSA|KVCompress|DSADenseBwd|IndexerKCache|FP8LightningIndexerPaged).*-(cpu|all|sm80)\]"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.fullmatch(item.name):
            item.add_marker(pytest.mark.nightly)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    return request.param
