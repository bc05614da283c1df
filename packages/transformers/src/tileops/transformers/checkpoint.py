"""What the commands need to know of a checkpoint before its weights are fetched."""

from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from tileops.transformers.models import check_config
from transformers import AutoConfig


def load_config(name: str) -> Any:
    """Return the config of a model that `generate` can run, from the hub, a folder or a file."""
    if (name.startswith(("/", ".", "~")) or name.endswith(".json")) and not Path(name).exists():
        raise ValueError(f"there is no folder or file {name}")
    try:
        config = AutoConfig.from_pretrained(name)
    except StrictDataclassError as error:
        raise ValueError(f"the config of {name} is not valid: {error}") from None
    check_config(config)
    return config
