"""What an attention program is compiled for, and the base class of the kernels that launch such programs."""

from typing import Any, NamedTuple

from tileops.attention.kernels.call_spec import AttentionCall
from tileops.core import Kernel
from tileops.tiles.host import dtype_name, storage_name

NOT_INVARIANT = "is not batch-invariant"


class AttentionVariant(NamedTuple):
    """The facts of an `AttentionCall` that are compiled in. No length or head count is among them.

    Attributes:
        head_dim, value_dim: The size of a query or key, and of a value.
        pdl: Whether the kernel uses programmatic dependent launch.
        padded: Whether the kernel gives zeros to the tokens past the last offset.
        split_keys: Whether a prefill kernel leaves partial results; see `key_splits`.
        batch_invariant: Whether no choice of arithmetic may depend on another row; see `invariant`.
    """

    dtype: str
    layout: str
    head_dim: int
    value_dim: int
    latent: bool
    mask_dtype: str | None
    mask_pairs: bool
    softcap: bool
    sinks_dtype: str | None
    pdl: bool
    fp8_cache: bool
    padded: bool = False
    split_keys: bool = False
    batch_invariant: bool = False

    def stored_dim(self, dim: int) -> int:
        """Return the 16-bit elements that a key or value of this size takes in the cache."""
        return dim // 2 if self.fp8_cache else dim

    @property
    def has_bias(self) -> bool:
        """Whether there is a mask of floats, which is added to the scores."""
        return self.mask_dtype not in (None, "uint8")


def variant_of(call: AttentionCall) -> AttentionVariant:
    return AttentionVariant(
        dtype=dtype_name(call.dtype),
        layout=call.layout,
        head_dim=call.width,
        value_dim=call.value_width,
        latent=call.latent,
        mask_dtype=None if call.mask_dtype is None else storage_name(call.mask_dtype),
        mask_pairs=call.mask_pairs,
        softcap=call.capped,
        sinks_dtype=None if call.sinks_dtype is None else dtype_name(call.sinks_dtype),
        pdl=call.arch >= 90,
        fp8_cache=call.fp8_cache,
        padded=call.padded or call.layout == "packed",
    )


class AttentionKernel(Kernel):
    """A schedule at one variant and config."""

    replayable = True

    def __init__(self, variant: AttentionVariant, config: Any, sm_count: int) -> None:
        self.init_config(config)
        self.variant = variant
        self.sm_count = sm_count

    @classmethod
    def variant_for(cls, call: AttentionCall) -> AttentionVariant:
        return variant_of(call)
