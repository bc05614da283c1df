"""Checking and timing an op beside its peers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from tileops.bench import plugin
from tileops.bench.case import Case
from tileops.bench.results import Measured, Row
from tileops.core import Op, accuracy, roofline, timer
from tileops.core.tensors import replicas
from tileops.records import capture
from tileops.testing import host

_OURS = "tileops"


class Runner:
    """Times ``op`` on ``case``."""

    _device = "cuda"

    def __init__(self, op: Op, case: Case) -> None:
        if not isinstance(op, Op) or op.spec is not case.binding.spec or op.params != case.arguments:
            raise ValueError(f"op must be a {case.op_type.__name__}(**case.arguments), got {op!r}")
        self.op = op
        self.case = case

    def compare(
        self,
        peers: Mapping[str, Callable[..., Any]],
        *,
        eager: Collection[str] = (),
        check_peer: Callable[[Any, Any], None] | None = None,
        seconds: float = 0.1,
    ) -> Row:
        """Check the op and each peer against the case's reference, then time them all.

        Under pytest the row goes into the family's result file as well.

        Args:
            peers: Other implementations, by name. Each takes the op's inputs, with None for an absent
                one, and returns its outputs. A CUDA graph must be able to capture it.
            eager: The names of peers that no graph can capture, which are timed as eager calls.
            check_peer: Given a peer's result and the op's, raises if the first is wrong. This is for peers
                that cannot match the reference, such as those that draw random numbers.
            seconds: Device time to spend on each implementation.
        """
        op, case = self.op, self.case
        if all(isinstance(peer, Op) for peer in peers.values()):
            raise ValueError(f"{case.id}: compare() needs at least one peer that is not a tileops op")
        if _OURS in peers:
            raise ValueError(f"{case.id}: {_OURS!r} is the name of the op itself; give the peer another")
        if host.card() is None:
            raise RuntimeError(f"{case.id}: a benchmark needs a CUDA GPU")
        functions: dict[str, Callable[..., Any]] = {_OURS: op, **peers}
        inputs = case.inputs(self._device)
        with capture.watching():
            self._check(functions, inputs, check_peer)
        timings = timer.compare(functions, inputs, seconds=seconds, eager=eager)
        measured = {
            name: Measured(round(timing.median_us, 3), round(timing.spread, 4), round(timing.host_us, 2))
            for name, timing in timings.items()
        }
        ours = measured.pop(_OURS)
        device = torch.device(self._device)
        share = roofline.roofline_share(*op.eval_roofline(), op.roof_key(), ours.device_us, device)
        served = tuple(dict.fromkeys(op.last_call.kernels)) or (op.last_call.target,)
        row = Row(op.spec.name, case.id, case.group, served, ours, measured, round(share, 4))
        plugin.report(row)
        return row

    def _check(
        self,
        functions: Mapping[str, Callable[..., Any]],
        inputs: list[torch.Tensor | None],
        check_peer: Callable[[Any, Any], None] | None = None,
    ) -> None:
        binding = self.case.binding
        mutated = [at for at, name in enumerate(binding.inputs) if name in binding.mutated]
        expected = accuracy.expect(self.case.reference, inputs, mutated)
        for name, function in functions.items():
            given = replicas(inputs)
            try:
                with torch.no_grad():
                    result = function(*given)
                if name == _OURS:
                    expected.check(ours := result, given)
                elif check_peer is not None:
                    check_peer(result, ours)
                else:  # A peer that buys speed with accuracy is still one to beat.
                    expected.check_roughly(result)
            except accuracy.AccuracyError as error:
                raise accuracy.AccuracyError(f"{name} is wrong on {self.case.id}: {error}") from None
