"""The tileops operators in vLLM, which finds this package by its entry point."""

from tileops.vllm.plugin import register

__all__ = ["register"]
