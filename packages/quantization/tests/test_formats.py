"""The formats, value by value: against loops that follow their definitions, and on awkward values."""

import itertools
import math

import pytest
import torch

from tileops import quantization as f

FP8 = torch.float8_e4m3fn
PARTS = {"row": (1, 384), "group": (1, 128), "block": (128, 128), "tensor": (130, 384)}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    return request.param


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def ints(device, *rows):
    return torch.tensor(rows).to(device, torch.int32)


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
@pytest.mark.parametrize("per", PARTS)
def test_each_value_is_rounded_to_the_nearest(device, per, dtype):
    x, (height, width) = normal(130, 384) * normal(130, 1).exp(), PARTS[per]
    quantized = f.quantize(x.to(device), per=per, dtype=dtype)
    q, scales, dequantized = (t.cpu() for t in (*quantized, f.dequantize(*quantized, per=per)))
    corners = itertools.product(range(0, 130, height), range(0, 384, width))
    for (row, column), scale in zip(corners, scales.flatten(), strict=True):
        part = slice(row, row + height), slice(column, column + width)
        assert scale == pytest.approx(x[part].abs().max().item() / (448 if dtype == FP8 else 127), rel=2e-7)
        ratio = x[part].float() / scale
        nearest = ratio.to(FP8).float() if dtype == FP8 else ratio.round()
        assert torch.equal(q[part].float(), nearest)
        assert torch.equal(dequantized[part], (nearest * scale).bfloat16())


@pytest.mark.parametrize("dtype", [FP8, torch.int8], ids=str)
def test_a_fixed_scale_saturates_at_every_16_bit_value(device, dtype):
    x, scale = torch.arange(2**16).short().view(torch.float16).view(-1, 128), torch.tensor(0.37)
    q, kept = f.quantize(x.to(device), scale.to(device), per="tensor", dtype=dtype)
    ratio = x.float() / scale
    expected = ratio.clamp(-448, 448).to(FP8) if dtype == FP8 else ratio.clamp(-128, 127).round().nan_to_num()
    torch.testing.assert_close(q.cpu().float(), expected.float(), atol=0, rtol=0, equal_nan=True)
    assert kept.item() == scale.item()


@pytest.mark.gpu
@pytest.mark.full
def test_a_tensors_amax_may_lie_past_int32():
    x = torch.ones(2**21 + 1, 1024, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = -4
    q, scale = f.quantize(x, per="tensor")
    assert scale.item() == pytest.approx(4 / 448)
    assert q[0, 0].item() == q[-1, -2].item() == 112
    assert q[-1, -1].item() == -448


@pytest.mark.parametrize("per", PARTS)
def test_zeros_have_a_scale_that_can_be_divided_by(device, per):
    q, scale = f.quantize(torch.zeros(130, 384, dtype=torch.bfloat16, device=device), per=per)
    assert not q.float().any()
    assert (scale.isfinite() & (1 / scale).isfinite()).all()


@pytest.mark.parametrize("per", ["row", "group"])
def test_junk_in_padding_rows_reaches_no_other(device, per):
    x, weight = normal(7, 384).to(device), normal(384).to(device)
    padded = torch.cat([x, torch.tensor([math.nan, math.inf, 3e38]).to(x)[:, None].expand(-1, 384)])
    for run in (
        lambda x: f.quantize(x, per=per),
        lambda x: f.fused_add_rms_norm_quantize(x, weight, x, per=per),
        lambda x: f.silu_and_mul_quantize(x.repeat(1, 2), per=per),
    ):
        assert all(torch.equal(a[:7].float(), b.float()) for a, b in zip(run(padded), run(x), strict=True))


@pytest.mark.parametrize("per", ["row", "group"])
@pytest.mark.parametrize("width", [384, 40064])  # The second does not fit in registers.
def test_fused_ops_quantize_their_float32_values(device, per, width):
    x, weight = normal(3, 2 * width), normal(width)
    first, second = x.chunk(2, 1)
    *normed, summed = f.fused_add_rms_norm_quantize(
        first.to(device), weight.to(device), second.to(device), per=per
    )
    assert torch.equal(summed.cpu(), first + second)
    for (q, scale), values in (
        (normed, torch.rms_norm((first + second).float(), [width], weight.float(), 1e-6)),
        (f.silu_and_mul_quantize(x.to(device), per=per), first.float() * first.float().sigmoid() * second),
    ):
        expected, its_scale = f.quantize(values, per=per)
        torch.testing.assert_close(scale.cpu(), its_scale, atol=0, rtol=1e-5)
        assert (q.cpu().float() != expected.float()).float().mean() < 0.003


def test_gptq_words_run_along_the_inputs_and_its_zero_points_are_one_less(device):
    qweight = ints(device, [0x76543210] + [0] * 7, [0] * 7 + [0xFEDCBA98])
    qzeros, scales = (
        ints(device, [0x76543210], [0xEEEEEEEE]),
        torch.tensor([[1.0] * 8, [2] * 8]).half().to(device),
    )
    weight = f.dequantize_int4(qweight, scales, qzeros, layout="gptq")
    assert weight[0].tolist() == [-1, 0, 1, 2, 3, 4, 5, 6] + [-30] * 8
    assert weight[7].tolist() == [-8] * 8 + [-14, -12, -10, -8, -6, -4, -2, 0]
    reordered = f.dequantize_int4(qweight, scales, qzeros, ints(device, *[1, 0] * 8), layout="gptq")
    assert reordered[0].tolist() == [-30, 0, -26, 2, -22, 4, -18, 6] + [-30, -1] * 4


@pytest.mark.parametrize("zeros", [[0, 9, 9, 8, 8, 8, 8, 8], [0, 0, 1, 15, 0, 15, 3, 0], [0] * 8], ids=str)
def test_a_gptq_zero_point_of_0_borrows_from_the_next(device, zeros):
    word = sum(zero << 4 * place for place, zero in enumerate(zeros))
    qzeros, scales = ints(device, [(word - 0x11111111) % 2**32]), torch.ones(1, 8).half().to(device)
    weight = f.dequantize_int4(ints(device, [0] * 8), scales, qzeros, layout="gptq")
    assert (-weight[:, 0]).tolist() == zeros


def test_awq_words_run_along_the_outputs_with_the_even_ones_first(device):
    qweight, qzeros = ints(device, [0x75316420], *[[0]] * 7), ints(device, [0x00010002])
    weight = f.dequantize_int4(qweight, torch.ones(1, 8).half().to(device), qzeros, layout="awq")
    assert weight[:, 0].tolist() == [-2, 0, 2, 3, 4, 5, 6, 7]
    assert weight[:, 1].tolist() == [-2, -1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("layout", ["gptq", "awq"])
@pytest.mark.parametrize("size", [32, 64, 128])
def test_int4_comes_back_within_half_a_step(device, layout, size):
    weight = normal(72, 384, dtype=torch.float16)
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 3, -weight[2].abs()
    quantized = f.quantize_int4(weight.to(device), layout=layout, group_size=size)
    error = (
        (f.dequantize_int4(*quantized, layout=layout).cpu().float() - weight).unflatten(1, (-1, size)).abs()
    )
    groups, steps = weight.float().unflatten(1, (-1, size)), quantized[1].cpu().T.float()
    assert (error.amax(2) <= 0.52 * steps).all()
    assert (steps[1:] <= (groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0))[1:] / 13.9).all()
    assert not error[0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: f.quantize(x[:, :100], per="group"), "128"),
        (lambda x: f.quantize(x, torch.tensor(1.0)), "fixed_scale"),
        (lambda x: f.quantize(x, dtype=torch.float8_e5m2), "dtype"),
        (lambda x: f.quantize(x, per="channel"), "per"),
        (lambda x: f.dequantize(*f.quantize(x, per="group")), "scale"),
        (lambda x: f.quantize_int4(x, layout="awq", group_size=48), "group_size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(8, 384))


@pytest.mark.parametrize("width", [7, 136, 70000])
def test_smooth_quant_divides_each_channel_and_rounds_to_the_nearest(device, width):
    x, smooth = normal(3, width), normal(width, dtype=torch.float32).exp()
    x[1] = 0
    q, scales = (t.cpu() for t in f.smooth_quant(x.to(device), smooth.to(device)))
    smoothed = x.double() / smooth.double()
    assert q.dtype == torch.int8
    assert q.int().abs().amax(1).tolist() == [127, 0, 127]
    assert scales[1] > 0
    torch.testing.assert_close(scales[::2, 0].double(), smoothed[::2].abs().amax(1) / 127, rtol=2e-7, atol=0)
    assert (q - smoothed / scales).abs().max() <= 0.5 + 127 * 2**-23  # Two float32 divisions round.
