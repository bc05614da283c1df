"""Which axes a spec's ``splits`` come to in a call."""

from pathlib import Path

import pytest
import torch

from tileops.manifest import instantiate, parse_specs
from tileops.manifest.splits import cuts_of

DISTANCE = (Path(__file__).parent / "distance.yaml").read_text()


@pytest.mark.parametrize(
    ("splits", "changes", "expected"),
    [
        ("[P, C]", {}, [{"x": 0, "dist": 0}, {"means": 0, "dist": 1}]),
        ("[P, C]", {"P": 1}, [{"means": 0, "dist": 1}]),
        ("[D]", {}, []),
        ("[{along: D, sums: true}]", {}, [{"x": 1, "means": 1}]),
        ("[{along: P, when: x_by_column}]", {}, []),
        ("[{along: P, when: x_by_column}]", {"x_by_column": True}, [{"x": 1, "dist": 0}]),
    ],
)
def test_the_axes_follow_from_the_shapes(splits, changes, expected):
    spec = parse_specs(DISTANCE.replace("    outputs:", f"    splits: {splits}\n    outputs:"))[
        "DistanceFwdOp"
    ]
    indices = {"P": 4, "C": 6, "D": 8, "T": torch.float16, **changes}
    call = instantiate(spec, {"x_by_column": indices.pop("x_by_column", False)}, indices)
    assert [cut.axes for cut in cuts_of(call)] == expected
