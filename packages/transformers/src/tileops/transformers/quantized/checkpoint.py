"""Finding the quantized matrices in a checkpoint's headers, and making modules of them.

The headers, and not the lists in the config, say which layers are quantized: each library matches those
lists in its own way, and against names that transformers has since changed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from tileops.transformers.decoder.experts import Experts, Form, Projection, Storage, form_of
from tileops.transformers.quantized.modules import QuantizedExperts, QuantizedLinear
from tileops.transformers.quantized.schemes import MXFP4, Scheme, Tensors
from tileops.transformers.quantized.targets import is_experts, targets_of
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming, rename_source_key

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_MARKS = {"qweight", "scales", "weight_scale", "weight_scale_inv", "weight_packed", "blocks"}
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\bexperts\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
_STACKED_FIELDS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}
_OF_EXPERTS = re.compile(r"(.*\bexperts)\.(\d+\.)?(\w+)")


class Matrix(NamedTuple):
    """A weight by its name in the checkpoint: meta tensors like its own, and the file and key of each."""

    name: str
    tensors: Tensors
    places: Mapping[str, tuple[str, str]]
    is_transposed: bool = False
    """Whether it is a stack of ``(experts, inputs, outputs)``."""


Matrices = dict[str, Matrix]
"""Those of a module: ``""`` of a linear layer; ``"down_proj"`` or ``"3.down_proj"`` and so on of experts."""


def stored_matrices(
    model: Any, files: Sequence[str], key_mapping: dict[str, str] | None
) -> dict[str, Matrices]:
    """Return the quantized matrices of each module that has any."""
    conversions = get_model_conversion_mapping(model, key_mapping)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    modules = {f"{name}.weight": module for name, module in model.named_modules()}
    weights = model.state_dict()

    def module_name(stored: str) -> str | None:
        for rules in renamings, []:
            key, _ = rename_source_key(f"{stored}.weight", rules, [], model.base_model_prefix, modules)
            if key in modules:
                return str(key.removesuffix(".weight"))
        return None

    found: dict[str, Matrices] = defaultdict(dict)
    for matrix in _marked(files):
        match = _OF_EXPERTS.fullmatch(matrix.name)
        if match and (name := module_name(match[1])) and is_experts(modules[f"{name}.weight"]):
            found[name][(match[2] or "") + _ROLES.get(match[3], match[3])] = matrix
        elif name := module_name(matrix.name):
            if any(f"{name}.{field}" not in weights for field in matrix.tensors) or _is_fp8(matrix):
                found[name][""] = matrix
        else:  # It is of no matter if this model lacks the layer, as one that predicts further tokens.
            key = f"{matrix.name}.weight"
            if rename_source_key(key, renamings, converters, model.base_model_prefix, weights)[0] in weights:
                raise ValueError(f"{matrix.name} is quantized, and transformers would rearrange its weight")
    for name, matrices in found.items():
        if "down_proj" in matrices and _are_transposed(name, modules[f"{name}.weight"], matrices, converters):
            found[name] = {role: one._replace(is_transposed=True) for role, one in matrices.items()}
    return dict(found)


def configured_matrices(model: Any, scheme: Scheme) -> dict[str, Matrices]:
    """Return what `stored_matrices` would, by the config alone."""
    found: dict[str, Matrices] = {}
    for name, module in targets_of(model).items():
        shapes = _shapes(module, is_stacked=isinstance(scheme, MXFP4))
        stored = stored_name(model, name)
        names = {role: f"{stored}.{role}".rstrip(".") for role in shapes}
        if scheme.skips(next(iter(names.values()))):
            continue
        found[name] = {}
        for role, shape in shapes.items():
            tensors = scheme.layout(names[role], shape)
            if _has_bias(module):
                tensors["bias"] = torch.empty(shape[:-1], device="meta")
            found[name][role] = Matrix(names[role], tensors, {})
    return found


def stored_name(model: Any, name: str) -> str:
    """Return a module's name in checkpoints."""
    key = f"{name}.weight"
    for renaming in reversed_conversions(model, WeightRenaming):
        key, _ = renaming.rename_source_key(key)
    return key.removesuffix(".weight")


def reversed_conversions(model: Any, kind: Any) -> list[Any]:
    """Return those of a kind among the conversions that ``save_pretrained`` applies."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [one.reverse_transform() for one in reversed(conversions) if isinstance(one, kind)]


def read_linear(
    module: Any, matrix: Matrix, scheme: Scheme, fetch: Callable[[Matrix], Tensors], dtype: torch.dtype
) -> tuple[Storage, Projection]:
    return _read(matrix, tuple(module.weight.shape), _has_bias(module), scheme, fetch, dtype)


def read_module(
    module: Any, matrices: Matrices, scheme: Scheme, fetch: Callable[[Matrix], Tensors], dtype: torch.dtype
) -> nn.Module:
    """Return the quantized module for a linear layer or experts on meta. ``fetch`` gives the tensors."""
    if not is_experts(module):
        return QuantizedLinear(module, *read_linear(module, matrices[""], scheme, fetch, dtype))
    form = form_of(module)
    is_stacked = "down_proj" in matrices
    shapes = _shapes(module, is_stacked)
    if differing := sorted(shapes.keys() ^ matrices.keys()):
        name = next(iter(matrices.values())).name
        raise ValueError(f"the experts of {name} must all be quantized alike, but {differing[0]} is not")
    storages: set[Storage] = set()
    on_meta: dict[Any, Projection] = {}

    def read(role: str) -> Projection:
        # On meta, one expert speaks for all that are stored alike: a model has tens of thousands.
        tensors = matrices[role].tensors
        key = shapes[role], *((field, one.shape, one.dtype) for field, one in tensors.items())
        if key in on_meta:
            return on_meta[key]
        storage, projection = _read(matrices[role], shapes[role], _has_bias(module), scheme, fetch, dtype)
        storages.add(storage)
        if projection.weight.is_meta:
            on_meta[key] = projection
        return projection

    if is_stacked:
        gate_up, down = read(form.first), read("down_proj")
    else:
        each = range(form.sizes(module)[0])
        down = _stack([read(f"{e}.down_proj") for e in each])
        gate_up = _stack([read(f"{e}.up_proj") for e in each])
        if form.first == "gate_up_proj":
            gate = _stack([read(f"{e}.gate_proj") for e in each])
            gate_up = _fuse(gate, gate_up, storages, form)
    if len(storages) > 1:
        raise ValueError(f"a layer's experts must all be quantized alike, got {sorted(storages)}")
    return QuantizedExperts(module, Experts(gate_up, down, form.activation, storages.pop()))


def _marked(files: Sequence[str]) -> Iterator[Matrix]:
    """Yield each weight that is in FP8, or that has a scale or the like beside it."""
    matrices: dict[str, Any] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                name, _, field = key.rpartition(".")
                if match := _STACKED.fullmatch(key):
                    name, field = match[1], _STACKED_FIELDS.get(match[2], match[2])
                header = opened.get_slice(key)
                # No scheme has tensors of a dtype that is not listed, so any that is refused stands for it.
                dtype = _DTYPES.get(header.get_dtype(), torch.bool)
                matrix = matrices.setdefault(name, Matrix(name, {}, {}))
                matrix.tensors[field] = torch.empty(header.get_shape(), dtype=dtype, device="meta")
                matrix.places[field] = file, key
    yield from (one for one in matrices.values() if _MARKS & one.tensors.keys() or _is_fp8(one))


def _are_transposed(name: str, module: Any, stacks: Matrices, converters: Sequence[WeightConverter]) -> bool:
    """Stacks may be so if transformers transposes them on loading, or if the module holds them so."""
    matching = (one for one in converters if one.rename_source_key(f"{name}.down_proj")[1])
    transposes = [op for one in matching for op in one.operations if isinstance(op, Transpose)]
    if not all(op.check_dims for op in transposes):
        return True
    # Checkpoints of such a model come both ways. One stack may be square, and then the other one tells.
    return (bool(transposes) or form_of(module).storage == "transposed") and any(
        role in stacks and "weight" in stacks[role].tensors and stacks[role].tensors["weight"].shape != shape
        for role, shape in _shapes(module, is_stacked=True).items()
    )


def _is_fp8(matrix: Matrix) -> bool:
    return any(one.is_floating_point() and one.itemsize == 1 for one in matrix.tensors.values())


def _has_bias(module: Any) -> bool:
    return getattr(module, "down_proj_bias" if is_experts(module) else "bias", None) is not None


def _shapes(module: Any, is_stacked: bool) -> dict[str, tuple[int, ...]]:
    """Return the outputs and inputs of each of a module's `Matrices`."""
    if not is_experts(module):
        return {"": tuple(module.weight.shape)}
    form = form_of(module)
    count, hidden, inner = form.sizes(module)
    if is_stacked:
        shapes = Form(form.activation).shapes(count, hidden, inner)
        return {role: shapes[role] for role in (form.first, "down_proj")}
    roles = ("up_proj",) if form.first == "up_proj" else ("gate_proj", "up_proj")
    one_expert = dict.fromkeys(roles, (inner, hidden)) | {"down_proj": (hidden, inner)}
    return {f"{e}.{role}": shape for e in range(count) for role, shape in one_expert.items()}


def _read(
    matrix: Matrix,
    shape: tuple[int, ...],
    has_bias: bool,
    scheme: Scheme,
    fetch: Callable[[Matrix], Tensors],
    dtype: torch.dtype,
) -> tuple[Storage, Projection]:
    tensors = dict(fetch(matrix))
    if matrix.is_transposed:
        tensors = {field: one.mT.contiguous() if one.dim() == 3 else one for field, one in tensors.items()}
    bias = tensors.pop("bias", None)
    if (has_bias and bias is None) or (bias is not None and bias.shape != shape[:-1]):
        raise ValueError(f"{matrix.name} must have a bias of {shape[:-1]}")
    # AutoGPTQ stores zeros for a layer that has none.
    if bias is not None and not has_bias and (bias.is_meta or not bias.any()):
        bias = None
    storage, projection = scheme.read(matrix.name, shape, tensors, dtype)
    return storage, projection._replace(bias=None if bias is None else bias.to(dtype))


def _stack(experts: Sequence[Projection]) -> Projection:
    weights, scales, biases, orders = map(list, zip(*experts, strict=True))
    if any(one is not None for one in orders):
        like = next(one for one in orders if one is not None)
        in_order = torch.arange(len(like), dtype=like.dtype, device=like.device)
        orders = [in_order if one is None else one for one in orders]
    if len({(scale.shape, bias is None) for scale, bias in zip(scales, biases, strict=True)}) > 1:
        raise ValueError("a layer's experts must all be quantized alike, but their scales or biases differ")
    weight, *others = (
        None if each[0] is None else torch.stack(each) for each in (weights, scales, biases, orders)
    )
    assert weight is not None
    return Projection(weight, *others)


def _fuse(gate: Any, up: Any, storages: set[Storage], form: Form) -> Projection:
    """Return the stacks as one, with the gate's rows first, or with gpt-oss's in turns."""
    if gate.scale.shape != up.scale.shape or (gate.bias is None) != (up.bias is None):
        raise ValueError("the gate and up projections of experts must be quantized alike")
    is_interleaved = form.activation == "clamped_swiglu"
    if is_interleaved and storages != {"row"}:
        raise ValueError("gpt-oss's experts must be in MXFP4, or in FP8 with a scale for each channel")
    orders = [one.order for one in (gate, up) if one.order is not None]
    if orders and not orders[0].is_meta and (len(orders) == 1 or not torch.equal(*orders)):
        raise ValueError("the gate and up projections of an expert must have the same g_idx")

    def joined(first: Tensor, second: Tensor, axis: int = 1) -> Tensor:
        return torch.stack([first, second], axis + is_interleaved).flatten(axis, axis + 1)

    return Projection(
        joined(gate.weight, up.weight),
        joined(gate.scale, up.scale, 2 if storages == {"int4"} else 1),
        None if gate.bias is None else joined(gate.bias, up.bias),
        gate.order,
    )
