"""The linear_attention operators."""

__all__: list[str] = []
