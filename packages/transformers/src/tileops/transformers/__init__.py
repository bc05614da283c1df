"""The tileops operators in Hugging Face models, and a decode loop."""

from tileops.transformers.fp8 import quantize_fp8
from tileops.transformers.generation import generate
from tileops.transformers.patching import PatchReport, patch, unpatch
from tileops.transformers.quantized.loading import load_quantized

__all__ = ["PatchReport", "generate", "load_quantized", "patch", "quantize_fp8", "unpatch"]
