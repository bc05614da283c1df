"""The accuracy check passes honest results and catches small faults."""

import pytest
import torch

from tileops.core.accuracy import AccuracyError, at_a_step, check, expect

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def operands(m, n, k, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in ((m, k), (k, n))]


def in_steps(a, b, skip=None):
    """A product as a kernel sums it: in fp32, 16 terms a step."""
    total = torch.zeros(len(a), b.shape[1])
    for k in range(0, len(b), 16):
        if k != skip:
            total += a[:, k : k + 16].float() @ b[k : k + 16].float()
    return total.to(a.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_sum_passes_and_one_dropped_step_does_not(dtype):
    a, b = operands(16, 16, 16384, dtype)
    expectation = expect(torch.matmul, [a, b])
    assert 0 < expectation.check(in_steps(a, b)) <= 1
    with pytest.raises(AccuracyError, match="elements are wrong"):
        expectation.check(in_steps(a, b, skip=4096))


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_slightly_wrong_edge_element_is_located(dtype):
    a, b = operands(65, 33, 256, dtype)
    result = in_steps(a, b)
    result[64, 32] += 0.5
    with pytest.raises(AccuracyError, match=r"1 of 2145 elements are wrong; the worst, at \(64, 32\)"):
        expect(torch.matmul, [a, b]).check(result)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_single_element_is_neither_flaky_nor_unchecked(dtype):
    for seed in range(150):
        a, b = operands(1, 1, 512, dtype, seed)
        expectation = expect(torch.matmul, [a, b])
        expectation.check(in_steps(a, b))
        with pytest.raises(AccuracyError):
            expectation.check(in_steps(a, b) + 2)


def test_nan_and_infinity_must_sit_where_the_truth_has_them():
    truth = torch.tensor([1.0, torch.nan, torch.inf, -torch.inf, 1e6, 2.0])
    right = truth.half()
    assert check(right, truth, right) == 0
    for at in range(len(truth)):
        for value in (torch.nan, torch.inf, -torch.inf, 0.0):
            wrong = right.clone()
            wrong[at] = value
            if str(wrong[at]) != str(right[at]):
                with pytest.raises(AccuracyError):
                    check(wrong, truth, right)


def test_integers_are_exact_and_kinds_must_match():
    x = torch.tensor([[1.0, 3.0, 2.0]])
    expectation = expect(lambda x: (x.argmax(1), None, x[:0]), [x])
    assert expectation.check((torch.tensor([1]), None, x[:0])) == 0
    for wrong in (torch.tensor([2]), torch.tensor([1], dtype=torch.int32), torch.tensor(1), None):
        with pytest.raises(AccuracyError, match="output 0"):
            expectation.check((wrong, None, x[:0]))
    with pytest.raises(AccuracyError, match="output 1"):
        expectation.check((torch.tensor([1]), x, x[:0]))
    with pytest.raises(AccuracyError, match="expected 3 outputs"):
        expectation.check(x)


def test_written_inputs_are_checked_and_left_alone():
    def accumulate(total, x):
        total += x

    inputs = [torch.ones(100), torch.ones(100)]
    expectation = expect(accumulate, inputs, mutated=[0])
    with pytest.raises(AccuracyError, match="input 0"):
        expectation.check(None, inputs)
    accumulate(*inputs)
    assert expectation.check(None, inputs) == 0


def test_the_truth_is_computed_without_tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        seen = set()
        expect(lambda x: seen.add(matmul.fp32_precision) or x, [torch.ones(2)])
        assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        matmul.fp32_precision = before


def test_a_rough_check_allows_more_rounding_and_no_other_result():
    x = torch.linspace(1, 2, 100)
    expected = expect(lambda x: 3 * x, [x])
    expected.check_roughly(3 * x.bfloat16())
    for wrong in (3.1 * x, (3 * x)[1:], (3 * x).index_fill(0, torch.tensor(0), torch.nan)):
        with pytest.raises(AccuracyError):
            expected.check_roughly(wrong)


def test_a_rough_check_takes_the_infinities_of_the_truth_and_no_others():
    expected = expect(torch.reciprocal, [x := torch.tensor([0.0, 1.0, 2.0])])
    expected.check_roughly(1 / x)
    for wrong in ([torch.inf, 1.1, 0.5], [-torch.inf, 1, 0.5], [9, 1, 0.5], [torch.inf, torch.inf, 0.5]):
        with pytest.raises(AccuracyError):
            expected.check_roughly(torch.tensor(wrong))


def test_a_rough_check_takes_fp8():
    x, fp8 = torch.arange(4.0), torch.float8_e4m3fn
    expected = expect(lambda x: x.to(fp8), [x])
    expected.check_roughly(x.to(fp8))
    with pytest.raises(AccuracyError):
        expected.check_roughly((2 * x).to(fp8))


def test_at_a_step_either_side_is_right_and_nothing_else():
    def above_one(x):
        return at_a_step(lambda lean: (x > 1 + lean * 1e-4).long())

    expectation = expect(above_one, [torch.tensor([0.5, 1.0, 2.0])])
    for close in (0, 1):
        expectation.check(torch.tensor([0, close, 1]))
    for wrong in ([1, 0, 1], [0, 2, 1]):
        with pytest.raises(AccuracyError):
            expectation.check(torch.tensor(wrong))


def graded(dtype):
    """Operands whose product has rows from 1 down to a millionth of that."""
    a, b = operands(64, 48, 128, torch.float32)
    return (a * torch.logspace(3, -3, 64)[:, None]).to(dtype), b.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_small_row_is_held_to_its_own_scale(dtype):
    a, b = graded(dtype)
    expectation, result = expect(torch.matmul, [a, b]), in_steps(a, b)
    assert expectation.check(result) < 0.6
    for row in (48, 63):
        wrong = result.clone()
        wrong[row] *= 1 + 4 * max(torch.finfo(dtype).eps, 2**-10)
        with pytest.raises(AccuracyError, match=rf"(?s)at \({row}, .* 0 elements are beyond.*1 of 64 rows"):
            expectation.check(wrong)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_row_gets_no_more_than_the_mean_does(dtype):
    truth = torch.ones(64, 64, dtype=torch.float64)
    truth[0, 1:] = 1024
    step = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1)
    allowed = step * (1 + truth.mean().item() / 2)
    result = truth.to(dtype)
    result[0, 0] += 0.8 * allowed
    check(result, truth, truth.to(dtype))
    result[0, 0] += 0.4 * allowed
    with pytest.raises(AccuracyError, match="That applies to this row"):
        check(result, truth, truth.to(dtype))


@pytest.mark.parametrize("width", [1, 3, 9])
def test_short_rows_are_not_held_to_a_size_that_is_tiny_by_chance(width):
    for seed in range(5):
        a, b = operands(1001, width, 256, torch.bfloat16, seed)
        truth = a.float() @ b.float()
        noise = torch.randn(truth.shape, generator=torch.Generator().manual_seed(seed)) * 16 * 2**-13
        assert expect(torch.matmul, [a, b]).check((truth + noise).bfloat16()) < 0.7


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_row_that_cancels_may_keep_a_residue_of_its_terms(dtype):
    def reference(x, y):
        return (x.float() / 3 * 3 - y.float() / 7 * 7).to(x.dtype)

    x, y = operands(64, 64, 64, dtype)
    y[:4] = x[:4]
    expectation, result = expect(reference, [x, y]), x - y
    result[:4] += 2**-20
    expectation.check(result)
    result[:4] += 2**-6
    with pytest.raises(AccuracyError):
        expectation.check(result)


def test_a_gradient_from_autograd_is_held_to_the_scale_of_the_whole():
    def by_autograd(x, grad):
        leaf = x.clone().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(leaf * leaf / 2, leaf, grad)

    x, grad = operands(64, 64, 64, torch.bfloat16)
    grad[0] /= 1024
    result = x * grad
    result[0] += 2**-10
    expect(by_autograd, [x, grad]).check(result)
    with pytest.raises(AccuracyError):
        expect(torch.mul, [x, grad]).check(result)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_exact_result_passes_where_fp32_cancels_in_a_whole_row(approximate):
    def reference(grad, z):
        return torch.ops.aten.gelu_backward(grad, z, approximate=approximate)

    generator = torch.Generator().manual_seed(0)
    grad, noise = torch.randn(2, 257, 136, generator=generator)
    inputs = [grad.half(), (torch.linspace(-12, 4, 257)[:, None] + noise).half()]
    expect(reference, inputs).check(reference(*(one.double() for one in inputs)).half())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_numbers_may_differ_by_rounding_and_no_more(dtype):
    x = torch.randn(64, 1000, dtype=dtype, generator=torch.Generator().manual_seed(0))
    expectation = expect(torch.fft.fft, [x])
    result = torch.fft.fft(x * 3) / 3
    assert 0 < expectation.check(result) <= 1
    expectation.check_roughly(result * 1.01)
    with pytest.raises(AccuracyError, match="of its norm"):
        expectation.check_roughly(result.conj())
    with pytest.raises(AccuracyError, match="expected complex numbers"):
        expectation.check(torch.view_as_real(result).flatten(1))
    result[3, 5] += 100j * torch.finfo(dtype).eps * result.abs().mean()
    with pytest.raises(AccuracyError, match=r"1 of 128000 elements are wrong; the worst, at \(3, 11\)"):
        expectation.check(result)


def test_float64_keeps_its_slack_for_torchs_error_at_any_size(monkeypatch):
    monkeypatch.setattr("tileops.core.accuracy._MOST_SAMPLED", 16)
    x = torch.randn(64, 4096, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = expect(lambda x: x.cumsum(-1), [x])
    in_blocks = x.view(64, 64, 64).cumsum(-1)
    before = in_blocks[..., -1].cumsum(-1) - in_blocks[..., -1]
    expected.check((in_blocks + before[..., None]).view_as(x))
    with pytest.raises(AccuracyError):
        expected.check(x.cumsum(-1) * (1 + 1e-12))


def test_a_float32_sum_of_16_bit_terms_may_take_another_order_and_no_more():
    x = torch.randn(4096, 520, generator=torch.Generator().manual_seed(0)).half()

    def in_order(terms):
        return sum(terms.to(torch.promote_types(terms.dtype, torch.float32)).square().sub(1).unbind(1))

    expected = expect(in_order, [x])
    expected.check(in_order(x.double()).float())
    expected.check(in_order(x.flip(1)))
    with pytest.raises(AccuracyError):
        expected.check(in_order(x) + 2**-10)
