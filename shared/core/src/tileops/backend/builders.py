"""Registering a target's builder for an op, whose name is checked as far as it can be.

The op may belong to a family that is absent, or be defined later, and real names lie close together: Gelu,
Celu and Glu; Gemm and Gemv. So an unknown name is refused only if no op would be called that.
"""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches

from tileops.core import Op, targets
from tileops.core.errors import BackendError
from tileops.manifest import SpecError, families, family_specs
from tileops.manifest.errors import hint
from tileops.manifest.published import INDEX

_OP_NAME = re.compile(r"[A-Z][A-Za-z0-9]*")
_SUFFIX = re.compile(r"([FB]wd)?Op$")
# In a shorter stem these slips can make another real name, as from Erf to Ref, or from Tanh to Tan.
_SHORTEST_TO_SWAP = 4
_SHORTEST_TO_DROP = 6
_ALIKE = 0.88  # About one letter in nine differs.


def register_kernel_builder(op: str, target: str, build: targets.Builder) -> None:
    """Let ``target`` serve the op of that name, or with ``"*"`` each op that it has no other builder for.

    ``build(op, binding, device)`` runs when a call's shapes or dtypes are new, and returns a function of
    the op's inputs. That gets them in the spec's order, contiguous, with None for an absent one, and
    returns new, contiguous outputs.

    Raises:
        BackendError: ``op`` cannot be an op's name, or is a known op's with a slip in typing.
    """
    if not isinstance(op, str):
        raise TypeError(f"op must be the name of an op, got {op!r}")
    if not is_known(op):
        known = sorted(set(_known_ops()))
        meant = [name for name in known if op.lower() == name.lower() or op in _slips(name)]
        if meant or not _OP_NAME.fullmatch(op):
            advice = hint(op, meant) or hint(op, known) or hint(f"{op}FwdOp", known)
            raise BackendError(f"there is no op named {op!r}{advice}")
        stems = {_SUFFIX.sub("", name) for name in known}
        is_other_direction = op.endswith(("FwdOp", "BwdOp")) and _SUFFIX.sub("", op) in stems
        if not is_other_direction and (near := get_close_matches(op, known, n=1, cutoff=_ALIKE)):
            warnings.warn(f"no known op is named {op!r}{hint(op, near)}", RuntimeWarning, stacklevel=2)
    targets.add_builder(op, target, build)


def is_known(op: str) -> bool:
    """Return whether an op of that name is published, installed or defined in this process."""
    return op == targets.EVERY_OP or op in _known_ops()


def _known_ops() -> Iterator[str]:
    """The installed families come last, since it takes a moment to read their specs."""
    for names in json.loads(INDEX.read_bytes()).values():
        yield from filter(_OP_NAME.fullmatch, names)
    classes = [Op]
    for cls in classes:
        classes += cls.__subclasses__()
        if hasattr(cls, "spec"):
            yield cls.spec.name
    for module in families().values():
        with suppress(SpecError):
            yield from family_specs(module)


def _slips(name: str) -> Iterator[str]:
    """Yield ``name`` with a letter doubled, left out, or swapped with the next."""
    stem = len(_SUFFIX.sub("", name))
    for at, letter in enumerate(name):
        before, after, in_suffix = name[:at], name[at + 1 :], at >= stem
        if not letter.isalpha():
            continue
        yield before + letter * 2 + after
        if in_suffix or (letter.islower() and (stem >= _SHORTEST_TO_DROP or after.startswith(letter))):
            yield before + after
        if in_suffix or stem >= _SHORTEST_TO_SWAP:
            yield before + after[:1] + letter + after[1:]
    if name.endswith("wdOp"):
        yield name.removesuffix("Op")
