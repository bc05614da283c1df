"""Reading ``signature``, and proving that a call gives every index that its checks and outputs need."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable
from dataclasses import replace

import torch

from .document import NOTHING, Node
from .errors import hint
from .expr import CONSTANTS, Expr, Scope, parse_expr
from .functions import DTYPES, dtype_name
from .model import Index, Pattern, Split, TensorSpec
from .params import Param, parse_param
from .shapes import parse_shape, parse_type

ROW_KEYS = ("label", "dtype_cases", "some")

_KEYS = ("types", "forall", "params", "let", "inputs", "outputs", "shape_rules", "dtype_combos", "splits")
_INPUT_KEYS = ("optional", "mutated", "values", "requires")
_NUMBERS = {"bool", "int", "float", "None"}
_RESERVED = ("self", "target", *CONSTANTS)


def read_dtype(node: Node, allowed: Iterable[torch.dtype]) -> torch.dtype:
    return DTYPES[replace(node, value=dtype_name(node.text())).word([dtype_name(d) for d in allowed])]


class Signature:
    """The parts of one op's ``signature``, and the scope in which its other expressions are read."""

    def __init__(self, node: Node) -> None:
        fields = node.fields(optional=_KEYS)
        forall, params, lets, types, inputs, outputs = (
            fields.get(key, NOTHING).entries()
            for key in ("forall", "params", "let", "types", "inputs", "outputs")
        )
        self.scope: dict[str, str | Expr] = {}
        self.forall = {name: _index(name, entry) for name, entry in forall.items()}
        for name, index in self.forall.items():
            self._declare(name, forall[name], index.kind)
        for kind, entries in (("param", params), ("input", inputs), ("output", outputs)):
            for name, entry in entries.items():
                self._declare(name, entry, kind)
        self.params = _params(params)
        self.scope |= {p.name: "number" for p in self.params if not p.choices and p.kinds <= _NUMBERS}
        self.lets: dict[str, Expr] = {}
        for name, entry in lets.items():
            self.lets[name] = parse_expr(entry, self.scope)
            self._declare(name, entry, self.lets[name])
        self.types = {name: parse_type(entry, self.scope) for name, entry in types.items()}

        # Inside `requires`, an input with stated contents stands for them, as nested lists.
        stated = [name for name, entry in inputs.items() if entry.entries().keys() & {"values", "requires"}]
        self.contents: Scope = {**self.scope, **dict.fromkeys([*stated, "entry", "at"], "param")}
        self.inputs = tuple(self._tensor(name, entry, _INPUT_KEYS) for name, entry in inputs.items())
        self.outputs = tuple(self._tensor(name, entry, ("nullable",)) for name, entry in outputs.items())
        self.dtype_combos = self._combos(fields.get("dtype_combos", NOTHING))

        self.splits = tuple(map(self._split, fields.get("splits", NOTHING).items()))

        self.always = self._known([t for t in self.inputs if not t.optional])
        self.ever = self._known(self.inputs)
        self._check_inputs(inputs)
        for output in self.outputs:
            self._check_output(output, outputs[output.name])
        rules = [
            (entry, parse_expr(entry, self.scope)) for entry in fields.get("shape_rules", NOTHING).items()
        ]
        self.shape_rules = tuple(rule for _, rule in rules if rule.names <= self.ever)
        self.workload_rules = tuple(rule for _, rule in rules if not rule.names <= self.ever)
        for entry, rule in rules:
            if rule.names <= self.ever:
                self._check_guarded(rule, entry)

    def _declare(self, name: str, node: Node, meaning: str | Expr) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise node.error(f"{name!r} is not a name: use letters, digits and _, starting with a letter")
        in_rows = meaning not in ("input", "output")
        if keyword.iskeyword(name) or name in _RESERVED or (in_rows and name in (*ROW_KEYS, "entry", "at")):
            raise node.error(f"'{name}' is a reserved word; choose another name")
        if name in self.scope:
            raise node.error(f"'{name}' is declared twice in this signature")
        self.scope[name] = meaning

    def _tensor(self, name: str, node: Node, keys: tuple[str, ...]) -> TensorSpec:
        fields = node.fields(["dtype", "shape"], keys)
        written = fields["dtype"].text()
        if "|" in written:
            raise fields["dtype"].error(f'for a choice of dtypes, declare T: "DType[{written}]" under forall')
        dtype = parse_expr(replace(fields["dtype"], value=dtype_name(written)), self.scope)
        index = self.forall.get(dtype.name or "")
        if index and index.kind != "DType":
            raise fields["dtype"].error(f"{index.name} is a {index.kind}, not a dtype")
        flags: dict[str, bool | Expr] = {}
        for key in fields.keys() & {"optional", "mutated", "nullable"}:
            constant = fields[key].as_bool()
            flags[key] = parse_expr(fields[key], self.scope) if constant is None else constant
        return TensorSpec(
            name,
            dtype,
            parse_shape(fields["shape"], self.scope, self.types),
            index,
            optional=flags.get("optional", False),
            mutated=flags.get("mutated", False),
            nullable=flags.get("nullable", False),
            values=parse_expr(fields["values"], self.scope, fills=True) if "values" in fields else None,
            requires=tuple(parse_expr(r, self.contents) for r in fields.get("requires", NOTHING).items()),
        )

    def _split(self, node: Node) -> Split:
        fields = node.fields(["along"], ["sums", "when"]) if isinstance(node.value, dict) else {"along": node}
        along = fields["along"]
        sizes = [name for name, index in self.forall.items() if index.kind in ("Dim", "Shape")]
        names = [entry.word(sizes) for entry in (along.items() if isinstance(along.value, list) else [along])]
        sums = fields["sums"].as_bool() if "sums" in fields else False
        if sums is None:
            raise fields["sums"].expected("true or false")
        when = parse_expr(fields["when"], {"axis": "param", **self.scope}) if "when" in fields else None
        return Split(tuple(names), sums, when)

    def dtype_options(self) -> dict[str, Iterable[torch.dtype]]:
        """The indices and params that hold a dtype, each with the dtypes that it can hold."""
        params = {param.name: DTYPES.values() for param in self.params if "dtype" in param.kinds}
        return {**{name: i.dtypes for name, i in self.forall.items() if i.kind == "DType"}, **params}

    def _combos(self, node: Node) -> tuple[dict[str, torch.dtype], ...]:
        options = self.dtype_options()
        combos: list[dict[str, torch.dtype]] = []
        for entry in node.items():
            fields = entry.fields(optional=options)
            combos.append({name: read_dtype(value, options[name]) for name, value in fields.items()})
            if not fields or fields.keys() != combos[0].keys():
                raise entry.error(
                    "every entry of 'dtype_combos' must name the same indices, and at least one"
                )
        return tuple(combos)

    def _known(self, tensors: Iterable[TensorSpec], *, solve: bool = True) -> frozenset[str]:
        """The names that have a value once ``tensors`` are passed, whichever case each shape takes."""
        known = {param.name for param in self.params}

        def given_by(pattern: Pattern) -> set[str]:
            plain = {term.index for term in pattern.terms if term.index}
            solved = {n for t in pattern.terms for n, _ in t.inverses if t.expr.names - {n} <= known | plain}
            return plain | solved if solve else plain

        count = -1
        while count < len(known):
            count = len(known)
            for tensor in tensors:
                known |= set.intersection(*map(given_by, tensor.shape.patterns()))
                known |= {tensor.dtype_index.name} if tensor.dtype_index else set()
        return frozenset(known)

    def _check_inputs(self, nodes: dict[str, Node]) -> None:
        params = self._known([])
        for position, tensor in enumerate(self.inputs):
            node, earlier = nodes[tensor.name], self.inputs[:position]
            if not tensor.optional and any(t.optional for t in earlier):
                raise node.error(f"the required input '{tensor.name}' must come before the optional ones")
            for what, expr in (("'optional'", tensor.optional), ("the match", tensor.shape.match)):
                if isinstance(expr, Expr) and (indices := expr.names - params):
                    raise node.error(f"{what} of '{tensor.name}' can use only params, not {min(indices)}")
            before = self._known([t for t in earlier if not t.optional], solve=False)
            for pattern in tensor.shape.patterns():
                if sum(not pattern.terms[i].expr.names <= before for i in pattern.splices) > 1:
                    raise node.error(f"{pattern.text} splices two shapes whose ranks no earlier input gives")
                needed = tensor.dtype.names.union(*(term.expr.names for term in pattern.terms))
                if missing := needed - self.ever - {term.index for term in pattern.terms}:
                    raise node.error(f"the input '{tensor.name}' uses {self._unknown(missing)}")
            if isinstance(tensor.mutated, Expr):
                self._check_guarded(tensor.mutated, node, self._known([tensor]))

    def _check_output(self, output: TensorSpec, node: Node) -> None:
        if missing := output.names - self.ever:
            raise node.error(
                f"the output '{output.name}' cannot be inferred: it uses {self._unknown(missing)}"
            )
        if isinstance(output.nullable, Expr):
            self._check_guarded(output.nullable, node)
        elif output.nullable and output.names <= self.always:
            raise node.error(f"say when '{output.name}' is None, as in nullable: \"not present(bias)\"")
        elif not output.nullable and not (output.shape.match and output.shape.match.tests_presence):
            for expr in [output.dtype, *(t.expr for p in output.shape.patterns() for t in p.terms)]:
                self._check_guarded(expr, node)

    def _check_guarded(self, expr: Expr, node: Node, also: frozenset[str] = frozenset()) -> None:
        if missing := expr.names - self.ever:
            raise node.error(f"`{expr}` uses {self._unknown(missing)}")
        if (missing := expr.names - self.always - also) and not expr.tests_presence:
            raise node.error(
                f"`{expr}` cannot be inferred in every call: only an optional input gives {min(missing)}; "
                "guard it with present(), or make the output nullable"
            )

    @staticmethod
    def _unknown(names: Iterable[str]) -> str:
        return f"{', '.join(sorted(names))}, which the dtypes and shapes of the inputs do not determine"


def _index(name: str, node: Node) -> Index:
    text = "".join(node.text().split())
    if match := re.fullmatch(r"DType\[(.+)\]", text):
        words = [replace(node, value=word, key=f"a dtype of {name}") for word in re.split("[|,]", match[1])]
        return Index(name, "DType", tuple(dict.fromkeys(read_dtype(word, DTYPES.values()) for word in words)))
    if text not in ("Dim", "Shape", "Seq[Int]"):
        raise node.error(f"unknown kind {text!r}{hint(text, ['Dim', 'Shape', 'DType[a | b]', 'Seq[Int]'])}")
    return Index(name, text.removesuffix("[Int]"))


def _params(nodes: dict[str, Node]) -> tuple[Param, ...]:
    params: list[Param] = []
    for name, node in nodes.items():
        param = parse_param(name, node)
        if not param.kw_only and any(p.kw_only for p in params):
            raise node.error(f"the positional param '{name}' must come before the kw_only ones")
        if not param.kw_only and param.required and not all(p.required for p in params):
            raise node.error(
                f"the param '{name}' follows one with a default, so it needs one too, or kw_only"
            )
        params.append(param)
    return tuple(params)
