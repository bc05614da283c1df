import re

import pytest

# The contracts that take longest without a GPU, and of which the default tier has a close relative.
NIGHTLY = re.compile(
    r"test_compiles\[.*(?<!conv_gather)-sm80\]"
    r"|test_compiles\[.*(conv_gather|weight_grad_gather|bias_grad)-sm90\]"
    r"|test_new_lengths\[.*-all\]"
    r"|test_(compile_equal_blocks|compile_cold|gradients_(compiled|of_every_variant))\[Conv(Bwd|2dFwd)Op-cpu\]"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.parent.name == "convolution" and NIGHTLY.fullmatch(item.name):
            item.add_marker(pytest.mark.nightly)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
