"""The architectures that `generate` runs. Each is a module, named for its ``model_type``, with two names:

``MODELS``, the classes whose ``forward`` it computes, and ``decoder_of(model)``, which returns a `Decoder`.
It may also have ``IN_FLOAT32``, the names of parameters that a 16-bit model may keep in float32.
Other packages add theirs to the entry-point group ``tileops.architectures``.
"""

from tileops.transformers.models.registry import check_config, decoder_of

__all__ = ["check_config", "decoder_of"]
