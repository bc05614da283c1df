"""The tests that follow from the specs."""

from tileops.testing import contract_tests

SCRATCH = 96 * 2**20  # Packed copies of the images, and float32 partial sums for each CTA.

TestContracts = contract_tests(
    "convolution",
    lengths=("W",),
    at_most={"B": 2, "D": 3, "H": 5, "KD": 2, "KH": 3, "KW": 3},
    in_full=("Conv2dFwdOp", "ConvFwdOp", "ConvBwdOp"),  # The other ranks differ only in their views.
    scratch=dict.fromkeys(("ConvFwdOp", "ConvBwdOp", "Conv2dFwdOp", "Conv3dFwdOp"), SCRATCH),
    spreading={"ConvBwdOp": "The kernels multiply zeros beyond the gradient's edge. See test_kernels.py."},
    # The default tier has a close relative of each.
    nightly=(
        r"compiles\[.*(?<!conv_gather)-sm80\]",
        r"compiles\[.*(conv_gather|weight_grad_gather|bias_grad)-sm90\]",
        r"(compile_equal_blocks|compile_cold|gradients_(compiled|of_a_variant))\[Conv(Bwd|2dFwd)Op-",
    ),
)
