"""Each prompt's settings, from the arguments of `generate` and from transformers' generation configs."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

from transformers import GenerationConfig


class Settings(NamedTuple):
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_tokens: frozenset[int] = frozenset()

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


class DefaultInt(int):
    """A default, which a generation config may replace. An equal value that is passed stays."""


class DefaultFloat(float):
    """As `DefaultInt`."""


_LARGEST = 1e38
_RANGES = {
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1 / _LARGEST, _LARGEST),
    "presence_penalty": (-_LARGEST, _LARGEST),
    "frequency_penalty": (-_LARGEST, _LARGEST),
}
_FILTERS = ("top_k", "top_p", "min_p")
_TRANSFORMERS_TOP_K = 50
# The settings of a generation config that change the tokens and are not ours, with the values that do not.
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "constraints")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("stop_strings", "max_time")),
}
_warned: WeakSet[Any] = WeakSet()


def settings_for(
    model: Any, prompts: Sequence[Sequence[int]], arguments: Mapping[str, Any], config: Any
) -> list[Settings]:
    """An argument that was passed comes first, then ``config`` if there is one, and then the default."""
    given = {
        name: value
        for name, value in arguments.items()
        if not (isinstance(value, DefaultInt | DefaultFloat) or (value is None and name in _MAY_BE_NONE))
    }
    own = _stated(model.generation_config)
    if config is None:
        inherited = _applied(own, prompts)
        values = {"stop_tokens": inherited["stop_tokens"], **given}
        ignored = [*_unsupported(own), *_overlooked(inherited, given)]
    elif isinstance(config, GenerationConfig):
        # As in transformers, what a config leaves unset comes from the model's.
        merged = own | _stated(config)
        ignored = _unsupported(merged)
        if refused := [name for name in ignored if name in _stated(config)]:
            raise ValueError(f"generation_config sets {', '.join(refused)}, which generate cannot apply")
        values = _applied(merged, prompts) | given
    else:
        raise TypeError(f"generation_config must be a GenerationConfig, got {type(config).__name__}")
    columns = {name: _per_prompt(name, value, len(prompts)) for name, value in values.items()}
    each = [_settings(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    if ignored and model not in _warned:
        _warned.add(model)
        warnings.warn(
            f"generate does not apply {', '.join(ignored)} of the model's generation config. To have its "
            "length, sampling and repetition penalty, pass generation_config=model.generation_config.",
            stacklevel=3,
        )
    return each


_MAY_BE_NONE = ("temperature", "stop_tokens")


def _stated(config: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if value is not None}


def _applied(stated: Mapping[str, Any], prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Return what transformers would make of a config, as arguments."""
    stops = stated.get("eos_token_id", [])
    values = {"stop_tokens": [stops] if isinstance(stops, int) else stops}
    names = ["max_new_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty"]
    if stated.get("do_sample"):
        values |= {"temperature": 1.0, "top_k": _TRANSFORMERS_TOP_K}
        names += ["temperature", *_FILTERS]
    if "max_length" in stated:
        values["max_new_tokens"] = [max(stated["max_length"] - len(prompt), 0) for prompt in prompts]
    return values | {name: stated[name] for name in names if name in stated}


def _unsupported(stated: Mapping[str, Any]) -> list[str]:
    neutral = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if stated.get("do_sample") else {})
    return [name for name, value in neutral.items() if stated.get(name, value) not in (value, [])]


def _overlooked(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Return the settings of the model that the caller has neither set, nor made moot by greedy decoding."""
    is_greedy = isinstance(given.get("temperature"), int | float) and given["temperature"] == 0
    decided = {"stop_tokens", *given, *(_FILTERS if is_greedy else ())}
    return [
        name
        for name, value in inherited.items()
        if name not in decided and value != getattr(Settings(), name)
    ]


def _per_prompt(name: str, value: Any, count: int) -> list[Any]:
    check = _stop_tokens if name == "stop_tokens" else lambda one: _number(name, one)
    value = value.tolist() if hasattr(value, "tolist") else value
    is_each = isinstance(value, list | tuple)
    if is_each and name == "stop_tokens":
        is_each = bool(value) and all(isinstance(one, Collection) for one in value)
    if not is_each:
        return [check(value)] * count
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} prompts, got {len(value)}"
        )
    return list(map(check, value))


def _number(name: str, value: Any) -> Any:
    if value is None and name == "temperature":
        return None
    is_whole = name in ("max_new_tokens", "top_k")
    if isinstance(value, bool) or not isinstance(value, int if is_whole else int | float):
        raise TypeError(f"{name} must be {'an int' if is_whole else 'a number'}, got {type(value).__name__}")
    least, most = _RANGES.get(name, (0, math.inf))
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return value


def _stop_tokens(value: Any) -> frozenset[int]:
    if not isinstance(value, Collection) or not all(type(token) is int for token in value):
        raise TypeError(f"stop_tokens must be a collection of ints, got {value!r}")
    return frozenset(value)


def _settings(values: dict[str, Any]) -> Settings:
    temperature = values.pop("temperature", None)
    settings = Settings(**values)
    if temperature is None:
        temperature = float((settings.top_k, settings.top_p, settings.min_p) != (0, 1, 0))
    return settings._replace(temperature=temperature)
