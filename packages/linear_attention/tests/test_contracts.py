"""The tests that follow from the specs."""

from tileops.testing import contract_tests

CHUNKED = [
    f"{kind}{direction}Op" for kind in ("GDN", "KDA", "GLA", "DeltaNet") for direction in ("Fwd", "Bwd")
]
# At the largest row, which has 2**20 tokens times heads.
SCRATCH_MIB = dict(zip(CHUNKED, (300, 2100, 1100, 2400, 700, 1750, 150, 800), strict=True))

TestContracts = contract_tests(
    "linear_attention",
    lengths=("B", "S", "P"),
    at_most={"H": 3, "R": 3, "L": 2},
    # GLA and DeltaNet run the code of these.
    in_full=("GDNFwdOp", "GDNBwdOp", "KDAFwdOp", "KDABwdOp", "GDNDecodeFwdOp", "KDADecodeFwdOp"),
    scratch={name: size * 2**20 for name, size in SCRATCH_MIB.items()},
    spreading=dict.fromkeys(CHUNKED, "A chunk's GEMMs multiply each of its tokens by the mask's zeros."),
)
