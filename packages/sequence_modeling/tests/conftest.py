import pytest

# Each op builds up to five programs, and the references unroll into large graphs. The slowest tests that
# need no GPU therefore wait for the nightly tier.
_NIGHTLY = (
    "-sm80]",
    "-all]",
    "test_gradients_of_every_variant",
    "test_compile_equal_blocks",
    "BwdOp-cpu]",
)


def pytest_collection_modifyitems(items):
    for item in items:
        ours = "sequence_modeling" in item.path.parts
        if ours and item.get_closest_marker("full") and any(part in item.name for part in _NIGHTLY):
            item.add_marker(pytest.mark.nightly)
