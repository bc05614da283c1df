"""The tests that follow from the specs."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "attention",
    lengths=("B", "S", "N", "W", "P", "L"),
    at_most={"B": 4, "G": 2, "R": 3, "W": 9, "P": 40, "Z": 32, "M": 11},
    unrepeatable=["backward_fused"],
    scratch={"DSADenseBwdOp": 40 * 2**20},  # The gradient of 8192 keys, in float64.
    spreading={
        f"{name}{kind}Op": "Of the keys that a row does not see, some are multiplied by 0."
        for name in ("NSAVarlen", "NSACompressedVarlen", "GQADenseDropout")
        for kind in ("Fwd", "Bwd")
    },
    # Those of torch.compile also run on a GPU, at the full tier.
    nightly=[
        r"(compile\w+|opcheck)"
        r"\[(NSA|KVCompress|DSADenseBwd|IndexerKCache|FP8LightningIndexerPaged).*-(cpu|sm80)\]"
    ],
    inert={
        "SDPAFwdOp.enable_gqa": "As in torch, it only permits fewer KV heads than query heads.",
        **{
            f"GQA{layout}{kind}Op.deterministic": "It only frees the order of the backward pass's sums."
            for layout in ("Dense", "Varlen")
            for kind in ("Fwd", "LseFwd", "Bwd")
        },
    },
)
