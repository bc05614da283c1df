"""The forward hooks that `patch` gives to modules. All of them take keywords."""

from collections.abc import Callable
from typing import Any

from torch import nn

Hook = Callable[..., Any]


def add_pre_hook(module: nn.Module, hook: Hook) -> None:
    if hook not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(hook, with_kwargs=True)


def remove(module: nn.Module, *hooks: Hook) -> None:
    for own, with_kwargs in _tables(module):
        for key in [key for key, hook in own.items() if hook in hooks]:
            del own[key], with_kwargs[key]


def copy(source: nn.Module, target: nn.Module) -> None:
    """Give ``target`` the hooks of ``source`` that are `patch`'s, or make embeddings require gradients."""
    for (given, _), (own, with_kwargs) in zip(_tables(source), _tables(target), strict=True):
        for key, hook in given.items():
            origin = getattr(hook, "__module__", "")
            if origin.startswith(f"{__package__}."):
                own[key] = hook
                with_kwargs[key] = True
            elif origin == "transformers.modeling_utils":
                own[key] = hook


def _tables(module: nn.Module) -> list[tuple[dict[int, Hook], dict[int, bool]]]:
    return [
        (module._forward_hooks, module._forward_hooks_with_kwargs),
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
    ]
