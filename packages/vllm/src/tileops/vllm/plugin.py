"""The entry point. vLLM calls it in each of its processes, so it imports little and touches no GPU."""

import logging
import os
from functools import wraps
from importlib.metadata import version
from typing import Any

SWITCH = "TILEOPS_VLLM"
TESTED_VERSIONS = ("0.36.0",)

logger = logging.getLogger("vllm.tileops")  # vLLM prints only what is logged under its own name.


def register() -> None:
    """Have vLLM load its models with tileops, unless ``TILEOPS_VLLM=0`` or this vLLM is an untested one."""
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch in ("0", "false", "off", "no"):
        return
    if switch not in ("", "1", "true", "on", "yes"):
        raise ValueError(f"{SWITCH} must be 0 or 1, got {os.environ[SWITCH]!r}")
    installed = version("vllm")
    if installed.partition("+")[0] not in TESTED_VERSIONS:
        tested = ", ".join(TESTED_VERSIONS)
        logger.warning("tileops is off: it is tested with vLLM %s, and this is %s.", tested, installed)
        return

    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    stock = BaseModelLoader.load_model
    if getattr(stock, "is_from_tileops", False):
        return

    @wraps(stock)
    def load_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        from tileops.vllm.loading import load

        return load(stock, self, vllm_config, model_config, prefix)

    vars(load_model)["is_from_tileops"] = True
    BaseModelLoader.load_model = load_model
