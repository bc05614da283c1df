"""The modules that `patch` replaces. Each keeps its parameters, name and hooks, and gets a subclass."""

from tileops.transformers.parts import experts, linear, mlp, norm, rotary

PARTS = (linear.LINEAR, norm.NORM, mlp.MLP, experts.EXPERTS, rotary.EMBEDDING, rotary.ATTENTION)
