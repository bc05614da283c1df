"""The family against torch as servers write it: one sort in the logits' dtype, and sums in float32.

Where a ``topk`` of the largest k in the batch can stand in for the sort, that is a peer too; it gets that k
from outside the timing. No peer draws the same tokens from the same seeds, so a peer's are only checked to
lie in the vocabulary.
"""

import pytest
import torch

from tileops import bench, sampling


def least_kept(ordered, top_k, top_p):
    least = ordered[:, -1:] if top_k is None else ordered.gather(1, top_k.long()[:, None] - 1)
    if top_p is None:
        return least
    probs = ordered.masked_fill(ordered < least, -torch.inf).softmax(-1, torch.float32)
    short = (probs.cumsum(-1) < top_p[:, None]).sum(-1, keepdim=True)
    return ordered.gather(1, short.clamp(max=ordered.shape[1] - 1))


def draw(probs):
    """What ``torch.multinomial`` does for one sample, without its checks."""
    return (probs / torch.empty_like(probs).exponential_()).argmax(-1)


def from_logits(order, logits, seeds=None, temperature=None, top_k=None, top_p=None, min_p=None):
    if temperature is not None:
        logits = logits / temperature[:, None].to(logits.dtype)
    if top_k is not None or top_p is not None:
        logits = logits.masked_fill(logits < least_kept(order(logits), top_k, top_p), -torch.inf)
    if min_p is not None:
        logits = logits.masked_fill(logits < logits.amax(-1, True) + min_p.log()[:, None], -torch.inf)
    return logits if seeds is None else draw(logits.softmax(-1, torch.float32))


def chain(draft_probs, draft_tokens, target_probs, seeds):
    draft, target = (p.gather(-1, draft_tokens[..., None])[..., 0] for p in (draft_probs, target_probs))
    accepted = (torch.rand_like(draft) * draft < target).cumprod(1).sum(1)
    rows, drafts = torch.arange(len(seeds), device=seeds.device), draft.shape[1]
    offered = draft_probs[rows, accepted.clamp(max=drafts - 1)] * (accepted < drafts)[:, None]
    tokens = torch.nn.functional.pad(draft_tokens, (0, 1))
    tokens = torch.where(torch.arange(drafts + 1, device=seeds.device) < accepted[:, None], tokens, -1)
    drawn = draw((target_probs[rows, accepted] - offered).clamp(min=0))
    return tokens.scatter(1, accepted[:, None], drawn[:, None]), accepted


def peers_of(case):
    given = dict(zip(case.binding.inputs, case.inputs(), strict=True))
    if "logits" not in given:
        return {"torch": (lambda probs, seeds: draw(probs)) if "probs" in given else chain}

    def by(order):
        return lambda *inputs: from_logits(order, **dict(zip(given, inputs, strict=True)))

    peers = {
        "torch" if list(given) == ["logits", "min_p"] else "sort": by(
            lambda x: x.sort(descending=True).values
        )
    }
    if given.get("top_k") is not None:
        most = 2 * int(given["top_k"].max())  # With room for ties.
        peers["topk"] = by(lambda x: x.topk(most).values)
    return peers


def similar(case):
    """Float32 sums may move a row's cutoff by a few tokens."""

    def check(result, ours):
        if "masked" in case.binding.outputs:
            assert ((result > -torch.inf) != (ours > -torch.inf)).sum() <= 0.02 * (ours > -torch.inf).sum()
        else:
            tokens = result[0] if isinstance(result, tuple) else result
            assert tokens.shape == case.binding.outputs["tokens"].shape
            assert tokens.max() < case.binding.indices["V"]

    return check


CASES = [
    *bench.cases(sampling.TopKMaskFwdOp),
    *bench.cases(sampling.TopPMaskFwdOp),
    *bench.cases(sampling.MinPMaskFwdOp),
    *bench.cases(sampling.TopKTopPMaskFwdOp),
    *bench.cases(sampling.SamplingFromLogitsFwdOp),
    *bench.cases(sampling.SamplingFromProbsFwdOp),
    *bench.cases(sampling.ChainSpeculativeSamplingFwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_sampling(case):
    bench.Runner(case.op_type(), case).compare(peers_of(case), check_peer=similar(case))


@pytest.mark.parametrize("case", bench.cases(sampling.ApplyPenaltiesFwdOp), ids=str)
def test_penalties(case):
    bench.Runner(case.op_type(), case).compare({"torch": case.reference, "compiled": case.compiled()})
