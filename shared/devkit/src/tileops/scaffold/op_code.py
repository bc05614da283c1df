"""The code of an op, as far as it follows from the spec. A marked comment stands for each of the rest."""

import keyword
import math
import re
from typing import Any, NamedTuple

from tileops.core import CallSpec
from tileops.core.catalog import snake_name
from tileops.manifest import OpSpec, Param
from tileops.scaffold.files import Addition

# Whichever of these a file does not use is removed from it afterwards.
_IMPORTS = """\
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from tileops.core import CallSpec, Kernel, KernelInterface, Op, program, shared_op
"""


class _Field(NamedTuple):
    """A field of the call spec, and how ``forward`` gets its value."""

    name: str
    type: str
    value: str


class OpCode:
    """What each file of the family in ``module`` gains."""

    def __init__(self, spec: OpSpec, module: str) -> None:
        if not (match := re.fullmatch(r"([A-Z][A-Za-z0-9]*)(Fwd|Bwd)Op", spec.name)):
            raise ValueError(f"{spec.where}: {spec.name} must be in CamelCase, and end in FwdOp or BwdOp")
        self.spec = spec
        self.module = module
        self.stem = match[1] + match[2].replace("Fwd", "")
        self.interface = f"{match[1]}{match[2]}Interface"
        self.snake = snake_name(self.stem)
        if keyword.iskeyword(self.snake):
            self.snake += "_"
        self.names = ", ".join(tensor.name for tensor in spec.inputs)
        outputs = ["Tensor | None" if output.nullable else "Tensor" for output in spec.outputs]
        self.result = f"tuple[{', '.join(outputs)}]" if outputs[1:] else outputs[0] if outputs else "None"
        self.inputs = [f"{t.name}: Tensor{' | None = None' if t.optional else ''}" for t in spec.inputs]
        self.fields = _fields(spec)

    def reference(self) -> Addition:
        params = [f"{param.name}: {_type(param)}" for param in self.spec.params]
        arguments = ", ".join([*self.inputs, *(["*", *params] if params else [])])
        code = f"""
def {snake_name(self.spec.name)}({arguments}) -> {self.result}:
    {self._todo("compute the outputs in plain torch, in the inputs' dtype")}
    {self._unwritten}
"""
        return Addition("Each op in plain torch.", _IMPORTS, code)

    def call_spec(self) -> Addition:
        fields = "".join(f"    {field.name}: {field.type}\n" for field in self.fields)
        code = f'''
@dataclass(frozen=True, kw_only=True)
class {self.stem}Call(CallSpec):
    """A call of `{self.spec.name}`."""

{fields}

class {self.interface}(KernelInterface):
    request = {self.stem}Call

    @abstractmethod
    def forward({self._kernel_inputs()}) -> {self.result}:
        """Return new, contiguous outputs. The inputs are contiguous, and aligned to 16 bytes."""
'''
        return Addition("The family's call specs and kernel interfaces.", _IMPORTS, code)

    def kernel(self) -> Addition:
        arguments = ", ".join(f"{field.name}: {field.type}" for field in self.fields)
        code = f"""
class {self.stem}Kernel(Kernel, {self.interface}):
    general = True
    replayable = True

    def __init__(self, {arguments}) -> None:
        {self._todo(f"remove any batch size or token count, here and from {self.stem}Call")}
        self._program = {self.snake}_program({", ".join(field.name for field in self.fields)})

    def forward({self._kernel_inputs()}) -> {self.result}:
        {self._todo("allocate the outputs, and launch self._program.on(tensor)(*tensors, *sizes)")}
        {self._unwritten}


@program(by_address=True)
def {self.snake}_program({arguments}) -> Any:
    {self._todo("return a T.prim_func that takes a T.ptr for each tensor, and the sizes")}
    {self._unwritten}
"""
        imports = f"from {self.module}.kernels.call_spec import {self.interface}"
        about = self._todo("describe the schedule: what a CTA and a thread do, and what is kept where")
        return Addition(about.removeprefix("# "), _IMPORTS + imports, code)

    def op(self) -> Addition:
        positional, keyword_only = self._params()
        annotations = [*positional, "_: KW_ONLY", *keyword_only] if keyword_only else positional
        params = "".join(f"    {annotation}\n" for annotation in annotations)
        if self.spec.composition:
            imports = ""
            members = self._composition_members(params)
        else:
            imports = (
                f"from {self.module}.kernels.call_spec import {self.stem}Call, {self.interface}\n"
                f"from {self.module}.kernels.{self.snake} import {self.stem}Kernel"
            )
            members = self._kernel_op_members(params)
        about = self._todo("say what it computes").removeprefix("# ")
        code = f'class {self.spec.name}(Op):\n    """{about}"""\n{members}'
        return Addition(f"`{self.spec.name}`.", _IMPORTS + imports, code)

    def _composition_members(self, params: str) -> str:
        stages = "".join(
            f"        {self._todo(f'self.{stage.name} = {stage.op}(..., target=self.target)')}\n"
            for stage in self.spec.composition
        )
        return f"""
{params}
    def __post_init__(self) -> None:
{stages}        pass

    def forward({", ".join(["self", *self.inputs])}) -> {self.result}:
        {self._todo("call the stages")}
        {self._unwritten}
"""

    def _kernel_op_members(self, params: str) -> str:
        devices = (f"{tensor.name}.device" for tensor in self.spec.inputs if not tensor.optional)
        device = next(devices, "torch.get_default_device()")
        values = ", ".join([*(f"{field.name}={field.value}" for field in self.fields), f"device={device}"])
        return f"""
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {{"{self.snake}": {self.stem}Kernel}}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {{"{self.snake}": {self.interface}}}

{params}
    def forward({", ".join(["self", *self.inputs])}) -> {self.result}:
        call = {self.stem}Call({values})
{self._returning(f'self.kernel_for("{self.snake}", call)({self.names})', " " * 8)}
"""

    def function(self) -> Addition:
        positional, keyword_only = self._params()
        # A param without a default cannot follow an optional input, except by name.
        if any(t.optional for t in self.spec.inputs) and any(p.required for p in self.spec.params):
            positional, keyword_only = [], positional + keyword_only
        arguments = ", ".join([*self.inputs, *positional, *(["*", *keyword_only] if keyword_only else [])])
        given = "".join(f", {p.name}={p.name}" if p.kw_only else f", {p.name}" for p in self.spec.params)
        code = f'''
def {self.snake}({arguments}) -> {self.result}:
    """See `{self.spec.name}`."""
{self._returning(f"shared_op({self.spec.name}{given})({self.names})", " " * 4)}
'''
        imports = f"from {self.module}.ops.{self.snake} import {self.spec.name}"
        return Addition("A plain function for each op.", _IMPORTS + imports, code)

    def benchmark(self) -> Addition:
        code = f"""
@pytest.mark.parametrize("case", bench.cases({self.spec.name}), ids=lambda case: case.id)
def test_{self.snake}(case):
    peers = {{"torch": case.reference, "compiled": case.compiled()}}
    bench.Runner({self.spec.name}(**case.arguments), case).compare(peers)
"""
        imports = f"import pytest\nfrom tileops import bench\nfrom {self.module} import {self.spec.name}"
        return Addition("Each op against its peers.", imports, code)

    @property
    def _unwritten(self) -> str:
        return f'raise NotImplementedError("unfinished; see `tileops validate --check-op {self.spec.name}`")'

    def _todo(self, text: str) -> str:
        return f"# TODO({self.spec.name}): {text}"

    def _params(self) -> tuple[list[str], list[str]]:
        """Return the params as arguments: the positional ones, and the keyword-only ones."""
        texts = {
            p: f"{p.name}: {_type(p)}{'' if p.required else f' = {_literal(p.default)}'}"
            for p in self.spec.params
        }
        return [text for p, text in texts.items() if not p.kw_only], [
            text for p, text in texts.items() if p.kw_only
        ]

    def _kernel_inputs(self) -> str:
        return ", ".join(["self", *(text.removesuffix(" = None") for text in self.inputs)])

    def _returning(self, call: str, indent: str) -> str:
        if not self.spec.outputs:
            return indent + call
        return f"{indent}outputs: {self.result} = {call}\n{indent}return outputs"


def _type(param: Param) -> str:
    return re.sub(r"(?<![\w.'\"])dtype\b", "torch.dtype", param.type).replace("list[int]", "tuple[int, ...]")


def _literal(value: Any) -> str:
    return repr(value).replace("inf", "math.inf") if value in (math.inf, -math.inf) else repr(value)


def _fields(spec: OpSpec) -> list[_Field]:
    """Return the sizes and dtypes of the required inputs, a flag for each optional one, and the params.

    The leading axes are left out: they count tokens, which a kernel reads from its tensors at each launch.
    """
    kinds = {index.name: index.kind for index in spec.forall}
    found: dict[str, _Field | None] = {}
    for tensor in (tensor for tensor in spec.inputs if not tensor.optional):
        patterns = tensor.shape.patterns()
        terms = patterns[0].terms if len(patterns) == 1 and len(patterns[0].splices) < 2 else ()
        splice = patterns[0].splices[0] if terms and patterns[0].splices else len(terms)
        for at, term in enumerate(terms):
            if term.index in kinds:
                value = f"{tensor.name}.shape[{at if at < splice else at - len(terms)}]"
                is_length = term.splice or (at == 0 and tensor is spec.inputs[0])
                found.setdefault(term.index, None if is_length else _Field(term.index.lower(), "int", value))
        if index := tensor.dtype_index:
            name = "dtype" if list(kinds.values()).count("DType") == 1 else f"{tensor.name}_dtype"
            found.setdefault(index.name, _Field(name, "torch.dtype", f"{tensor.name}.dtype"))
    fields = [
        *filter(None, found.values()),
        *(_Field(f"has_{t.name}", "bool", f"{t.name} is not None") for t in spec.inputs if t.optional),
        *(_Field(param.name, _type(param), f"self.{param.name}") for param in spec.params),
    ]
    # Linters refuse an `l`. A kernel's `config_for` and `entry_for` would hide a `config` and an `entry`.
    taken = {"l", "config", "entry", "self", *CallSpec.__dataclass_fields__, *keyword.kwlist}
    for at, field in enumerate(fields):
        while field.name in taken:
            field = field._replace(name=f"{field.name}_")
        fields[at] = field
        taken.add(field.name)
    return fields
