"""The rotation against complex multiplication, and the tables against their definitions."""

import math

import pytest
import torch

from tileops import rope
from tileops.core import dispatch
from tileops.testing import TestBase
from tileops.testing.memory import Watch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def rotate_as_complex(x, cos, sin, positions, interleaved):
    angles = cos.shape[1]
    rows = torch.arange(x.shape[-3], device=x.device) if positions is None else positions
    first = torch.arange(angles, device=x.device) * (2 if interleaved else 1)
    second = first + (1 if interleaved else angles)
    pairs = torch.complex(x[..., first].double(), x[..., second].double())
    pairs = pairs * torch.complex(cos.double(), sin.double())[rows].unsqueeze(-2)
    y = x.clone()
    y[..., first], y[..., second] = pairs.real.to(x.dtype), pairs.imag.to(x.dtype)
    return y


def cases(**more):
    sizes = {
        "B": (2, 3),
        "S": 5,
        "H": 3,
        "G": 2,
        "P": 11,
        "T": torch.bfloat16,
        "W": torch.float32,
        "I": torch.int32,
    }
    return [
        {
            **sizes,
            **more,
            "D": width,
            "R": angles,
            "interleaved": interleaved,
            "some": ["positions"] * interleaved,
        }
        for width, angles in ((128, 64), (96, 24), (88, 16), (20, 10), (7, 3), (1040, 512))
        for interleaved in (False, True)
    ]


class TestRoPE(TestBase):
    op = rope.RoPEFwdOp
    PARAMS = cases()

    def ref_program(self, q, k, *tables, interleaved):
        return rotate_as_complex(q, *tables, interleaved), rotate_as_complex(k, *tables, interleaved)


class TestFused(TestBase):
    op = rope.FusedQKNormRoPEFwdOp
    PARAMS = cases(U=torch.float32)

    def ref_program(self, q, k, q_weight, k_weight, *tables, eps, interleaved):
        def normalised(x, weight):
            return (x / (x.double().square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(x.dtype)

        return [
            rotate_as_complex(normalised(*pair), *tables, interleaved)
            for pair in ((q, q_weight), (k, k_weight))
        ]


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_at_position_100000(device):
    q = torch.ones(1, 1, 128, dtype=torch.bfloat16, device=device)
    tables = rope.rope_tables(128, 100001, device=device)
    rotated, _ = rope.apply_rope(q, q, *tables, torch.tensor([100000], device=device))
    angles = [100000 * 10000 ** (-i / 64) for i in range(64)]
    expected = [math.cos(a) - math.sin(a) for a in angles] + [math.cos(a) + math.sin(a) for a in angles]
    torch.testing.assert_close(rotated.flatten().tolist(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_a_position_outside_the_tables_gives_nan_only_for_its_token(device):
    q = torch.ones(4, 2, 128, dtype=torch.bfloat16, device=device)
    positions = torch.tensor([-1, 9, 10, 2**40], device=device)
    for rotated in rope.apply_rope(q, q, *rope.rope_tables(128, 10, device=device), positions):
        assert rotated.isnan().flatten(1).sum(1).tolist() == [256, 0, 256, 256]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("interleaved_sections", [False, True])
def test_each_pair_goes_by_the_position_of_its_axis(interleaved_sections, interleaved, device):
    q = torch.randn(3, 2, 80, dtype=torch.bfloat16, device=device)
    tables = rope.rope_tables(64, 10, 2.0, device=device)
    positions = torch.tensor([[1, 2, 3], [4, 10, 6], [7, 8, -1]], device=device)
    axes = torch.tensor([0, 1, 2] * 8 + [0] * 8 if interleaved_sections else [0] * 16 + [1] * 8 + [2] * 8)
    axes = torch.cat([axes.repeat_interleave(2) if interleaved else axes.repeat(2), torch.zeros(16).long()])
    options = {"interleaved_sections": interleaved_sections, "interleaved": interleaved}
    rotated, _ = rope.apply_mrope(q, q, *tables, positions, [16, 8, 8], **options)
    each = torch.stack(
        [rope.apply_rope(q, q, *tables, one, interleaved=interleaved)[0] for one in positions], -1
    )
    torch.testing.assert_close(rotated, each[:, :, torch.arange(80), axes], equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
def test_one_late_position_among_many_chooses_the_long_table(device):
    q = torch.randn(20000, 1, 16, dtype=torch.bfloat16, device=device)
    factors = {"short_factor": [1] * 8, "long_factor": [3] * 8}
    cos, sin = rope.longrope_tables(16, 12, factor=2, original_length=6, device=device, **factors)
    positions = torch.arange(20000, device=device) % 7 - 1  # -1 lies outside both tables, and so does 12.
    for last, table in (5, 0), (6, 1), (12, 1):
        positions[-1] = last
        rotated = rope.apply_longrope(q, q, cos, sin, positions, original_length=6)
        expected = rope.apply_rope(q, q, cos[table], sin[table], positions)
        torch.testing.assert_close(rotated, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_fused_projection_and_heads_first_are_read_in_place():
    tables = rope.rope_tables(128, 9, device="cuda")
    q = torch.randn(2, 9, 8, 128, dtype=torch.bfloat16, device="cuda")[:, :, 1:5]
    k = torch.randn(2, 3, 9, 128, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
    with dispatch.eager(), Watch() as watch:
        rotated = rope.apply_rope(q, k, *tables)
    assert watch.allocated == sum(t.nbytes for t in rotated)
    assert all(map(torch.equal, rotated, rope.apply_rope(q.contiguous(), k.contiguous(), *tables)))


@pytest.mark.gpu
@pytest.mark.parametrize("heads_first", [False, True])
def test_keys_beside_their_values_are_written_in_place(heads_first):
    """These are vLLM's layouts. The pages are of 24 slots, and lie apart."""
    generator = torch.Generator().manual_seed(0)

    def new(*shape):
        return torch.randn(shape, generator=generator).bfloat16().cuda()

    def caches_of(memory):
        return (memory.transpose(2, 3) if heads_first else memory)[:, 1].chunk(2, -1)

    memory = new(5, 2, 3, 24, 128) if heads_first else new(5, 2, 24, 3, 128)
    expected = memory.clone()
    q, k, v = new(7, 12, 64).split([6, 3, 3], 1)
    slots = torch.tensor([0, 23, 24, -1, 119, 120, 77]).cuda()
    rest = slots, *rope.rope_tables(64, 16, device="cuda"), torch.arange(7).cuda()
    op = rope.FusedRoPECacheWriteFwdOp()
    rotated = op(q, k, v, *caches_of(memory), *rest)
    assert op.last_call.choices[0].call.strided_cache
    torch.testing.assert_close(rotated, op.reference(q, k, v, *caches_of(expected), *rest))
    torch.testing.assert_close(memory, expected)


def frequencies(tables):
    return torch.atan2(tables[1][1], tables[0][1]).double()


def test_llama3_scales_low_frequencies_and_interpolates_the_middle():
    expected = []
    for plain in (500000 ** (-i / 64) for i in range(64)):
        wavelength = 2 * math.pi / plain
        kept = (8192 / wavelength - 1) / 3
        expected.append(
            plain
            if wavelength < 2048
            else plain / 8
            if wavelength > 8192
            else plain * (kept + (1 - kept) / 8)
        )
    torch.testing.assert_close(frequencies(rope.llama3_tables(128, 2)).tolist(), expected, rtol=1e-6, atol=0)


def test_yarn_ramps_between_two_pairs_and_scales_both_tables():
    tables = rope.yarn_tables(128, 2, 1e6, factor=4, original_length=32768)
    # In 32768 positions, pair 23.6 has 32 periods, and pair 39.7 has one.
    ramp = ((torch.arange(64.0) - 23) / (40 - 23)).clamp(0, 1).double()
    torch.testing.assert_close(
        frequencies(tables), frequencies(rope.rope_tables(128, 2, 1e6)) * (1 - 0.75 * ramp), rtol=1e-6, atol=0
    )
    torch.testing.assert_close(torch.hypot(*tables), torch.full((2, 64), 1.1386294))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: rope.rope_tables(7, 10), "rotary_dim"),
        (lambda: rope.rope_tables(8, 0), "length"),
        (lambda: rope.rope_tables(8, 10, 1.0), "base"),
        (lambda: rope.llama3_tables(8, 10, high_freq_factor=1.0), "low_freq_factor"),
        (lambda: rope.yarn_tables(8, 10, factor=0, original_length=5), "factor"),
        (
            lambda: rope.longrope_tables(
                4, 10, short_factor=[1, 1], long_factor=[1], factor=2, original_length=5
            ),
            "long_factor",
        ),
        (
            lambda: rope.apply_mrope(
                *torch.ones(2, 1, 1, 8), *rope.rope_tables(8, 10), torch.ones(3, 1).long(), [2, 2]
            ),
            "sections",
        ),
        (lambda: rope.apply_rope(*torch.ones(2, 11, 1, 8), *rope.rope_tables(8, 10)), "S <= P"),
        (lambda: rope.apply_rope(*torch.ones(2, 1, 1, 8), *rope.rope_tables(10, 10)), "R <= D"),
    ],
)
def test_a_bad_call_says_why(call, name):
    with pytest.raises(ValueError, match=name):
        call()
