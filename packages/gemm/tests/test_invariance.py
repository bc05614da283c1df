"""Under `set_batch_invariant`, a token's result is the same bits in any batch."""

from functools import partial

import pytest
import torch

from tileops import gemm
from tileops.core import dispatch, set_batch_invariant
from tileops.gemm.kernels.dense.persistent import PersistentConfig
from tileops.gemm.kernels.dense.split_k import SplitKConfig

pytestmark = pytest.mark.usefixtures("batch_invariant")

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
GROUPS = 3


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def integers(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape).to(dtype)


def scales(*shape):
    return torch.rand(shape) + 0.5


def dense(function, weights=1, dtype=BF16, less=0):
    def make(m, n, k):
        matrices = [normal(n, k - less, dtype=dtype) for _ in range(weights)]
        return [normal(m, k - less, dtype=dtype)], lambda x: function(x, *matrices)

    return make


def fp8(per):
    def make(m, n, k):
        columns = 1 if per == "row" else k // 128
        weight, scale = normal(n, k, dtype=FP8), scales(n // 128 if per == "block" else n, columns)
        tokens = [normal(m, k, dtype=FP8), scales(m, columns)]
        return tokens, lambda x, x_scale: gemm.fp8_linear(x, weight, x_scale, scale, per=per)

    return make


def int8(m, n, k):
    weight, scale = integers(0, 128, n, k, dtype=torch.int8), scales(n, 1)
    tokens = [integers(0, 128, m, k, dtype=torch.int8), scales(m, 1)]
    return tokens, lambda x, x_scale: gemm.int8_linear(x, weight, x_scale, scale)


def int4(m, n, k):
    packed = integers(-(2**31), 2**31, n // 64, k // 64, 512)
    factors = torch.stack([scales(k // 128, n), integers(0, 16, k // 128, n)], 2).to(BF16)
    return [normal(m, k)], lambda x: gemm.int4_linear(x, packed, factors)


def middle_group(x):
    """Offsets that give all rows to one group. The tests of `tileops.moe` mix groups."""
    return torch.tensor([0, len(x), len(x)], dtype=torch.int32)


def grouped(m, n, k):
    weight = normal(GROUPS, n, k)
    return [normal(m, k)], lambda x: gemm.grouped_linear(x, weight, middle_group(x))


def grouped_fp8(m, n, k):
    weight, scale = normal(GROUPS, n, k, dtype=FP8), scales(GROUPS, n // 128, k // 128)
    tokens = [normal(m, k, dtype=FP8), scales(m, k // 128)]
    return tokens, lambda x, x_scale: gemm.grouped_fp8_linear(x, weight, middle_group(x), x_scale, scale)


def mxfp4(m, n, k):
    blocks = integers(0, 256, GROUPS, n, k // 32, 16, dtype=torch.uint8)
    scale = integers(120, 128, GROUPS, n, k // 32, dtype=torch.uint8)
    return [normal(m, k)], lambda x: gemm.grouped_mxfp4_linear(x, blocks, middle_group(x), scale)


def by_columns(x, weight):
    return gemm.linear(x.T.contiguous().T, weight)


def a_matrix_each(x, weight):
    return gemm.bmm(x[:, None, :64], weight[:64, :64].expand(len(x), 64, 64))[:, 0]


def in_tf32(x, weight):
    torch.set_float32_matmul_precision("high")
    try:
        return gemm.linear(x, weight)
    finally:
        torch.set_float32_matmul_precision("highest")


# Each gives the inputs that have a row for each token, and the function of those.
LAYERS = {
    "linear": dense(gemm.linear),
    "epilogue": dense(
        lambda x, w: gemm.linear(x, w, w[0, : len(w)], activation="gelu", residual=x[:, : len(w)])
    ),
    "unaligned": dense(gemm.linear, less=1),
    "short_k": dense(lambda x, w: by_columns(x[:, :24], w[:, :24])),
    "by_columns": dense(by_columns),
    "gated": dense(gemm.gated_linear, weights=2),
    "gated_gelu": dense(partial(gemm.gated_linear, activation="gelu_tanh"), weights=2),
    "qkv": dense(lambda *inputs: torch.cat(gemm.qkv_linear(*inputs), 1), weights=3),
    "bmm": dense(a_matrix_each),
    "float32": dense(gemm.linear, dtype=torch.float32),
    "tf32": dense(in_tf32, dtype=torch.float32),
    "fp8_row": fp8("row"),
    "fp8_group": fp8("group"),
    "fp8_block": fp8("block"),
    "int8": int8,
    "int4": int4,
    "grouped": grouped,
    "grouped_fp8": grouped_fp8,
    "mxfp4": mxfp4,
}


def orders_of_summation(name, n, k, arch=90):
    """What decides the order, for each launch at many token counts."""
    found = set()
    for m in 1, 16, 33, 64, 128, 300, 1000, 8192:
        with torch.device("meta"):
            tokens, layer = LAYERS[name](m, n, k)
            choices = dispatch.explain(layer, *tokens, arch=arch)
        for choice in choices:
            config = choice.kernel.config
            is_sliced = hasattr(config, "cuts_k") and config.count_slices(choice.call.sizes) > 1
            is_split = is_sliced or getattr(config, "splits", 1) > 1
            kind = SplitKConfig if isinstance(config, PersistentConfig) else type(config)  # Both sum alike.
            found.add((kind, is_split, getattr(config, "unswapped", False)))
    return found


@pytest.mark.parametrize(("n", "k"), [(128, 8192), (4096, 7168)])
@pytest.mark.parametrize("name", LAYERS)
def test_one_order_serves_every_token_count_without_a_split(name, n, k):
    ((_, is_split, is_unswapped),) = orders_of_summation(name, n, k)
    assert not is_split
    assert not is_unswapped


def test_so_it_does_on_ampere():
    assert len(orders_of_summation("linear", 4096, 4096, arch=80)) == 1


@pytest.mark.parametrize("name", ["linear", "float32", "fp8_block"])
def test_no_choice_is_kept_across_the_switch(name):
    for enabled in True, False, True:
        set_batch_invariant(enabled)
        assert (len(orders_of_summation(name, 4096, 7168)) == 1) == enabled


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(290, 128, 1152, id="small"),
        pytest.param(5000, 4096, 7168, id="large", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("name", LAYERS)
def test_a_token_has_the_same_bits_in_any_batch(name, m, n, k):
    torch.manual_seed(0)
    with torch.device("cuda"):
        tokens, layer = LAYERS[name](m, n, k)
        whole = layer(*tokens)
        for count in 1, 40, *([7, 100, 256, 1500] if m > 1500 else []):
            rows = slice(m // 2 + 3, m // 2 + 3 + count)
            assert torch.equal(layer(*(tensor[rows] for tensor in tokens)), whole[rows]), count
