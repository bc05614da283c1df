"""YAML text to a tree whose nodes remember their line.

Scalars stay text until the spec says what they are. YAML's own guesses, which make ``1e-6`` a string,
``no`` a boolean and ``010`` eight, therefore never apply.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from .errors import SpecError, hint

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 200_000  # an alias counts as all that it stands for

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}(_[0-9]{3}){0,6}")
_REAL = re.compile(r"[-+]?([0-9]+(_[0-9]{3})*\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?inf")


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, list or mapping, with the key that it stands under and its ``file:line``."""

    value: str | list[Node] | dict[str, Node]
    where: str
    key: str = "the document"
    quoted: bool = False
    size: int = 1

    def error(self, message: str) -> SpecError:
        return SpecError(f"{self.where}: {message}")

    def expected(self, what: str) -> SpecError:
        if isinstance(self.value, str):
            got = repr(self.value[:60]) if self.value else "nothing"
        else:
            got = "a list" if isinstance(self.value, list) else "a mapping"
        return self.error(f"{self.key} must be {what}, got {got}")

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in ("", "~", "null", "Null", "NULL", "None")

    def as_bool(self) -> bool | None:
        return _BOOLEANS.get(self.value.lower()) if isinstance(self.value, str) else None

    def as_int(self) -> int | None:
        return int(self.value) if isinstance(self.value, str) and _INTEGER.fullmatch(self.value) else None

    def as_float(self) -> float | None:
        text = self.value.lower().replace(".inf", "inf") if isinstance(self.value, str) else ""
        return float(text) if _REAL.fullmatch(text) else None

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value:
            raise self.expected("text")
        return self.value

    def word(self, valid: Collection[str]) -> str:
        if self.text() not in valid:
            raise self.error(f"{self.key} cannot be {self.text()!r}{hint(self.text(), valid)}")
        return self.text()

    def items(self) -> list[Node]:
        """The entries of a list. Nothing is an empty list, and a lone scalar a list of one."""
        if isinstance(self.value, dict):
            raise self.expected("a list")
        if isinstance(self.value, str):
            return [] if self.is_null else [self]
        return [replace(item, key=f"an entry of {self.key}") for item in self.value]

    def entries(self) -> dict[str, Node]:
        """The entries of a mapping with keys of the author's choice. Nothing is an empty mapping."""
        if isinstance(self.value, dict):
            return self.value
        if self.is_null:
            return {}
        raise self.expected("a mapping (key: value, with a space after the colon)")

    def fields(self, required: Collection[str] = (), optional: Collection[str] = ()) -> dict[str, Node]:
        """The entries of a mapping with a fixed set of keys."""
        entries = self.entries()
        for key, node in entries.items():
            if key not in required and key not in optional:
                advice = hint(key, [*required, *optional])
                if node.value == "" and "did you mean" not in advice:
                    advice += " (inside {...}, a value that holds a comma needs quotes)"
                raise node.error(f"unknown key {key!r} in {self.key}{advice}")
        for key in required:
            if key not in entries:
                raise self.error(f"{self.key} lacks the key '{key}'")
        return entries


NOTHING = Node("", "")


def read_text(path: Path) -> str:
    """Decode a file: UTF-8, or UTF-16 where a byte-order mark says so."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}:1: larger than the limit of {MAX_BYTES} bytes")
    try:
        return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def parse_documents(text: str, source: str) -> list[Node]:
    """Return one tree for each YAML document in ``text``."""
    if len(text) > MAX_BYTES:
        raise SpecError(f"{source}:1: larger than the limit of {MAX_BYTES} bytes")
    text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
    if bad := re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise SpecError(f"{source}:{line}: control character {bad[0]!r}; save the file as UTF-8 text")
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    composer = _Composer(events, source)
    try:
        return [composer.node(next(events), 0) for e in events if isinstance(e, yaml.DocumentStartEvent)]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> SpecError:
    lines = text.split("\n")
    at = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    message = f"{source}:{at + 1}: not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != at:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if "nesting depth" in message:  # libyaml reads ahead, and may meet its own limit first
        message += f"; the limit is {MAX_DEPTH} levels"
    elif re.match(r" *\t", lines[at]):
        message += "; indent with spaces, not tabs"
    elif re.search("[\u00a0\u2018\u2019\u201c\u201d]", "".join(lines[max(at - 1, 0) : at + 2])):
        message += "; replace the typographic quotes or no-break spaces near this line with plain ones"
    elif re.search(r": +\w+\[", lines[at]):
        message += "; put quotes around a value that holds brackets"
    return SpecError(message)


class _Composer:
    """Builds nodes from parser events, and enforces the limits as it goes."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self.events = events
        self.source = source
        self.anchors: dict[str, Node] = {}
        self.count = 0

    def node(self, event: Any, depth: int) -> Node:
        here = Node("", f"{self.source}:{event.start_mark.line + 1}")
        alias = isinstance(event, yaml.AliasEvent)
        if alias and event.anchor not in self.anchors:
            raise here.error(
                f"*{event.anchor} names no earlier anchor; if it is part of a shape, put the shape in quotes"
            )
        start = self.count
        self.count += self.anchors[event.anchor].size if alias else 1
        if self.count > MAX_NODES:
            raise here.error(f"more than the limit of {MAX_NODES} values, with aliases expanded")
        if alias:
            return replace(self.anchors[event.anchor], where=here.where)
        if depth > MAX_DEPTH:
            raise here.error(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if event.tag and not re.fullmatch("tag:yaml.org,2002:(str|int|float|bool|map|seq)", event.tag):
            raise here.error(f"a spec cannot use the YAML tag {event.tag}")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(event.value.strip(), here.where, quoted=bool(event.style or event.tag))
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            value = _mapping(children) if isinstance(event, yaml.MappingStartEvent) else children
            node = Node(value, here.where, size=self.count - start)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node


def _mapping(children: list[Node]) -> dict[str, Node]:
    """Pair keys with values. Entries merged by ``<<`` take its place, and lose to those written out."""
    seen: dict[str, str] = {}
    result: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        name = replace(key, key="a key").text()
        if name in seen:
            raise key.error(f"duplicate key {name!r}, first given at {seen[name]}")
        seen[name] = key.where
        if name == "<<":
            for merged in value.value if isinstance(value.value, list) else [value]:
                for inner, node in replace(merged, key="what '<<' merges").entries().items():
                    result.setdefault(inner, node)
        else:
            result[name] = Node(value.value, key.where, f"'{name}'", value.quoted, value.size)
    return result
