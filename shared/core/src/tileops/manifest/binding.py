"""The one binding function, from params and tensor metadata to indices, and its inverse.

Sizes may be ``SymInt``. They are only compared and computed with, never hashed or converted, so tracing
learns the relations that the spec states and nothing about their values.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

import torch

from .errors import hint
from .expr import PASSED, Expr
from .functions import dtype_name, holds
from .model import Index, OpSpec, Pattern, TensorSpec, Term

Env = dict[str, Any]


class TensorMeta(NamedTuple):
    """All that a spec says of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Binding(NamedTuple):
    """One call of an op. An absent input or a null output is ``None``; an unbound index is left out."""

    spec: OpSpec
    params: Mapping[str, Any]
    indices: Mapping[str, Any]
    inputs: Mapping[str, TensorMeta | None]
    outputs: Mapping[str, TensorMeta | None]
    mutated: tuple[str, ...]

    def flops(self) -> int:
        """The arithmetic of this call, by the spec's ``roofline.flops``."""
        if self.spec.flops is None:
            raise ValueError(f"{self.spec.name}: the spec has no roofline")
        return self._amount(self.spec.flops)

    def bytes(self) -> int:
        """``roofline.bytes``, or else each tensor once, and a mutated input twice."""
        if self.spec.bytes is not None:
            return self._amount(self.spec.bytes)
        moved = [*self.inputs.values(), *self.outputs.values(), *(self.inputs[n] for n in self.mutated)]
        return sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in moved if meta is not None)

    def _amount(self, expr: Expr) -> int:
        try:
            amount = expr(environment(self))
            if type(amount) in (torch.SymInt, torch.SymFloat):
                return cast(int, amount)
            if type(amount) not in (int, float) or not 0 <= amount < math.inf:
                raise ValueError(f"`{expr}` must give a number of at least 0, got {amount!r:.80}")
        except ValueError as error:
            raise ValueError(f"{self.spec.name}: {error}") from None
        return cast(int, round(amount))


def environment(binding: Binding) -> Env:
    """What the spec's expressions see in this call."""
    return {**binding.params, **binding.indices, PASSED: binding.inputs}


def check_params(spec: OpSpec, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the op's params in order, checked against their types and with the defaults filled in."""
    _refuse_unknown(spec, "param", values, [param.name for param in spec.params])
    for param in spec.params:
        if param.required and param.name not in values:
            raise TypeError(f"{spec.name}: param '{param.name}' ({param.type}) is required")
    return {p.name: p.check(spec.name, values.get(p.name, p.default)) for p in spec.params}


def bind(
    spec: OpSpec, params: Mapping[str, Any], inputs: Mapping[str, TensorMeta | torch.Tensor | None]
) -> Binding:
    """Check a call against the spec, and infer its indices and outputs.

    ``params`` is what ``check_params`` returned; a complete set is not checked again.

    Raises:
        TypeError: an input is missing, is not a tensor or has the wrong dtype.
        ValueError: a rank or a size is wrong, or a shape rule does not hold.
    """
    if len(params) != len(spec.params):
        params = check_params(spec, params)
    try:
        return _bind(spec, params, inputs, {**params, PASSED: inputs})
    except ValueError as error:
        raise ValueError(f"{spec.name}: {error}") from None


def instantiate(
    spec: OpSpec, params: Mapping[str, Any], indices: Mapping[str, Any], some: Collection[str] = ()
) -> Binding:
    """Return the call that has these indices, and passes the optional inputs named in ``some``.

    Raises:
        ValueError: an index is missing or out of range, or the spec's rules refuse the call.
    """
    params = check_params(spec, params)
    _refuse_unknown(spec, "index", indices, [index.name for index in spec.forall], ValueError)
    _refuse_unknown(spec, "optional input", some, [t.name for t in spec.inputs if t.optional], ValueError)
    passed = {t.name: t for t in spec.inputs if not t.optional or t.name in some}
    env = {**params, PASSED: passed}
    try:
        env |= {i.name: _check_index(i, indices[i.name]) for i in spec.forall if i.name in indices}
        passed |= {t.name: t for t in spec.inputs if not _flag(t.optional, env)}
        inputs = {name: _evaluate(tensor, env) for name, tensor in passed.items()}
        # Indices that tensors give are bound afresh, so the result is what a real call would get.
        for tensor in spec.inputs:
            for name in tensor.names - params.keys():
                env.pop(name, None)
        binding = _bind(spec, params, inputs, env)
        _check_rules(spec.workload_rules, spec, binding.inputs, environment(binding))
    except TypeError as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"{spec.name}: {error}") from None
    return binding


def _bind(spec: OpSpec, params: Mapping[str, Any], inputs: Mapping[str, Any], env: Env) -> Binding:
    metas: dict[str, TensorMeta | None] = {}
    computed: list[tuple[TensorSpec, Term, Any]] = []  # sizes to check once the plain ones are bound
    computed_dtypes = []
    for tensor in spec.inputs:
        value = inputs.get(tensor.name)
        if value is None:
            if not _flag(tensor.optional, env):
                unless = f" unless `{tensor.optional}`" if tensor.optional else ""
                _refuse_unknown(spec, "input", inputs, [t.name for t in spec.inputs])
                raise TypeError(f"{spec.name}: argument '{tensor.name}' must be a tensor{unless}, got None")
            metas[tensor.name] = None
            continue
        if not isinstance(value, (TensorMeta, torch.Tensor)):
            got = type(value).__name__
            raise TypeError(f"{spec.name}: argument '{tensor.name}' must be a tensor, got {got}")
        shape, dtype = tuple(value.shape), value.dtype
        metas[tensor.name] = TensorMeta(shape, dtype)

        index = tensor.dtype_index
        if index is None:
            computed_dtypes.append((tensor, dtype))
        elif env.setdefault(index.name, dtype) != dtype:
            origin = _origin(spec, metas, env, index.name, tensor)
            raise _dtype_error(spec, tensor, dtype_name(env[index.name]) + origin, dtype)
        elif dtype not in index.dtypes:
            raise _dtype_error(spec, tensor, " or ".join(map(dtype_name, index.dtypes)), dtype)

        pattern = tensor.shape.choose(env)
        sizes = _split(tensor, pattern, shape, env) if pattern.splices else shape
        if len(sizes) != len(pattern.terms):
            raise _rank_error(tensor, pattern, str(len(pattern.terms)), shape)
        for term, size in zip(pattern.terms, sizes):  # noqa: B905 (just checked, and strict= is slow)
            if term.index is None:
                computed.append((tensor, term, size))
            elif (known := env.setdefault(term.index, size)) is not size and not _same(known, size):
                raise _size_error(spec, tensor, term, metas, env)

    if not inputs.keys() <= metas.keys():
        _refuse_unknown(spec, "input", inputs, list(metas))
    if computed:
        _solve(spec, computed, metas, env)
    for tensor, dtype in computed_dtypes:
        if tensor.dtype(env) != dtype:
            givers = [t.name for t in spec.inputs if metas[t.name] and t.dtype.name in tensor.dtype.names]
            origin = f" (from '{givers[0]}')" if givers else ""
            raise _dtype_error(spec, tensor, dtype_name(tensor.dtype(env)) + origin, dtype)
    if spec.dtype_combos and not spec.admits(env):
        raise _combo_error(spec, metas, env)
    if spec.shape_rules:
        _check_rules(spec.shape_rules, spec, metas, env)

    try:
        outputs = {
            t.name: None if t.nullable and _is_null(t, env) else _evaluate(t, env) for t in spec.outputs
        }
    except ValueError as error:
        raise ValueError(
            f"{error}{_shapes(spec, metas, {n for t in spec.outputs for n in t.names})}"
        ) from None
    mutated = tuple([t.name for t in spec.inputs if t.mutated and metas[t.name] and _flag(t.mutated, env)])
    indices = {index.name: env[index.name] for index in spec.forall if index.name in env}
    return Binding(spec, params, indices, metas, outputs, mutated)


def _flag(flag: bool | Expr, env: Env) -> bool:
    return flag if isinstance(flag, bool) else bool(flag(env))


def _is_null(output: TensorSpec, env: Env) -> bool:
    return not output.names <= env.keys() if output.nullable is True else _flag(output.nullable, env)


def _same(expected: Any, actual: Any) -> bool:
    if isinstance(actual, tuple):
        return len(expected) == len(actual) and all(map(_same, expected, actual))
    equal = expected == actual
    return equal is True or holds(equal)


def _is_size(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) and holds(value >= 0)


def _sizes(term: Term, env: Env) -> tuple[Any, ...]:
    """The sizes that a computed term stands for. A spliced int counts as one size."""
    value = term.expr(env)
    sizes = value if term.splice and isinstance(value, tuple) else (value,)
    if not all(map(_is_size, sizes)):
        given = term.expr.given(env)
        raise ValueError(f"`{term.expr}` must give whole sizes of at least 0, got {value!r}{given}")
    return sizes


def _split(tensor: TensorSpec, pattern: Pattern, shape: tuple[Any, ...], env: Env) -> tuple[Any, ...]:
    """Give each term its part of ``shape``. One spliced term takes what the others leave."""
    terms, splices = pattern.terms, pattern.splices
    free = splices[0]
    widths = {}
    if len(splices) > 1:
        free = next((i for i in splices if not terms[i].expr.names <= env.keys()), free)
        widths = {i: len(_sizes(terms[i], env)) for i in splices if i != free}
    least = len(terms) - len(splices) + sum(widths.values())
    if len(shape) < least:
        raise _rank_error(tensor, pattern, f"at least {least}", shape)
    widths[free] = len(shape) - least
    parts = shape
    for i in splices:
        parts = (*parts[:i], parts[i : i + widths[i]], *parts[i + widths[i] :])
    return parts


def _solve(
    spec: OpSpec, computed: list[tuple[TensorSpec, Term, Any]], metas: Mapping[str, Any], env: Env
) -> None:
    """Check the computed sizes, after binding each index that appears only in one, as in ``[M, 2 * N]``."""
    count = -1
    while count < len(env):
        count = len(env)
        for tensor, term, size in computed:
            for name, inverse in term.inverses:
                if name not in env and term.expr.names - env.keys() == {name}:
                    env["_size"] = size
                    value = inverse(env)
                    if not _is_size(value):
                        raise _size_error(spec, tensor, term, metas, env)
                    env[name] = value
    for tensor, term, size in computed:
        if not _same(_sizes(term, env) if term.splice else term.expr(env), size):
            raise _size_error(spec, tensor, term, metas, env)


def _evaluate(tensor: TensorSpec, env: Env) -> TensorMeta:
    shape: list[Any] = []
    for term in tensor.shape.choose(env).terms:
        if term.index is None or term.index not in env:
            shape += _sizes(term, env)
        elif term.splice:
            shape += env[term.index]
        else:
            shape.append(env[term.index])
    dtype = tensor.dtype(env)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the dtype of '{tensor.name}', `{tensor.dtype}`, gives {dtype!r}")
    return TensorMeta(tuple(shape), dtype)


def _check_index(index: Index, value: Any) -> Any:
    if index.kind == "DType":
        admitted, wanted = value in index.dtypes, " or ".join(map(dtype_name, index.dtypes))
    elif index.kind == "Dim":
        admitted, wanted = _is_size(value), "an int of at least 0"
    else:
        fits = _is_size if index.kind == "Shape" else lambda item: type(item) is int
        admitted = isinstance(value, tuple | list) and all(map(fits, value))
        wanted = "a list of sizes" if index.kind == "Shape" else "a list of ints"
    if not admitted:
        raise ValueError(f"index {index.name} must be {wanted}, got {dtype_name(repr(value)):.80}")
    return tuple(value) if isinstance(value, tuple | list) else value


def _check_rules(rules: tuple[Expr, ...], spec: OpSpec, metas: Mapping[str, Any], env: Env) -> None:
    for rule in rules:
        if not holds(rule(env)):
            shapes = _shapes(spec, metas, rule.names)
            raise ValueError(f"the rule `{rule}` does not hold{rule.given(env)}{shapes}")


def _shapes(spec: OpSpec, metas: Mapping[str, Any], indices: Collection[str]) -> str:
    """The inputs that have one of these indices, as the tail of a message."""
    involved = [t.name for t in spec.inputs if metas[t.name] and not t.names.isdisjoint(indices)]
    return "".join(f"; '{name}' has shape {metas[name].shape}" for name in involved)


def _refuse_unknown(
    spec: OpSpec, what: str, given: Collection[str], valid: list[str], error: type[Exception] = TypeError
) -> None:
    for name in given:
        if name not in valid:
            raise error(f"{spec.name}: there is no {what} '{name}'{hint(name, valid)}")


def _origin(spec: OpSpec, metas: Mapping[str, Any], env: Env, index: str, here: TensorSpec) -> str:
    """Name the input that gave ``index`` its value, unless that is the one at fault."""
    users = [t for t in spec.inputs if metas.get(t.name) and index in t.names]
    plain = [t for t in users if any(term.index == index for term in t.shape.choose(env).terms)]
    first = (plain or [t for t in users if t is not here] or users)[0]
    return "" if first is here or all(i.name != index for i in spec.forall) else f" (from '{first.name}')"


def _dtype_error(spec: OpSpec, tensor: TensorSpec, wanted: str, dtype: torch.dtype) -> TypeError:
    got = dtype_name(dtype)
    return TypeError(f"{spec.name}: argument '{tensor.name}' must have dtype {wanted}, got {got}")


def _combo_error(spec: OpSpec, metas: Mapping[str, Any], env: Env) -> TypeError:
    names = [name for name in spec.dtype_combos[0] if name in env]
    labels = [next((t.name for t in spec.inputs if metas[t.name] and t.dtype.name == n), n) for n in names]

    def show(dtypes: Mapping[str, Any]) -> str:
        return f"({', '.join(dtype_name(dtypes[name]) for name in names)})"

    allowed = " or ".join(dict.fromkeys(map(show, spec.dtype_combos)))
    return TypeError(
        f"{spec.name}: the dtypes of {', '.join(map(repr, labels))} must be {allowed}, got {show(env)}"
    )


def _rank_error(tensor: TensorSpec, pattern: Pattern, rank: str, shape: tuple[Any, ...]) -> ValueError:
    wanted = f"rank {rank}, as {pattern.text}"
    return ValueError(f"argument '{tensor.name}' must have {wanted}, got rank {len(shape)}: {shape}")


def _size_error(
    spec: OpSpec, tensor: TensorSpec, term: Term, metas: Mapping[str, Any], env: Env
) -> ValueError:
    origins = {
        name: _origin(spec, metas, env, name, tensor) for name in sorted(term.expr.names) if name in env
    }
    solved = {name for name, _ in term.inverses if not origins.get(name)}
    known = ", ".join(
        f"{name} = {env[name]}{origin}" for name, origin in origins.items() if name not in solved
    )
    wanted = tensor.shape.choose(env).text + (f" with {known}" if known else "")
    return ValueError(f"argument '{tensor.name}' must have shape {wanted}, got {metas[tensor.name].shape}")
