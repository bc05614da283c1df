import re

import pytest

# Each op builds up to five programs, and the references unroll into large graphs. The slowest tests that
# need no GPU therefore wait for the nightly tier. Those of torch.compile also run on a GPU, at the full tier.
_NIGHTLY = re.compile(r"-(sm80|all)\]|(Engram|MHCPre)\w+-cpu\]")


def pytest_collection_modifyitems(items):
    for item in items:
        ours = "sequence_modeling" in item.path.parts
        if ours and item.get_closest_marker("full") and _NIGHTLY.search(item.name):
            item.add_marker(pytest.mark.nightly)
