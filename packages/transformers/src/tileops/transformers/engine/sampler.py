"""From a step's logits to its tokens. Each running request has a row of state on the device."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tileops import reduction, sampling
from tileops.core import shared_op
from tileops.transformers.decoder import Decoder
from tileops.transformers.engine.batches import Layout
from tileops.transformers.engine.graphs import Workspace
from tileops.transformers.engine.scheduler import Request

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class Sampler(NamedTuple):
    """By row: the latest token and its log-probability; and for penalties, which tokens have occurred."""

    tokens: Tensor
    logprobs: Tensor | None
    counts: Tensor | None
    in_prompt: Tensor | None

    @classmethod
    def create(
        cls, workspace: Workspace, decoder: Decoder, layout: Layout, *, logprobs: bool, penalties: bool
    ) -> "Sampler":
        rows = layout.spare_row + 1
        vocabulary = decoder.vocabulary
        return cls(
            workspace.buffer("tokens", (rows,), torch.int64).zero_(),
            workspace.buffer("logprobs", (rows,), torch.float32) if logprobs else None,
            workspace.buffer("counts", (rows, vocabulary), torch.int32) if penalties else None,
            workspace.buffer("in_prompt", (rows, vocabulary), torch.bool) if penalties else None,
        )

    def admit(self, request: Request) -> None:
        if self.counts is None or self.in_prompt is None:
            return
        prompt, tokens = (
            torch.tensor(ids, dtype=torch.int64, device="cpu").to(self.counts.device, non_blocking=True)
            for ids in (request.prompt, request.tokens)
        )
        self.in_prompt[request.row].zero_().index_fill_(0, prompt, True)
        _count(self.counts[request.row].zero_(), tokens)

    def __call__(self, logits: Tensor, inputs: Mapping[str, Tensor]) -> None:
        rows = inputs["rows"]
        penalized = logits
        if self.counts is not None and self.in_prompt is not None:
            penalties = {name: inputs[name] for name in _PENALTIES}
            penalized = sampling.apply_penalties(logits, self.counts, self.in_prompt, rows, **penalties)
        settings = [inputs[name] for name in ("seeds", "temperature", "top_k", "top_p", "min_p")]
        tokens = shared_op(sampling.SamplingFromLogitsFwdOp)(penalized, *settings)
        self.tokens.index_copy_(0, rows, tokens)
        if self.counts is not None:
            _count(self.counts.view(-1), tokens.add(rows, alpha=self.counts.shape[1]))
        if self.logprobs is not None:
            losses = reduction.cross_entropy(logits, tokens, reduction="none", dtype=torch.float32)
            self.logprobs.index_copy_(0, rows, losses.neg_())


def _count(counts: Tensor, indices: Tensor) -> None:
    counts.index_add_(0, indices, counts.new_ones(len(indices)))
