"""What a contract is about: an op, perhaps held to one kernel; and the check that every call gets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from tileops.core import Op, accuracy, dispatch, plan
from tileops.core.check import Route, check
from tileops.core.device import DeviceFacts
from tileops.core.errors import OpNotAvailableError
from tileops.core.tensors import Inputs, as_tuple
from tileops.testing.calls import Call, Sizes
from tileops.testing.memory import Poisoned, Watch, laid_out


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


@contextmanager
def about(what: object) -> Iterator[None]:
    """Name the call in whatever is raised, since a contract makes up its own."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in {what}")
        raise


def copies(inputs: Inputs) -> list[torch.Tensor | None]:
    return [None if t is None else t.detach().clone(memory_format=torch.contiguous_format) for t in inputs]


@dataclass(frozen=True)
class Subject:
    """An op class under test.

    Attributes:
        key: The kernel that is to serve, or None to leave that to selection.
        facts: The GPU for which calls are chosen.
        turn: Where among the op's variants to start, so that its kernels do not all try the same ones.
        repeatable: Whether equal inputs have to give equal bits.
        unrepeatable_keys: The kernels for which they do not have to, even so.
        inert: The params, as ``"Op.param"``, that are said not to change the output.
    """

    op_type: type[Op]
    facts: DeviceFacts
    sizes: Sizes
    key: str | None = None
    device: str = "cuda"
    turn: int = 0
    repeatable: bool = True
    unrepeatable_keys: frozenset[str] = frozenset()
    inert: frozenset[str] = frozenset()

    def op(self, call: Call) -> Op:
        return self.op_type(**call.params)

    def preferring(self) -> AbstractContextManager[None]:
        return nullcontext() if self.key is None else dispatch.prefer(self.key)

    def accepts(self, call: Call) -> bool:
        """Whether the spec admits the call and the kernel takes it. Nothing compiles."""
        if not call.admitted or self.key is None:
            return call.admitted
        try:
            with self.preferring():
                choices = dispatch.explain(self.op(call), *call.inputs("meta"), arch=self.facts)
        except OpNotAvailableError:
            return False  # that no kernel takes it is the sweep's finding
        return any(choice.key == self.key for choice in choices)

    def call(self, profile: str = "ragged", turn: int = 0) -> Call:
        """The accepted call nearest to a profile of sizes, in the first accepted variant from ``turn`` on."""
        variants = self.sizes.variants
        start = (turn + self.turn if turn else 0) % len(variants)
        for variant in (*variants[start:], *variants[:start]):
            if (call := self.sizes.find(variant, profile, self.accepts)) is not None:
                return call
        raise AssertionError(
            f"found no call of {self.op_type.__name__} that {self.key} accepts on sm_{self.facts.arch}; "
            "add a workload row that it serves"
        )

    def verify(
        self,
        call: Call,
        inputs: Inputs | None = None,
        layouts: Sequence[str] = (),
        *,
        reference: Callable[..., Any] | None = None,
        any_kernel: bool = False,
    ) -> None:
        """Run the call twice, once watched, and check its values, its writes and what served it.

        Args:
            inputs: Its values, if not random ones.
            layouts: How each input lies in memory, if not contiguous.
            reference: What to compare with, if not the op's own reference.
            any_kernel: Whether another kernel may serve, as when this one cannot take a view.
        """
        with about(f"{call} {' '.join(layouts)}"):
            op = self.op(call)
            values = call.inputs(self.device) if inputs is None else inputs
            with self.preferring():
                # Unwatched first: it compiles, and unlike the watch it lets scratch be freed early.
                plain = tensors_of(place(values, layouts))
                _make_a_plan(op, plain)
                plain_result = op(*plain)
                placed = place(values, layouts)
                given = tensors_of(placed)
                originals = copies(given)
                before = [None if one is None else one.bytes.clone() for one in placed]
                with dispatch.eager(), Watch() as watch:
                    result = op(*given)
            served = op.last_call.kernels
            require(any_kernel or self.key in (None, *served), f"{served} served, and not {self.key}")
            require(not watch.arithmetic, f"torch did part of the work: {watch.arithmetic}")
            require(not (hit := list(watch.overruns())), f"wrote outside the tensors {hit}")
            expected = accuracy.expect(reference or op.reference, originals, call.mutated)
            expected.check(result, given)
            if self.repeatable and self.unrepeatable_keys.isdisjoint(served):
                same = map(same_bits, [*as_tuple(result), *given], [*as_tuple(plain_result), *plain])
                require(all(same), "the same inputs gave different bits the second time")
            else:
                expected.check(plain_result, plain)
            for name, one, original, old in zip(call.binding.inputs, placed, originals, before, strict=True):
                if one is not None and original is not None and old is not None:
                    if name in call.binding.mutated:
                        one.tensor.copy_(original)
                    require(torch.equal(one.bytes, old), f"wrote to the input {name}, or next to it")


def _make_a_plan(op: Op, inputs: Inputs) -> None:
    """Have the next such call go by a plan if it can, since a watched one goes the direct way."""
    checked = check(op, inputs)
    if checked.traceable and checked.route is not Route.TARGET:
        with suppress(Exception):  # The contract on plans says whether it should have had one.
            plan.add(op, checked, inputs)


def place(values: Inputs, layouts: Sequence[str] = ()) -> list[Poisoned | None]:
    """Each input in its layout, amid poison, so that a read out of bounds spoils the result."""
    return [
        None if tensor is None else laid_out(tensor, layouts[at] if layouts else "contiguous", at)
        for at, tensor in enumerate(values)
    ]


def tensors_of(placed: Sequence[Poisoned | None]) -> list[torch.Tensor | None]:
    return [None if one is None else one.tensor for one in placed]


def layouts_for(call: Call, layout: str, only: int | None = None) -> list[str]:
    """``layout`` for each input that can have it, or for the one at position ``only``."""

    def fits(at: int) -> bool:
        # Repeating one value would break what an index tensor promises, and cannot be written to.
        declared = call.spec.inputs[at]
        repeatable = not (declared.values or declared.requires or at in call.mutated)
        return only in (None, at) and (layout != "stride-0" or repeatable)

    return [layout if fits(at) else "contiguous" for at in range(len(call.spec.inputs))]


def same_bits(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    left, right = (t.reshape(-1).clone(memory_format=torch.contiguous_format) for t in (one, other))
    return not one.numel() or torch.equal(left.view(torch.uint8), right.view(torch.uint8))
