"""The forms of a call that torch takes, those that are refused, and what a call compiles."""

import pytest
import torch
from torch.nn import functional

from tileops import pool
from tileops.core import building_for, stated_facts
from tileops.core.program import dry_launches


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("max_pool2d", (3, 9, 8), ([3], [], [1])),
        ("avg_pool1d", (3, 9), ((2,),)),
        ("avg_pool2d", (0, 3, 9, 8), (2,)),
        ("avg_pool2d", (2, 3, 2, 2), (3, 1, 1)),
        ("max_pool3d", (3, 4, 9, 8), ([1, 2, 3],)),
        ("adaptive_avg_pool2d", (3, 9, 8), ((None, 3),)),
        ("adaptive_max_pool2d", (2, 3, 9, 8), ([4, None],)),
    ],
)
def test_arguments_are_torchs(name, shape, arguments):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = (getattr(module, name)(x, *arguments) for module in (pool, functional))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "message"),
    [
        ("max_pool2d", (1, 3, 9, 9), (0,), "n > 0 for n in kernel"),
        ("max_pool2d", (1, 3, 9, 9), (2, 0), "n > 0 for n in kernel"),
        ("max_pool2d", (1, 3, 9, 9), (3, 1, 2), r"2 \* pad"),
        ("max_pool2d", (1, 3, 9, 9), ((2, 2, 2),), r"len\(kernel\)"),
        ("max_pool2d", (1, 3, 9, 9), (10,), "n > 0 for n in out"),
        ("max_pool2d", (1, 1, 3, 9, 9), (2,), r"len\(B\)"),
        ("max_pool1d", (1, 3, 2), (2, 1, 1, 3), r"gap\[a\] <= size"),
        ("avg_pool1d", (1, 3, 9), (2, 2**24 + 1), r"2 \*\* 24"),
        ("avg_pool2d", (1, 3, 9, 9), (2, 2, 0, False, True, 0), "divisor_override"),
        ("adaptive_avg_pool2d", (1, 3, 0, 9), (2,), "n > 0 for n in size"),
        ("mean_pooling", (1, 9, 1, 8), (0,), "chunk_size"),
        ("mean_pooling", (2, 9, 1, 8), (4, torch.tensor([0, 9])), "N == 1"),
    ],
)
def test_a_bad_call_is_refused(name, shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(pool, name)(torch.zeros(shape), *arguments)


def test_the_memory_format_survives_torch_compile():
    x = torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last).requires_grad_()
    y = torch.compile(lambda x: pool.max_pool2d(x, 3, [2, 2], 1), fullgraph=True, backend="aot_eager")(x)
    (grad,) = torch.autograd.grad(y, x, y)
    expected = functional.max_pool2d(x, 3, 2, 1)
    torch.testing.assert_close((y, grad), (expected, *torch.autograd.grad(expected, x, expected)))
    assert y.stride() == expected.stride()
    assert grad.stride() == x.stride()


@pytest.mark.gpu
def test_an_op_reads_channels_last_where_it_lies():
    x = torch.randn(2, 8, 9, 9, device="cuda").to(memory_format=torch.channels_last)
    op = pool.MaxPool2dIndicesFwdOp(3, 2, 1)
    for _ in range(4):  # The later calls go by a plan.
        for ours, theirs in zip(op(x), functional.max_pool2d_with_indices(x, 3, 2, 1), strict=True):
            assert ours.equal(theirs)
            assert ours.stride() == theirs.stride()


def programs(op, shapes):
    with building_for(stated_facts(90), compile=False), dry_launches() as log:
        for shape in shapes:
            op(torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    return {program for program, _ in log}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("op_type", [pool.MaxPool2dFwdOp, pool.AdaptiveAvgPool2dFwdOp])
def test_one_program_serves_all_sizes_until_offsets_take_64_bits(op_type, channels_last):
    op = op_type(3, channels_last=channels_last)
    sizes = [(1, 3, 3), (7, 55, 56), (128, 112, 111), (2, 1000, 4), (2**15, 64, 64)]
    shapes = [(n, h, w, 64) if channels_last else (n, 64, h, w) for n, h, w in sizes]
    assert len(programs(op, shapes[:-1])) == 1
    assert len(programs(op, shapes)) == 2
