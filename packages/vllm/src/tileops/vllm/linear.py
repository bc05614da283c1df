"""vLLM's linear layers on our GEMMs: in 16 bits, and as its kernels for FP8 and int4 weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tileops import gemm, quantization
from tileops.transformers.decoder.linear import DenseWeights, FP8Weights, Int4Weights
from tileops.vllm import support, warmup
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.parameter import permute_param_layout_
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

Weights = DenseWeights | FP8Weights | Int4Weights
BLOCK = 128

_EIGHT_ONES = 0x11111111  # GPTQ stores each zero point less one, eight to a word.
# These do nothing but call their kernel. Others also transform the input, for one.
_PLAIN_METHODS = (
    "AutoAWQMarlinLinearMethod",
    "AutoGPTQLinearMethod",
    "CompressedTensorsLinearMethod",
    "Fp8LinearMethod",
    "TileopsLinearMethod",
)


def multiply(weights: Weights, x: Tensor) -> Tensor:
    """Apply a layer with no branch on the count of tokens, for vLLM compiles a model without guards."""
    if isinstance(weights, FP8Weights):
        return weights.of_quantized(*quantization.quantize(x, per=weights.input_per), x.dtype)
    if isinstance(weights, Int4Weights):
        return gemm.int4_linear(x, weights.packed, weights.factors, weights.bias)
    return gemm.linear(x, *weights)


class _Dense:
    def weights(self, layer: Any, bias: Tensor | None) -> Weights:
        return DenseWeights(layer.weight, bias)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(self.weights(layer, bias), x)

    def process_weights_after_loading(self, layer: Any) -> None:
        """The GEMMs read the weight as it is loaded."""


class TileopsLinearMethod(_Dense, UnquantizedLinearMethod):
    pass


class TileopsHeadMethod(_Dense, UnquantizedEmbeddingMethod):
    pass


class TileopsFP8Kernel(LinearKernel):
    """Weights with a scale for each block, row or tensor, and inputs that are scaled as they come."""

    def __init__(self, config: Any, layer_param_names: Sequence[str] = ()) -> None:
        super().__init__(config)
        self._by_block = config.activation_quant_key.scale.group_shape.is_per_group()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        outputs, inputs = config.weight_shape
        x_scale = config.activation_quant_key.scale
        groups = x_scale.group_shape, config.weight_quant_key.scale.group_shape
        by_block = groups == (GroupShape(1, BLOCK), GroupShape(BLOCK, BLOCK))
        by_token = groups[0] == GroupShape.PER_TOKEN and min(groups[1]) < 0
        is_half = config.input_dtype in support.DTYPES and config.out_dtype == config.input_dtype
        reason = support.first_reason(
            {
                "needs dynamic float32 scales of the inputs": x_scale.static or config.activation_scale_ue8m0,
                f"needs scales by token, or by blocks of {BLOCK}": not (by_block or by_token),
                "needs 16-bit inputs and outputs": not is_half,
                "needs whole vectors and blocks": outputs % 16 or inputs % (BLOCK if by_block else 16),
            }
        )
        return reason is None, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        name = self._scale_name(layer)
        scale = getattr(layer, name).data.float()
        if not self._by_block:
            scale = scale.reshape(-1, 1).expand(layer.weight.shape[1], 1)
        replace_parameter(layer, name, scale.contiguous())
        replace_parameter(layer, "weight", layer.weight.data)

    def weights(self, layer: Any, bias: Tensor | None) -> Weights:
        scale = getattr(layer, self._scale_name(layer))
        if self._by_block:
            return FP8Weights(layer.weight, scale, bias, "block")
        return FP8Weights(layer.weight.t(), scale, bias, "row")  # vLLM has transposed it, as a view.

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(self.weights(layer, bias), x)

    def _scale_name(self, layer: Any) -> str:
        return "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"


class TileopsInt4Kernel(kernels.MPLinearKernel):
    """GPTQ, AWQ and compressed-tensors, which vLLM hands over in one order of the values."""

    @classmethod
    def get_min_capability(cls) -> int:
        return support.ARCH

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        inputs, outputs = config.partition_weight_shape
        group = inputs if config.group_size in (-1, config.full_weight_shape[0]) else config.group_size
        has_groups = group == inputs or (inputs % group == 0 and (group in (32, 64, 128) or group % 256 == 0))
        expected = scalar_types.uint4 if config.zero_points else scalar_types.uint4b8
        reason = support.first_reason(
            {
                "needs 4-bit weights": config.weight_type != expected,
                "needs 16-bit inputs": config.act_type not in support.DTYPES,
                "needs groups of 32, 64, 128 or a multiple of 256": not has_groups,
                "needs whole words and K steps": outputs % 8 or inputs % 64,
            }
        )
        return reason is None, reason

    def process_weights_after_loading(self, layer: Any) -> None:
        values, scales, zeros = self._get_weight_params(layer)
        values = permute_param_layout_(values, input_dim=0, output_dim=1, packed_dim=0).data
        scales = permute_param_layout_(scales, input_dim=0, output_dim=1).data
        if self.config.zero_points:
            zeros = zeros.data if zeros.output_dim == 1 else zeros.data.t()
            zeros = zeros - _EIGHT_ONES
        else:
            zeros = values.new_full((len(scales), scales.shape[1] // 8), 7 * _EIGHT_ONES)
        packed, factors = gemm.repack_int4(values, scales, zeros, layout="gptq", dtype=self.config.act_type)
        replace_parameter(layer, self.w_q_name, packed)
        replace_parameter(layer, self.w_s_name, factors)

    def weights(self, layer: Any, bias: Tensor | None) -> Weights:
        packed, factors, _ = self._get_weight_params(layer)
        return Int4Weights(packed, factors, factors.shape[1], bias)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(self.weights(layer, bias), x)


@contextmanager
def kernels_first() -> Iterator[None]:
    """Have quantized layers take our kernels where they can. ``register_linear_kernel`` adds one last."""
    tables = [
        (kernels._POSSIBLE_FP8_KERNELS, TileopsFP8Kernel),
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, TileopsFP8Kernel),
        (kernels._POSSIBLE_KERNELS, TileopsInt4Kernel),
    ]
    for table, kernel in tables:
        table.setdefault(current_platform._enum, []).insert(0, kernel)
    try:
        yield
    finally:
        for table, kernel in tables:
            table[current_platform._enum].remove(kernel)


def layers_of(model: Any) -> list[Any]:
    """Return a model's linear layers. Some models have no head, and multiply by their embedding."""
    layers = [module for module in model.modules() if isinstance(module, LinearBase | ParallelLMHead)]
    if hasattr(model, "logits_processor") and not hasattr(model, "lm_head"):
        embedding = getattr(getattr(model, "model", None), "embed_tokens", None)
        layers += [embedding] if isinstance(embedding, VocabParallelEmbedding) else []
    return layers


def adopt(layer: Any) -> None:
    """Give a linear layer our GEMM, if it is unquantized and in 16 bits."""
    methods = {UnquantizedLinearMethod: TileopsLinearMethod, UnquantizedEmbeddingMethod: TileopsHeadMethod}
    method = methods.get(type(layer.quant_method))
    if method is not None and layer.weight.dim() == 2 and layer.weight.dtype in support.DTYPES:
        layer.quant_method = method()
    kernel = getattr(layer.quant_method, "fp8_linear", None)
    if envs.VLLM_BATCH_INVARIANT and isinstance(kernel, TileopsFP8Kernel):
        layer.quant_method.apply = kernel.apply_weights  # vLLM would dequantize for any kernel but its own.


def kernel_of(layer: Any) -> Any:
    """Return what multiplies for a linear layer, if that is ours."""
    holder = getattr(layer, "scheme", None) or layer.quant_method
    ours = _Dense | TileopsFP8Kernel | TileopsInt4Kernel
    return next((one for one in (holder, *vars(holder).values()) if isinstance(one, ours)), None)


def is_plain(layer: Any) -> bool:
    """Return whether a module is a linear layer whose weights our kernel can take without calling it."""
    method = type(getattr(layer, "quant_method", None)).__name__
    return method in _PLAIN_METHODS and kernel_of(layer) is not None


def calls(layer: Any, dtype: torch.dtype) -> Iterator[warmup.Call]:
    """Yield the dry runs of a layer that has our kernel. Its caller may add the bias itself."""
    for bias in None, getattr(layer, "bias", None):
        weights = kernel_of(layer).weights(layer, bias)
        yield _dry_run, weights, weights.weight.dtype if isinstance(weights, DenseWeights) else dtype


def _dry_run(config: Any, weights: Weights, dtype: torch.dtype) -> None:
    inputs = 64 * weights.packed.shape[1] if isinstance(weights, Int4Weights) else weights.weight.shape[1]
    for tokens in warmup.counts_up_to(warmup.most_tokens(config)):
        multiply(weights, warmup.blank(dtype, tokens, inputs))
