"""State-space layers, Mamba-1 and Mamba-2, and the causal convolution that comes before them."""

from tileops.mamba.functional import (
    causal_conv1d_fn,
    causal_conv1d_update,
    mamba_chunk_scan_combined,
    selective_scan_fn,
    selective_state_update,
)
from tileops.mamba.ops.conv import CausalConv1dBwdOp, CausalConv1dFwdOp, CausalConv1dUpdateFwdOp
from tileops.mamba.ops.mamba2 import Mamba2BwdOp, Mamba2FwdOp
from tileops.mamba.ops.recurrent import SSDRecurrentFwdOp
from tileops.mamba.ops.scan import SelectiveScanBwdOp, SelectiveScanFwdOp

__all__ = [
    "CausalConv1dBwdOp",
    "CausalConv1dFwdOp",
    "CausalConv1dUpdateFwdOp",
    "Mamba2BwdOp",
    "Mamba2FwdOp",
    "SSDRecurrentFwdOp",
    "SelectiveScanBwdOp",
    "SelectiveScanFwdOp",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
