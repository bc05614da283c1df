"""One token of each sequence, on a pool of states."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.linear_attention.kernels.call_spec import DecodeCall, DecodeForm, DecodeFwdInterface
from tileops.linear_attention.kernels.decode.delta_rule import DeltaRuleDecodeKernel
from tileops.tiles.host import dtype_name

_FEW_STATES = 256


def dtype_if_passed(tensor: Tensor | None) -> str | None:
    """Return the name of an optional input's dtype."""
    return None if tensor is None else dtype_name(tensor.dtype)


class _DecodeOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"delta_rule_decode": DeltaRuleDecodeKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"decode": DecodeFwdInterface}
    strided_inputs = ("q", "k", "v", "g", "beta", "state")

    scale: float | None = None
    use_qk_l2norm_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    use_gate_in_kernel: bool = False

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        slots: Tensor | None = None,
        A_log: Tensor | None = None,
        dt_bias: Tensor | None = None,
    ) -> Tensor:
        bound = self.params.get("lower_bound")
        form = DecodeForm(
            dtype=dtype_name(v.dtype),
            gate_dtype=dtype_name(g.dtype),
            beta_dtype=dtype_name(beta.dtype),
            slot_dtype=dtype_if_passed(slots),
            rate_dtype=dtype_if_passed(A_log),
            bias_dtype=dtype_if_passed(dt_bias),
            gate="sigmoid" if bound else "softplus" if self.use_gate_in_kernel else "given",
            gate_by_key=g.dim() == 3,
            l2norm=self.use_qk_l2norm_in_kernel,
            beta_sigmoid=self.use_beta_sigmoid_in_kernel,
        )
        key_size = int(k.shape[2])
        call = DecodeCall(
            key_size=key_size,
            value_size=v.shape[2],
            v_first=self.state_v_first,
            form=form,
            scale=key_size**-0.5 if self.scale is None else self.scale,
            beta_scale=2.0 if self.allow_neg_eigval else 1.0,
            lower_bound=bound or 0.0,
            is_small=bool(v.shape[0] * v.shape[1] < _FEW_STATES),
            device=v.device,
        )
        o: Tensor = self.kernel_for("decode", call)(q, k, v, g, beta, state, slots, A_log, dt_bias)
        return o


class GDNDecodeFwdOp(_DecodeOp):
    """One token of `GDNFwdOp` for each sequence, in float32, with its state updated in place.

    Sequence ``i`` has ``state[slots[i]]``, or without ``slots``, ``state[i]``. No two may share a slot. One
    whose slot is outside the pool, such as -1, is padding: it gives zeros and writes nothing.
    """


class KDADecodeFwdOp(_DecodeOp):
    """One token of `KDAFwdOp` for each sequence, on a pool of states as in `GDNDecodeFwdOp`."""

    lower_bound: float | None = None
