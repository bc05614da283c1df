"""vLLM's recurrent layers on our kernels: Gated DeltaNet, KDA, Mamba-2, and LFM2's convolution.

Each keeps its projections, its cache, and the operator at which vLLM splits its CUDA graphs. What that
operator calls is ours, and so is the gated norm after it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tileops.transformers.decoder import GatedNorm
from tileops.transformers.decoder.rules import Conv
from tileops.vllm import support, warmup
from tileops.vllm.mixer import DeltaRule, Mixer, StateSpace
from tileops.vllm.states import Prefills, Step, TileopsStateBackend
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.third_party.flash_linear_attention.ops.kda import FusedRMSNormGated

_MOST_NORM_WIDTH = 8192
_VECTOR = 8  # With whole vectors of channels each state is aligned, and the ops update its pool in place.


class TileopsRecurrent:
    """What the layers share. It comes second among their bases, or a layer could not change its class."""

    def mixer(self) -> Mixer:
        raise NotImplementedError

    def gate_widths(self) -> tuple[int, ...]:
        """Return the channels of each gate that the recurrence takes."""
        return ()

    def mix(self: Any, x: Tensor, gates: list[Tensor], out: Tensor) -> None:
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:  # vLLM is measuring memory, or capturing what lies around this layer.
            out.zero_()
        else:
            self.mixer().run(x, gates, _as_pools(self.kv_cache), step, out)

    def calls(self: Any) -> Iterator[warmup.Call]:
        """Yield the dry runs. They need no cache, since no kernel is compiled for its size or strides."""
        states = zip(self.get_state_dtype(), self.get_state_shape(), strict=True)
        pools = _as_pools([warmup.blank(dtype, 2, *shape) for dtype, shape in states])
        yield _dry_run, self.mixer(), tuple(pools), self.gate_widths()


class TileopsGatedDeltaNet(QwenGatedDeltaNetAttention, TileopsRecurrent):
    def mixer(self: Any) -> Mixer:
        keys = self.num_k_heads // self.tp_size, self.head_k_dim
        values = self.num_v_heads // self.tp_size, self.head_v_dim
        return Mixer(_conv(self.conv1d, self.activation), DeltaRule(self.A_log, self.dt_bias, *keys, *values))

    def gate_widths(self) -> tuple[int, ...]:
        return (len(self.A_log),) * 2

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self.mix(mixed_qkv, [b, a], core_attn_out)


class TileopsKimiDeltaAttention(KimiGatedDeltaNetAttention, TileopsRecurrent):
    def mixer(self: Any) -> Mixer:
        heads = self.local_num_heads, self.head_dim
        rule = DeltaRule(self.A_log, self.dt_bias, *heads, *heads, by_channel=True)
        return Mixer(_conv(self.conv1d, "silu"), rule)

    def gate_widths(self) -> tuple[int, ...]:
        return self.local_num_heads, self.local_projection_size

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        out = core_attn_out[0]
        self.mix(mixed_qkv, [beta[0], g1[0].flatten(1)], out)
        out.copy_(self.o_norm(out, g2))


class TileopsMamba2(MambaMixer2, TileopsRecurrent):
    def mixer(self: Any) -> Mixer:
        sizes = self.head_dim, self.n_groups // self.tp_size, self.ssm_state_size
        return Mixer(_conv(self.conv1d, self.activation), StateSpace(self.A, self.dt_bias, self.D, *sizes))

    def gate_widths(self) -> tuple[int, ...]:
        return (self.tped_dt_size,)

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        widths = [self.tped_conv_size, self.tped_dt_size]
        x, dt = projected_states[:, -sum(widths) :].split_with_sizes(widths, -1)  # The gate may come first.
        self.mix(x, [dt], output)


class TileopsShortConv(ShortConv, TileopsRecurrent):
    def mixer(self) -> Mixer:
        return Mixer(_conv(self.conv, None), None)

    def forward_cuda(self, hidden_states: Tensor, output: Tensor) -> None:
        before, after, x = self.in_proj(hidden_states)[0].chunk(3, -1)
        x = before * x
        self.mix(x, [], x)
        output.copy_(self.out_proj(after * x)[0])


class TileopsNorm:
    """A gated norm. It comes before vLLM's class among the bases."""

    def gated_norm(self) -> GatedNorm:
        raise NotImplementedError

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.gated_norm()(x.flatten(1), gate.flatten(1)).view(x.shape)

    def calls(self) -> Iterator[warmup.Call]:
        yield _dry_run_norm, self.gated_norm()


class TileopsHeadNorm(TileopsNorm, RMSNormGated):
    def gated_norm(self: Any) -> GatedNorm:
        return GatedNorm(self.weight, self.eps, activation=self.activation)


class TileopsKimiNorm(TileopsNorm, FusedRMSNormGated):
    gated_norm = TileopsHeadNorm.gated_norm


class TileopsMamba2Norm(TileopsNorm, Mixer2RMSNormGated):
    def gated_norm(self: Any) -> GatedNorm:
        return GatedNorm(self.weight, self.variance_epsilon, self.group_size, gate_first=True)


_LAYERS: dict[type, Any] = {
    QwenGatedDeltaNetAttention: TileopsGatedDeltaNet,
    KimiGatedDeltaNetAttention: TileopsKimiDeltaAttention,
    MambaMixer2: TileopsMamba2,
    ShortConv: TileopsShortConv,
}
_NORMS: dict[type, Any] = {
    RMSNormGated: TileopsHeadNorm,
    FusedRMSNormGated: TileopsKimiNorm,
    Mixer2RMSNormGated: TileopsMamba2Norm,
}


def adopt_all(model: nn.Module, refusal: str | None) -> dict[nn.Module, str]:
    """Take the recurrent layers and their norms, unless there is a ``refusal``. Return why any are left."""
    reasons = {}
    for layer in model.modules():
        if type(layer) not in _LAYERS:
            continue
        if reason := refusal or _refusal(layer):
            reasons[layer] = reason
            continue
        _adopt(layer)
        for norm in layer.children():
            if type(norm) not in _NORMS or norm.weight is None:  # Falcon-H1 may only gate.
                continue
            if reason := _norm_refusal(norm):
                reasons[norm] = reason
            else:
                norm.__class__ = _NORMS[type(norm)]
                vars(layer)["_fused_gdn_gated_rms_norm"] = None  # Qwen3.5 would call this, and not its norm.
    return reasons


def convolutions_of(model: Any) -> set[nn.Module]:
    """Return the linear layers that only hold the weights of one of our convolutions."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, TileopsRecurrent)]
    return {layer.conv if isinstance(layer, TileopsShortConv) else layer.conv1d for layer in layers}


def _adopt(layer: Any) -> None:
    layer.__class__ = _LAYERS[type(layer)]
    layer.get_attn_backend = lambda: TileopsStateBackend
    # The ops give no state from within a prefill. So vLLM is to end one where it will cache a prefix.
    layer.get_cache_checkpoint_alignment = lambda: None


def _refusal(layer: Any) -> str | None:
    conv, rule = _LAYERS[type(layer)].mixer(layer)
    need = conv.unmet_need() or (rule and rule.unmet_need())
    conv_dtype, *others = layer.get_state_dtype()
    state_dtype = others[0] if others else torch.float32
    is_narrow = isinstance(rule, DeltaRule) and state_dtype != torch.float32
    return support.first_reason(
        {
            f"ours need {need}": need,
            f"its channels are no multiple of {_VECTOR}": len(conv.weight) % _VECTOR,
            f"its convolution's states are in {conv_dtype}": conv_dtype != layer.model_config.dtype,
            f"its states are in {state_dtype}, and ours need --mamba-ssm-cache-dtype float32": is_narrow,
            "its beta goes up to 2": getattr(layer, "beta_scale", 1) != 1,
            "its gate has a lower bound": getattr(layer, "gate_lower_bound", None),
        }
    )


def _norm_refusal(norm: Any) -> str | None:
    width = getattr(norm, "group_size", None) or len(norm.weight)
    return support.first_reason(
        {
            "it spans several ranks": len(norm.weight) % width,
            f"it is wider than {_MOST_NORM_WIDTH}": width > _MOST_NORM_WIDTH,
        }
    )


def _conv(holder: Any, activation: str | None) -> Conv:
    return Conv(holder.weight, holder.bias, "silu" if activation == "swish" else activation)


def _as_pools(cache: Any) -> list[Tensor]:
    conv_pool, *others = cache
    return [conv_pool if is_conv_state_dim_first() else conv_pool.mT, *others]


def _dry_run(config: Any, mixer: Mixer, pools: tuple[Tensor, ...], gate_widths: tuple[int, ...]) -> None:
    """One decode and one prefill, since no kernel is chosen by a count of tokens or of sequences."""
    tokens = 3
    x, *gates = (warmup.blank(pools[0].dtype, tokens, width) for width in (pools[0].shape[1], *gate_widths))
    out = x.new_empty(tokens, pools[-1][0, ..., 0].numel())
    _, one, offsets = warmup.blank_sequences(1, 1)
    mixer.run(x, gates, list(pools), Step(one, (Prefills.of(1, tokens, offsets, one, one),)), out)


def _dry_run_norm(config: Any, norm: GatedNorm) -> None:
    x = warmup.blank(config.model_config.dtype, 1, len(norm.weight))
    norm(x, x)
