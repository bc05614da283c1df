"""The losses of a layer's logits, against torch's own functions and autograd."""

import pytest
import torch
from torch.nn import functional

from tileops import gemm
from tileops.core import accuracy, building_for, dispatch, stated_facts
from tileops.core.program import programs_for
from tileops.gemm.kernels.logits import chunks
from tileops.testing.memory import Watch
from tileops.testing.sanitizer import memcheck

# No tile divides these. The second has rows that TMA cannot read.
SIZES = [pytest.param(4296, 72, id="aligned"), pytest.param(203, 36, id="odd")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_chunk_rows", lambda classes: 128)


def inputs_of(device, tokens, classes, hidden):
    x, weight = torch.randn(tokens, hidden), 3 * torch.randn(classes, hidden) / hidden**0.5
    labels = torch.randint(classes, (tokens,))
    labels[1::5] = -100
    return x.to(device, torch.bfloat16), weight.to(device, torch.bfloat16), labels.to(device)


def scores_of(x, weight, softcap):
    logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def with_gradients(function, x, weight, *grads):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
    with torch.enable_grad():
        results = function(*leaves)
        return *(one.detach() for one in results), *torch.autograd.grad(results, leaves, grads or None)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("classes", "hidden"), SIZES)
@pytest.mark.parametrize(("softcap", "smoothing", "z_loss"), [(None, 0.0, 0.0), (5.0, 0.3, 0.05)])
def test_cross_entropy(device, classes, hidden, softcap, smoothing, z_loss):
    x, weight, labels = inputs_of(device, 257, classes, hidden)

    def theirs(x, weight):
        scores = scores_of(x, weight, softcap)
        loss = functional.cross_entropy(scores, labels, label_smoothing=smoothing)
        return (loss + z_loss * scores.logsumexp(1)[labels != -100].square().mean(),)

    def ours(x, weight):
        options = {"softcap": softcap, "label_smoothing": smoothing, "z_loss": z_loss}
        return (gemm.linear_cross_entropy(x, weight, labels, **options),)

    expected = accuracy.expect(lambda *given: with_gradients(theirs, *given), [x, weight])
    expected.check(with_gradients(ours, x, weight))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("softcap", "temperature"), [(None, 1.0), (5.0, 0.7)])
def test_log_probs(device, softcap, temperature):
    x, weight, labels = inputs_of(device, 150, 4296, 72)

    def theirs(x, weight):
        scores = scores_of(x, weight, softcap) / temperature
        entropy = torch.distributions.Categorical(logits=scores).entropy()
        return -functional.cross_entropy(scores, labels, reduction="none"), entropy

    def ours(x, weight):
        return gemm.linear_log_probs(x, weight, labels, softcap=softcap, temperature=temperature)

    given = [x, weight, *torch.randn(2, 150).to(device)]
    accuracy.expect(lambda *given: with_gradients(theirs, *given), given).check(with_gradients(ours, *given))


@pytest.mark.parametrize("chunk_size", [1, 101, 4096])
def test_any_chunk_size(device, chunk_size):
    x, weight, labels = inputs_of(device, min(3 * chunk_size, 257), 4296, 72)

    def loss_by(function):
        return lambda *given: with_gradients(lambda x, weight: (function(x, weight),), *given)

    theirs = loss_by(lambda x, weight: functional.cross_entropy(scores_of(x, weight, None), labels))
    ours = loss_by(lambda x, weight: gemm.linear_cross_entropy(x, weight, labels, chunk_size=chunk_size))
    accuracy.expect(theirs, [x, weight]).check(ours(x, weight))


def test_reductions_and_a_second_backward_pass(device):
    x, weight, labels = inputs_of(device, 10, 4296, 72)
    x.requires_grad_(), weight.requires_grad_()
    total = gemm.linear_cross_entropy(x, weight, labels, reduction="sum")
    assert gemm.linear_cross_entropy(x, weight, labels) == total / 8
    for items in 32, torch.tensor(32, device=device):
        assert gemm.linear_cross_entropy(x, weight, labels, num_items_in_batch=items) == total / 32
    (first,) = torch.autograd.grad(4 * total, x, retain_graph=True)
    (second,) = torch.autograd.grad(2 * total, x)
    assert torch.equal(first, 2 * second)


@pytest.mark.parametrize("tokens", [0, 3])
def test_without_a_token_that_counts_the_mean_is_nan_and_its_gradients_are_zero(device, tokens):
    x, weight, labels = inputs_of(device, tokens, 4296, 72)
    loss, *grads = with_gradients(
        lambda *leaves: (gemm.linear_cross_entropy(*leaves, labels.fill_(-100)),), x, weight
    )
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


def test_a_label_out_of_range_gives_nan(device):
    x, weight, _ = inputs_of(device, 4, 4296, 72)
    log_probs, entropy = gemm.linear_log_probs(
        x, weight, torch.tensor([4295, 4296, -1, 2**32], device=device)
    )
    assert log_probs.isnan().tolist() == [False, True, True, True]
    assert entropy.isfinite().all()


def test_a_token_has_the_same_log_probability_in_any_batch(device):
    x, weight, labels = inputs_of(device, 140, 4296, 72)
    whole, part = (
        gemm.linear_log_probs(x, weight, labels),
        gemm.linear_log_probs(x[130:], weight, labels[130:]),
    )
    for one, other in zip(whole, part, strict=True):
        torch.testing.assert_close(one[130:], other, rtol=0, atol=0.1 if device == "cpu" else 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "none"}, "reduction"),
        ({"reduction": "sum", "num_items_in_batch": 3}, "num_items_in_batch"),
        ({"softcap": 0.0}, "softcap"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"chunk_size": 0}, "chunk_size"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gemm.linear_cross_entropy(*inputs_of("cpu", 3, 16, 8), **options)


@pytest.mark.full
def test_it_compiles_into_one_graph():
    x, weight, labels = inputs_of("cpu", 9, 16, 8)

    def loss(x, weight):
        return (gemm.linear_cross_entropy(x, weight, labels),)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, x, weight), with_gradients(loss, x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)  # The reference has no chunks.
@pytest.mark.usefixtures("small_chunks")
def test_labels_that_cancel_across_chunks_leave_the_small_terms(device):
    x, weight, _ = inputs_of(device, 384, 4296, 2056)
    labels = torch.arange(384, device=device) % 128 // 2  # Each class twice in each chunk.
    x[256:] = -x[:128]
    labels[128:256] += 64

    def loss_by(function):
        return lambda *given: with_gradients(lambda x, weight: (function(x, weight),), *given)

    theirs = loss_by(lambda x, weight: functional.cross_entropy(scores_of(x, weight, None), labels))
    ours = loss_by(lambda x, weight: gemm.linear_cross_entropy(x, weight, labels))
    results = theirs(x.float(), weight.float()), theirs(x, weight), ours(x, weight)
    truth, own, found = (grad_weight[:64].float() for _, _, grad_weight in results)
    assert (found - truth).norm() <= 2 * (own - truth).norm()


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck("""
import torch
from tileops import gemm
for classes, hidden in (4296, 72), (203, 36):
    x, weight = (torch.randn(rows, hidden).bfloat16().cuda().requires_grad_() for rows in (37, classes))
    labels = torch.tensor([classes - 1, -100, classes, 0, -1] * 7 + [0, classes - 1]).cuda()
    gemm.linear_cross_entropy(x, weight, labels, chunk_size=20).backward()
torch.cuda.synchronize()
""")


def llama_head(trains_weight):
    like = {"device": "meta", "dtype": torch.bfloat16}
    x = torch.empty(8192, 4096, **like, requires_grad=True)
    weight = torch.empty(128256, 4096, **like, requires_grad=trains_weight)
    return x, weight, torch.empty(8192, dtype=torch.int64, device="meta")


@pytest.mark.parametrize(("trains_weight", "gemms", "gib"), [(True, 4, 1.2), (False, 2, 0.2)])
def test_a_step_of_llama_takes_little_beyond_its_gradients(trains_weight, gemms, gib):
    inputs = llama_head(trains_weight)
    with building_for(stated_facts(90), compile=False), dispatch.eager(), Watch() as watch:
        gemm.linear_cross_entropy(*inputs).backward()
    assert inputs[0].nbytes < watch.allocated < gib * 2**30
    with programs_for(stated_facts(90)) as programs:
        gemm.linear_cross_entropy(*inputs)
    assert len(programs) == gemms + 2 + 2 * trains_weight  # With those of the rows, sums and labels' terms.
