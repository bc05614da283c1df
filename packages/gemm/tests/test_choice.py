"""Which kernel a call gets, how many programs a model needs, and what is copied. None of it needs a GPU."""

import pytest
import torch

from tileops.core import DeviceFacts, building_for, dispatch, plan, stated_facts
from tileops.core.check import check
from tileops.core.program import programs_for
from tileops.gemm import (
    BmmFwdOp,
    GatedLinearFwdOp,
    GemmFP8FwdOp,
    GemmFwdOp,
    GemmW4A16FwdOp,
    GroupedGemmFP8FwdOp,
    LinearFwdOp,
)
from tileops.gemm.kernels.common import cost_model
from tileops.testing.memory import Watch


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def choice(m, n, k, arch=90):
    (only,) = dispatch.explain(GemmFwdOp(), meta(m, k), meta(n, k), arch=arch)
    return only


@pytest.mark.parametrize(
    ("m", "n", "k", "arch", "key"),
    [
        (4096, 4096, 4096, 90, "gemm_tma"),
        (16, 4096, 4096, 90, "gemm_split_k"),
        (128, 2112, 7168, 90, "gemm_split_k"),
        (4096, 50257, 768, 90, "gemm_split_k"),
        (1, 4096, 4096, 90, "gemv"),
        (1, 4096, 4096, 80, "gemv"),
        (1, 4096, 64, 90, "gemm_split_k"),
        (4096, 4096, 4095, 90, "gemm_padded"),
        (4096, 4096, 27, 90, "gemm_small"),
        (4096, 4096, 43, 90, "gemm_padded"),
        (4096, 4096, 58, 90, "gemm_cp_async"),
        (176, 1328, 27704, 90, "gemm_long_k"),
        (32768, 4096, 4095, 90, "gemm_padded"),
        (4096, 768, 50257, 90, "gemm_padded"),
        (128, 128, 2**20 + 1, 90, "gemm_cp_async"),
        (1024, 16, 16384, 90, "gemm_long_k"),
        (256, 256, 16384, 90, "gemm_long_k"),
        (1, 16, 16384, 90, "gemv"),
        (4096, 4096, 4095, 80, "gemm_cp_async"),
        (8, 8, 0, 90, "gemm_cp_async"),
        (4096, 4096, 4096, 120, "gemm_cp_async"),
    ],
)
def test_the_kernel_of_a_call(m, n, k, arch, key):
    assert choice(m, n, k, arch).key == key


@pytest.mark.parametrize("sm_count", [78, 114, 132])
def test_block_n_fills_the_last_wave_of_any_gpu(sm_count):
    sizes = cost_model.Sizes(sm_count, batch=1, m=128, n=176 * sm_count, k=4096)
    _, block_n = cost_model.best_persistent_block_n(sizes, range(64, 257, 16))
    assert block_n == 176


@pytest.mark.parametrize("sm_count", [78, 132])
@pytest.mark.parametrize(
    ("n", "k"),
    [
        (128, 8192),
        (1024, 4096),
        (2112, 7168),
        (6144, 4096),
        (21843, 1024),
        (864, 8191),
        (768, 50257),
        (256, 16384),
        (16, 16384),
    ],
)
def test_every_length_together_takes_at_most_twelve_programs(n, k, sm_count):
    facts = DeviceFacts(90, sm_count, stated_facts(90).smem_budget)
    with programs_for(facts) as programs:
        for m in (*range(1, 300), *range(300, 8193, 31)):
            GemmFwdOp()(meta(m, k), meta(n, k))
    assert 3 <= len(programs) <= 12


def allocated_beyond_the_output(op, *inputs):
    with building_for(stated_facts(90), compile=False), dispatch.eager(), Watch() as watch:
        output = op(*inputs)
    return watch.allocated - output.nbytes


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (GemmFwdOp(), (meta(64, 256).T, meta(512, 64))),
        (GemmFwdOp(trans_b=False), (meta(256, 64), meta(512, 64).T)),
        (GemmFwdOp(), (meta(256, 192)[:, 64:128], meta(512, 128)[:, 64:])),
        (BmmFwdOp(), (meta(100, 8, 64).transpose(0, 1), meta(100, 8, 64).permute(1, 2, 0))),
        (BmmFwdOp(), (meta(8, 100, 64), meta(64, 32).expand(8, 64, 32))),
        (BmmFwdOp(), (meta(8, 100, 56), meta(56, 33).expand(8, 56, 33))),
        (BmmFwdOp(), (meta(8, 100, 63), meta(32, 63).T.expand(8, 63, 32))),
        (LinearFwdOp(), (meta(2, 50, 192)[..., 64:128], meta(512, 64))),
    ],
)
def test_a_view_is_read_in_place(op, inputs):
    assert allocated_beyond_the_output(op, *inputs) == 0


@pytest.mark.parametrize("a", [meta(256, 65)[:, 1:], meta(256, 128)[:, ::2], meta(64).expand(256, 64)])
def test_a_view_that_no_kernel_can_read_is_copied(a):
    assert allocated_beyond_the_output(GemmFwdOp(), a, meta(512, 64)) == a.nbytes


@pytest.mark.parametrize("m", [1, 16, 200, 4096])
def test_an_aligned_gemm_takes_no_scratch(m):
    assert allocated_beyond_the_output(GemmFwdOp(), meta(m, 4096), meta(1024, 4096)) == 0
    assert allocated_beyond_the_output(GatedLinearFwdOp(), meta(m, 4096), *meta(2, 1024, 4096)) == 0


def test_only_an_operand_of_unaligned_rows_is_padded():
    assert allocated_beyond_the_output(GemmFwdOp(trans_b=False), meta(100, 255), meta(255, 64)) == 100 * 512
    shared = meta(256, 33).expand(8, 256, 33)
    assert allocated_beyond_the_output(BmmFwdOp(), meta(8, 100, 256), shared) == 256 * 128


@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (False, False), (True, False)])
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 768, 50257), (50257, 4096, 8191), (8191, 50257, 4096)])
def test_padded_copies_stay_within_256_mib(m, n, k, trans_a, trans_b):
    a, b = meta(*((k, m) if trans_a else (m, k))), meta(*((n, k) if trans_b else (k, n)))
    op = GemmFwdOp(trans_a, trans_b)
    assert allocated_beyond_the_output(op, a, b) <= 256 * 2**20
    assert op.last_call.kernels != ("gemm_cp_async",)


@pytest.mark.parametrize(
    ("batch", "side", "is_small"), [(2048, 72, True), (16, 72, False), (2048, 128, False)]
)
def test_many_small_matrices_have_a_kernel_of_their_own(batch, side, is_small):
    (only,) = dispatch.explain(BmmFwdOp(), meta(batch, side, 64), meta(batch, 64, side))
    assert (only.key == "gemm_small") == is_small


def config_of(op, *inputs):
    (only,) = dispatch.explain(op, *inputs)
    return only.kernel.config


def block_fp8(*shape, rows_share_a_scale=1):
    *leading, rows, k = shape
    scales = meta(*leading, rows // rows_share_a_scale, k // 128, dtype=torch.float32)
    return meta(*shape, dtype=torch.float8_e4m3fn), scales


@pytest.mark.parametrize(
    ("m", "n", "k", "splits", "is_narrow"),
    [
        (1, 4096, 7168, 1, False),
        (32, 4096, 12288, 2, False),
        (64, 1024, 7168, 4, False),
        (64, 4096, 7168, 1, True),
        (256, 4096, 7168, 1, True),
        (4096, 4096, 7168, 1, False),
    ],
)
def test_block_fp8_spreads_few_tiles_over_the_gpu(m, n, k, splits, is_narrow):
    (x, x_scale), (weight, weight_scale) = block_fp8(m, k), block_fp8(n, k, rows_share_a_scale=128)
    config = config_of(GemmFP8FwdOp("block"), x, weight, x_scale, weight_scale)
    assert (config.splits, config.is_narrow) == (splits, is_narrow)


@pytest.mark.parametrize(
    ("m", "scatters"), [(16, False), (64, True), (128, True), (256, True), (2048, False)]
)
def test_w4a16_splits_k_on_large_tiles(m, scatters):
    inputs = meta(m, 12288), meta(64, 192, 512, dtype=torch.int32), meta(96, 4096, 2)
    assert config_of(GemmW4A16FwdOp(), *inputs).scatters == scatters


@pytest.mark.parametrize(("rows", "unswapped"), [(8, False), (128, True), (160, False), (256, True)])
def test_long_fp8_groups_are_unswapped(rows, unswapped):
    x, x_scale = block_fp8(32 * rows, 7168)
    weight, weight_scale = block_fp8(32, 4096, 7168, rows_share_a_scale=128)
    inputs = x, weight, meta(32, dtype=torch.int32), x_scale, weight_scale
    assert config_of(GroupedGemmFP8FwdOp(), *inputs).unswapped == unswapped


@pytest.mark.parametrize("shapes", [[(4096, 50257), (768, 50257)], [(8191, 8191), (50257, 8191)]], ids=str)
def test_a_call_in_chunks_has_a_plan(shapes):
    op, inputs = GemmFwdOp(), [meta(*shape) for shape in shapes]
    with building_for(stated_facts(90), compile=False):
        assert plan.trace(op, check(op, inputs), inputs).static


def test_a_size_past_32_bits_is_refused():
    with pytest.raises(ValueError, match=r"first operand .* got 2147483648"):
        choice(2**31, 1, 1)
