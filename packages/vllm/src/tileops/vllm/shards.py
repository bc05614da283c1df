"""The fused decoder's parts over one rank's weights, which vLLM has loaded and sharded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.transformers.decoder import Experts, Hidden, Linear, Norm, halves, join
from tileops.transformers.decoder.experts import Projection
from tileops.transformers.decoder.linear import FP8Weights, Gated, Joined
from tileops.vllm import linear
from vllm.distributed import tensor_model_parallel_all_reduce


def _all_reduce(x: Tensor) -> Tensor:
    return x if x.is_meta else tensor_model_parallel_all_reduce(x)


class ReducedLinear(NamedTuple):
    """A layer of which each rank has some of the inputs."""

    shard: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_to(x, None).x

    def add_to(self, x: Tensor | Gated, residual: Tensor | None) -> Hidden:
        return Hidden(_all_reduce(self.shard.add_to(x, None).x), residual)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.shard.matrix(dtype)


class ReducedExperts(NamedTuple):
    """Experts of which each rank has a part of the intermediate size."""

    shard: Experts

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, residual: Tensor, on_input: bool) -> Tensor:
        return Hidden(_all_reduce(self.shard(x, weights, ids, None, on_input)), residual).summed()


class Merged(NamedTuple):
    """Layers that share an input, and that one GEMM computes from their one weight."""

    whole: Joined
    gate_and_up: Joined
    sizes: tuple[int, ...]

    def after_norm(self, norm: Norm, hidden: Hidden) -> tuple[tuple[Tensor, ...], Tensor]:
        (y,), summed = self.whole.after_norm(norm, hidden)
        return tuple(y.split_with_sizes(self.sizes, -1)), summed

    def gated(self, norm: Norm, hidden: Hidden, activation: str) -> tuple[Tensor | Gated, Tensor]:
        return self.gate_and_up.gated(norm, hidden, activation)


def row_parallel(layer: Any) -> Linear:
    """Return a ``RowParallelLinear``, whose bias is added on the first rank."""
    shard: Linear = linear.kernel_of(layer).weights(layer, layer.bias if layer.tp_rank == 0 else None)
    return shard if layer.tp_size == 1 else ReducedLinear(shard)


def merged(layer: Any) -> Joined:
    """Return a ``QKVParallelLinear`` or a ``MergedColumnParallelLinear``."""
    whole = linear.kernel_of(layer).weights(layer, layer.bias)
    sizes = list(layer.output_partition_sizes)
    biases = [None] * len(sizes) if whole.bias is None else whole.bias.data.split(sizes)
    rows = linear.BLOCK if isinstance(whole, FP8Weights) and whole.per == "block" else 1
    if isinstance(whole, FP8Weights) and not any(size % rows for size in sizes):
        scales = whole.scale.data.split([size // rows for size in sizes])
        parts = zip(whole.weight.data.split(sizes), scales, biases, strict=True)
        return join(*[FP8Weights(weight, scale, bias, whole.per) for weight, scale, bias in parts])
    return Merged(join(whole), halves(whole), tuple(sizes))


def experts_refusal(layer: Any) -> str | None:
    """Return why the ops cannot read a ``RoutedExperts`` as it is loaded."""
    method = layer.quant_method
    name = type(method).__name__
    is_fp8 = (
        name == "Fp8MoEMethod" and method.block_quant and list(method.moe_block_shape) == [linear.BLOCK] * 2
    )
    if name != "UnquantizedFusedMoEMethod" and not is_fp8:
        return f"its experts are neither in 16 bits nor in FP8 by blocks, but have {name}"
    config = layer.moe_config
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    if sizes != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded):
        return "vLLM pads its experts"
    multiple = linear.BLOCK if is_fp8 else 8
    if any(size % multiple for size in sizes):
        return f"the sizes of its experts on a rank are no multiples of {multiple}"
    return None


def keep_as_loaded(layer: Any) -> None:
    """Stop vLLM from rearranging a ``RoutedExperts`` for a kernel that will not run."""
    layer.quant_method.process_weights_after_loading = lambda layer: None
    layer.quant_method.get_fused_moe_quant_config = lambda layer: None  # DeepGEMM's warm-up asks for it.


def experts(layer: Any, activation: str) -> Experts | ReducedExperts:
    """Return a ``RoutedExperts``. Its loader leaves the second bias at zero on all ranks but the first."""
    gate_up, down = (_projection(layer, name) for name in ("w13", "w2"))
    shard = Experts(gate_up, down, activation, "plain" if down.scale is None else "block")
    return shard if layer.moe_config.tp_size == 1 else ReducedExperts(shard)


def _projection(layer: Any, name: str) -> Projection:
    scale, bias = (getattr(layer, f"{name}_{field}", None) for field in ("weight_scale_inv", "bias"))
    return Projection(getattr(layer, f"{name}_weight"), scale, bias)
