"""A decoder layer's projections, norms and MLP under autograd, as three nodes with gradients of their own."""

from tileops.transformers.training.nodes import feed_forward, from_heads, to_heads
from tileops.transformers.training.projection import Projection

__all__ = ["Projection", "feed_forward", "from_heads", "to_heads"]
