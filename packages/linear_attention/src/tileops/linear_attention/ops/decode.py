"""One token of each sequence, on a pool of states."""

from tileops.core import Op


class _DecodeOp(Op):
    scale: float | None = None
    use_qk_l2norm_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    use_gate_in_kernel: bool = False


class GDNDecodeFwdOp(_DecodeOp):
    """One token of `GDNFwdOp` for each sequence, whose state is updated in place."""


class KDADecodeFwdOp(_DecodeOp):
    """One token of `KDAFwdOp` for each sequence, whose state is updated in place."""

    lower_bound: float | None = None
