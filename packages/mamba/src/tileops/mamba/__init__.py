"""The mamba operators."""

__all__: list[str] = []
