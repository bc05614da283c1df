"""Write ``docs/models.md`` from the architectures and checkpoint formats of ``tileops-transformers``."""

import inspect
from importlib import import_module

from manual.markdown import code, table
from tileops.transformers import models
from tileops.transformers.models.registry import architectures
from tileops.transformers.quantized.schemes import _SCHEMES
from workspace import ROOT

PAGE = ROOT / "docs/models.md"
_TEMPLATE = """\
# Models and checkpoints

<!-- Written by tools/models_page.py. -->

[`patch`](../packages/transformers/README.md#patchmodel-unpatchmodel) takes any transformers model,
and reports which of its parts it has replaced. This page is about the rest.

## Architectures

`generate` serves these, by the `model_type` of the text model, and a multimodal one for prompts of text
alone. [Another takes one small file](adding-an-architecture.md). The
[vLLM plugin](../packages/vllm/README.md#what-is-ours) fuses some of them.

{architectures}

## Checkpoint formats

Beside float16 and bfloat16, `load_quantized` reads these, by the `quant_method` in `config.json`.
[Quantized checkpoints](../packages/transformers/README.md#quantized-checkpoints) has their limits.

{formats}
"""


def _described(thing: object) -> str:
    return " ".join(str(inspect.getdoc(thing)).replace("``", "`").split())


def page() -> str:
    """Return the page. Each line is described by the docstring of its module or class."""
    own = {
        model_type: import_module(name)
        for model_type, name in architectures().items()
        if name.startswith(models.__name__)
    }
    served = (
        (code(model_type), _described(module), ", ".join(code(kind.__name__) for kind in module.MODELS))
        for model_type, module in own.items()
    )
    formats = ((code(method), _described(scheme)) for method, scheme in _SCHEMES.items())
    return _TEMPLATE.format(
        architectures=table(("`model_type`", "Architecture", "Classes"), served),
        formats=table(("`quant_method`", "Format"), formats),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
