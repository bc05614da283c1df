"""Each kind of expert and each format, against a loop over the pairs on weights that are decoded here.

Up to four tokens, or one in FP8, take the GEMVs, where the format has them.
More take grouped GEMMs, in three tile sizes.
"""

import math

import pytest
import torch

from tileops import gemm, moe, quantization
from tileops.core import accuracy

FP8 = torch.float8_e4m3fn
E, TOP_K, FIRST = 6, 3, 2
E2M1 = [(-1) ** (q >> 3) * (q % 2 / 2 + (q & 6 > 0)) * 2 ** max((q >> 1 & 3) - 1, 0) for q in range(16)]
GATES = {
    "silu": lambda z: z / (1 + (-z).exp()),
    "gelu": lambda z: z / 2 * (1 + (z / math.sqrt(2)).erf()),
    "gelu_tanh": lambda z: z / 2 * (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)).tanh()),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def activate(z, activation):
    if activation == "relu2":
        return z * z * (z > 0)
    if activation == "clamped_swiglu":
        gate, up = z.unflatten(-1, (-1, 2)).unbind(-1)
        gate = torch.where(gate > 7, 7, gate)
        return (torch.where(up.abs() > 7, 7 * up.sign(), up) + 1) * gate * (1.702 * gate).sigmoid()
    gate, up = z.chunk(2, -1)
    return GATES[activation](gate) * up


class Layer:
    """Inputs in which some ids are of other ranks, with NaN for a weight, and the last expert is unused."""

    def __init__(
        self, device, tokens, hidden, inner, activation, *, biased=False, on_input=False, dtype=torch.bfloat16
    ):
        self.device, self.dtype = device, dtype
        self.params = {"first_expert": FIRST, "activation": activation, "weights_on_input": on_input}
        outputs = inner if activation == "relu2" else 2 * inner
        self.shapes = (E, outputs, hidden), (E, hidden, inner)
        self.x = self.normal(tokens, hidden, scale=4)
        ids = torch.rand(tokens, E + 1).argsort(1)[:, :TOP_K] + FIRST - 1
        ids[ids == FIRST + E - 1] = FIRST + E
        ids[0, 0] = FIRST + 1
        self.held = (ids >= FIRST) & (ids < FIRST + E)
        self.ids = ids.int().to(device)
        self.weights = torch.where(self.held, torch.rand(ids.shape), math.nan).to(device)
        self.biases = [self.normal(*shape[:2]) if biased else None for shape in self.shapes]
        self.residual = self.normal(tokens, hidden)

    def normal(self, *shape, scale=1):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def matrices(self):
        return [self.normal(*shape, scale=shape[2] ** -0.5) for shape in self.shapes]

    def plain(self, x, gate_up, down, gate_up_bias, down_bias, residual, keep=lambda x: x):
        """``keep`` gives what quantizing leaves of a GEMM's input."""
        y = residual.float().clone()
        for e in range(E - 1):
            for k in range(TOP_K):
                chosen = (self.ids[:, k] == FIRST + e)[:, None]
                weight = self.weights[:, k, None]
                before, after = (weight, 1) if self.params["weights_on_input"] else (1, weight)
                z = keep((x * before).to(x.dtype)).float() @ gate_up[e].float().T
                z = (z if gate_up_bias is None else z + gate_up_bias[e]).to(x.dtype)
                out = keep(activate(z, self.params["activation"])).float() @ down[e].float().T
                out = (out if down_bias is None else out + down_bias[e]).to(x.dtype)
                y += torch.where(chosen, after * out, 0)
        return y.to(x.dtype)

    def check(self, function, stored, decoded, keep=lambda x: x, **others):
        gate_up_bias, down_bias = self.biases
        optional = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "residual": self.residual}
        y = function(self.x, self.weights, self.ids, *stored, **optional, **self.params, **others)
        inputs = [self.x, *decoded, *self.biases, self.residual]
        accuracy.expect(lambda *given: self.plain(*given, keep), inputs).check(y)


@pytest.mark.parametrize("tokens", [1, 4, 37])
@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("silu", {"on_input": True}),
        ("gelu", {"dtype": torch.float16}),
        ("gelu_tanh", {}),
        ("relu2", {"biased": True}),
        ("clamped_swiglu", {"biased": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_activations(device, tokens, activation, options):
    layer = Layer(device, tokens, 328, 72, activation, **options)
    matrices = layer.matrices()
    for matrix in matrices:
        matrix[-1] = math.nan
    layer.check(moe.fused_moe_experts, matrices, matrices)


@pytest.mark.parametrize("tokens", [2, 150])
def test_transposed_weights(device, tokens):
    layer = Layer(device, tokens, 328, 72, "clamped_swiglu", biased=True)
    matrices = layer.matrices()
    layer.check(moe.fused_moe_experts, [m.mT.contiguous() for m in matrices], matrices, transposed=True)


@pytest.mark.parametrize("tokens", [1, 37])
def test_a_shared_expert(device, tokens):
    layer = Layer(device, tokens, 328, 72, "gelu_tanh")
    inputs = [layer.x, *layer.matrices(), layer.residual]
    inputs += [layer.normal(2 * 40, 328, scale=0.05), layer.normal(328, 40, scale=0.15)]

    def theirs(x, gate_up, down, residual, shared_gate_up, shared_down):
        shared = activate(x @ shared_gate_up.T, "gelu_tanh") @ shared_down.T
        return layer.plain(x, gate_up, down, None, None, residual + shared)

    optional = dict(zip(("residual", "shared_gate_up", "shared_down"), inputs[3:], strict=True))
    y = moe.fused_moe_experts(layer.x, layer.weights, layer.ids, *inputs[1:3], **optional, **layer.params)
    accuracy.expect(theirs, inputs).check(y)


@pytest.mark.parametrize(("tokens", "activation"), [(3, "silu"), (37, "gelu_tanh"), (150, "silu")])
def test_fp8_by_row(device, tokens, activation):
    def quantize(x):
        scale = x.float().abs().amax(-1, keepdim=True) * (1 / 448)
        return (x.float() / scale).to(FP8), scale

    def keep(x):
        q, scale = quantize(x)
        return q.float() * scale

    layer = Layer(device, tokens, 336, 80, activation, biased=True)
    matrices = layer.matrices()
    values, scales = zip(*map(quantize, matrices), strict=True)
    layer.check(moe.fused_moe_experts, [*values, *scales], [keep(m) for m in matrices], keep, per="row")


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "activation", "options"),
    [
        (1, 384, 128, "silu", {}),
        (4, 3456, 1152, "silu", {"biased": True, "dtype": torch.float16}),
        (3, 384, 256, "clamped_swiglu", {"biased": True}),
        (2, 128, 384, "relu2", {}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_fp8_blocks_of_a_few_tokens(device, tokens, hidden, inner, activation, options):
    def quantize(x, rows):
        blocks = x.float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, rows))
        scale = blocks.abs().amax((-3, -1), keepdim=True) * (1 / 448)
        q = (blocks / scale).to(FP8)
        return q.view(x.shape), scale[..., 0, :, 0].contiguous(), (q.float() * scale).view(x.shape)

    layer = Layer(device, tokens, hidden, inner, activation, **options)
    matrices = layer.matrices()
    for matrix in matrices:  # A scale from a neighbouring block is far off.
        factors = 2.0 ** torch.randint(-2, 2, (E, matrix.shape[1] // 128, matrix.shape[2] // 128))
        matrix *= factors.repeat_interleave(128, 1).repeat_interleave(128, 2).to(device)
        matrix[-1] = math.nan
    values, scales, decoded = zip(*(quantize(matrix, 128) for matrix in matrices), strict=True)

    def by_gemvs(*inputs, gate_up_bias, down_bias, residual, **params):
        return moe.MoEGemvFP8FwdOp(**params)(*inputs, gate_up_bias, down_bias, residual)

    function = moe.fused_moe_experts if tokens == 1 else by_gemvs
    layer.check(function, [*values, *scales], decoded, lambda x: quantize(x, 1)[2])


@pytest.mark.parametrize(("tokens", "reordered"), [(1, False), (9, True), (37, False), (150, True)])
@pytest.mark.parametrize("groups", [(5, 3), (1, 1)], ids=["groups-of-64", "one-group"])
def test_int4(device, tokens, reordered, groups):
    layer = Layer(device, tokens, 320, 192, "silu", biased=True)
    packed, factors, orders, decoded = [], [], [], []
    for (_, n, k), count in zip(layer.shapes, groups, strict=True):
        # A checkpoint in AWQ's layout, whose columns are already sorted by group.
        words, zeros = (torch.randint(-(2**31), 2**31, (E, rows, n // 8)).int() for rows in (k, count))
        scales = ((torch.rand(E, count, n) + 0.5) / (6 * k**0.5)).bfloat16()
        experts = list(zip(words, scales, zeros, strict=True))
        repacked = [gemm.repack_int4(*expert, layout="awq", dtype=layer.dtype) for expert in experts]
        matrices = torch.stack([quantization.dequantize_int4(*expert, layout="awq") for expert in experts])
        order = torch.rand(E, k).argsort(1) if reordered else torch.arange(k).expand(E, k)
        decoded.append(matrices.scatter(2, order[:, None].expand(E, n, k), matrices).to(device))
        packed.append(torch.stack([first for first, _ in repacked]).to(device))
        factors.append(torch.stack([second for _, second in repacked]).to(device))
        orders.append(order.int().to(device) if reordered else None)
    layer.check(
        moe.fused_moe_experts_int4,
        [*packed, *factors],
        decoded,
        gate_up_order=orders[0],
        down_order=orders[1],
    )


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [*((tokens, "bfloat16") for tokens in (1, 4, 9, 37, 150)), (2, "float16"), (37, "float16")],
)
def test_mxfp4(device, tokens, dtype):
    activation = "clamped_swiglu" if dtype == "bfloat16" else "silu"
    layer = Layer(device, tokens, 320, 192, activation, biased=True, dtype=getattr(torch, dtype))
    blocks, scales, decoded = [], [], []
    for _, n, k in layer.shapes:
        q = torch.randint(16, (E, n, k))
        exponents = torch.randint(-9, -3, (E, n, k // 32))
        decoded.append(
            (torch.tensor(E2M1)[q] * 2.0 ** exponents.repeat_interleave(32, 2)).to(device, layer.dtype)
        )
        blocks.append((q[..., 0::2] + 16 * q[..., 1::2]).view(E, n, -1, 16).to(device, torch.uint8))
        scales.append((exponents + 127).to(device, torch.uint8))
    layer.check(moe.fused_moe_experts_mxfp4, [*blocks, *scales], decoded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights_on_input": True, "down_bias": torch.zeros(E, 64).bfloat16()}, "weights_on_input"),
        ({"shared_down": torch.zeros(64, 8).bfloat16()}, "shared_gate_up"),
        ({"activation": "relu2"}, "gate_up"),
        ({"activation": "swish"}, "activation"),
        ({"transposed": True}, "gate_up|down"),
    ],
)
def test_options_that_do_not_fit_are_refused(change, message):
    layer = Layer("cpu", 3, 64, 24, "silu")
    with pytest.raises((TypeError, ValueError), match=message):
        moe.fused_moe_experts(layer.x, layer.weights, layer.ids, *layer.matrices(), **change)
