"""The quantized GEMMs, against formats spelt out here, and on the sizes that reach each schedule."""

import pytest
import torch

from tileops import bench, gemm
from tileops.core import accuracy
from tileops.testing import TestBase

FP8 = torch.float8_e4m3fn
FULL = pytest.mark.full


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, FULL])])
def device(request):
    return request.param


def drawn(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def cases(*rows):
    return [pytest.param({"L": (m,), "N": n, "K": k, **more}, marks=FULL) for m, n, k, more in rows]


class Scaled(TestBase):
    def ref_program(self, x, weight, x_scale, weight_scale, bias, *, per, dtype):
        rows, parts = torch.arange(len(weight), device=x.device), x.shape[1] // 128
        y = 0 if bias is None else bias.to(x_scale.dtype)
        if per in ("row", "tensor"):
            return (
                y + x.to(x_scale.dtype) @ weight.to(x_scale.dtype).T * x_scale * weight_scale.flatten()
            ).to(dtype)
        for at, (a, b) in enumerate(zip(x.chunk(parts, 1), weight.chunk(parts, 1), strict=True)):
            own = weight_scale[rows // 128 if per == "block" else rows, at]
            y = y + a.to(x_scale.dtype) @ b.to(x_scale.dtype).T * x_scale[:, at, None] * own
        return y.to(dtype)


class TestFP8(Scaled):
    op = gemm.GemmFP8FwdOp
    PARAMS = cases(
        *(
            (m, n, k, {"per": per})
            for per in ("tensor", "group", "block")
            for m, n, k in ((1, 200, 2176), (40, 4104, 1152), (64, 20000, 128), (1500, 9000, 384))
        ),
        (3, 72, 2064, {"per": "row", "some": ["bias"]}),
        (700, 136, 16, {"per": "row", "some": ["bias"]}),
    )


class TestINT8(Scaled):
    op = gemm.GemmINT8FwdOp
    PARAMS = cases((3, 72, 2064, {"per": "row", "some": ["bias"]}), (1500, 9000, 400, {"per": "tensor"}))


@pytest.mark.gpu
@FULL
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_long_positive_fp8_accumulation_does_not_drift(tokens):
    x, weight = (drawn(100, 400, rows, 16384).to("cuda", torch.float32).to(FP8) for rows in (tokens, 256))
    scale = torch.tensor(1e-3, device="cuda")
    ratio = gemm.fp8_linear(x, weight, scale, scale, per="tensor") / (x.double() @ weight.double().T * 1e-6)
    assert abs(ratio.mean() - 1) < 2**-9  # Without promotion, it loses several percent.


@pytest.mark.gpu
@FULL
@pytest.mark.parametrize(
    ("op_type", "values"),
    [
        *((gemm.GemmFP8FwdOp, {"L": (m,), "N": 200, "K": 2176, "per": "block"}) for m in (17, 100, 128)),
        (gemm.GemmFP8FwdOp, {"L": (128,), "N": 4104, "K": 1664, "per": "block"}),
        *(
            (gemm.GemmW4A16FwdOp, {"L": (m,), "N": 200, "S": 18, "G": 9, "T": torch.bfloat16})
            for m in (33, 500)
        ),
        (gemm.GemmW4A16FwdOp, {"L": (250,), "N": 3208, "S": 16, "G": 8, "T": torch.bfloat16}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value.__name__,
)
def test_every_split_of_k(op_type, values):
    case = bench.Case(op_type, values, some=["bias"])
    op, inputs = op_type(**case.arguments), case.inputs("cuda")
    expected = accuracy.expect(op.reference, inputs)
    expected.check(op(*inputs))
    (choice,) = op.last_call.choices
    x, weight, *scales, bias = inputs
    configs = [config for config in choice.kernel_type.candidates(choice.call) if config.scatters]
    assert len(configs) >= 2
    for config in configs:
        kernel = choice.kernel_type.entry_for(choice.call, config)[1]()
        expected.check(kernel(x, weight, None, *[None, *scales][-2:], bias))


def checkpoint(layout, q, zeros):
    """Pack as the formats do: GPTQ along the inputs, with 1s taken off the zero points' word; AWQ across."""

    def words(values, order):
        return sum(values[:, at::8] << 4 * place for place, at in enumerate(order)).int()

    if layout == "gptq":
        return words(q, range(8)).T.contiguous(), words(zeros, range(8)) - 0x11111111
    return words(q.T, (0, 2, 4, 6, 1, 3, 5, 7)), words(zeros, (0, 2, 4, 6, 1, 3, 5, 7))


@pytest.mark.parametrize(
    ("layout", "tokens", "outputs", "inputs", "size", "dtype"),
    [
        ("gptq", 1, 200, 1152, 128, torch.bfloat16),
        ("awq", 9, 136, 320, 32, torch.bfloat16),
        ("gptq", 2, 72, 1024, 512, torch.bfloat16),
        ("awq", 50, 72, 192, 32, torch.float16),
        ("awq", 300, 136, 384, 64, torch.bfloat16),
        ("gptq", 300, 200, 192, 192, torch.bfloat16),
        ("gptq", 70, 264, 128, 32, torch.float16),
    ],
    ids=str,
)
def test_a_checkpoints_int4_layer(device, layout, tokens, outputs, inputs, size, dtype):
    q, zeros = drawn(0, 16, outputs, inputs), drawn(0, 16, inputs // size, outputs)
    scales, x = (
        (drawn(1, 256, *zeros.shape) / 2048).half(),
        (drawn(-99, 99, tokens, inputs) / 64).to(device, dtype),
    )
    groups = torch.arange(inputs) // size
    weight = ((q - zeros[groups].T) * scales[groups].T.float()).to(device, dtype)
    qweight, qzeros = checkpoint(layout, q, zeros)
    packed = gemm.repack_int4(*(t.to(device) for t in (qweight, scales, qzeros)), layout=layout, dtype=dtype)
    accuracy.expect(torch.nn.functional.linear, [x, weight]).check(gemm.int4_linear(x, *packed))


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [(3, 5, 72, 144), (2, 300, 136, 272), (300, 17, 8, 16)], ids=str
)
def test_fp8_bmm_keeps_its_matrices_apart(device, batch, m, n, k):
    """Small integers are exact in FP8 and in the accumulator, and the scales are powers of two."""
    a, b = drawn(-3, 4, batch, m, k), drawn(-2, 3, batch, k, n)
    scales = (torch.tensor(scale, device=device) for scale in (0.5, 0.125))
    y = gemm.fp8_bmm(a.float().to(device, FP8), b.float().to(device, FP8), *scales)
    assert torch.equal(y.cpu(), (a @ b / 16).bfloat16())


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "size", "dtype"),
    [
        (3, 200, 1152, 128, torch.bfloat16),
        (100, 136, 2048, 512, torch.float16),
        (300, 72, 192, 32, torch.bfloat16),
    ],
    ids=str,
)
def test_w4a8_scales_each_token_group_and_output(device, tokens, outputs, inputs, size, dtype):
    q, zeros = drawn(0, 16, outputs, inputs), drawn(0, 16, inputs // size, outputs)
    scales = (drawn(1, 16, *zeros.shape) / 64).half()
    x = drawn(-448, 449, tokens, inputs).float().to(FP8)
    x_scale, weight_scale = drawn(1, 99, tokens, 1) / 9000, drawn(1, 99, outputs, 1) / 70
    bias = drawn(-99, 99, outputs).to(dtype)
    groups = torch.arange(inputs) // size
    weight = (q - zeros[groups].T) * scales[groups].T.float()
    qweight, qzeros = checkpoint("awq", q, zeros)
    packed = gemm.repack_int4(*(t.to(device) for t in (qweight, scales, qzeros)), layout="awq", dtype=dtype)
    y = gemm.w4a8_linear(x.to(device), *packed, *(t.to(device) for t in (x_scale, weight_scale, bias)))
    expected = x.double() @ weight.double().T * x_scale * weight_scale.T + bias
    torch.testing.assert_close(y.cpu(), expected.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, s: gemm.fp8_linear(x[:, :24], x[:, :24], s, s), "% 16"),
        (lambda x, s: gemm.fp8_linear(x, x, s, s, per="block"), "scale"),
        (lambda x, s: gemm.fp8_linear(x, x, s, s, dtype=torch.float32), "dtype"),
        (lambda x, s: gemm.int8_linear(x, x, s, s), "int8"),
        (lambda x, s: gemm.int4_linear(x.half(), torch.zeros(1, 4, 512).int(), s.half()), "factors"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(8, 256).to(FP8), torch.ones(8, 1))
