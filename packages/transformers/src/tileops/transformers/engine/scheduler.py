"""What runs in each step. A step is chosen before the tokens of the one before it have reached the host."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tileops.tiles import ceil_div
from tileops.transformers.engine.pages import PagePool
from tileops.transformers.settings import Settings

PREFILL_CHUNK = 8192
"""The most tokens in one step."""
SHORT_CHUNK = 2048
"""The most while decoding has further to go than any waiting request. Each step spares one at the end."""


@dataclass(eq=False, slots=True)
class Request:
    """A prompt, and how far it has come.

    Attributes:
        sampled: How many new tokens the steps so far give it. The last may not be in ``tokens`` yet.
        cached: How many tokens they put in the cache.
        row: Its row of the runner's state, while it runs.
        is_decoding: Whether its next input is the token in that row.
    """

    prompt: Sequence[int]
    settings: Settings
    seed: int = 0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_stopped: bool = False
    sampled: int = 0
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    row: int = -1
    is_decoding: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + self.sampled

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or len(self.tokens) == self.settings.max_new_tokens


class Step(NamedTuple):
    """``sampled`` has the ``decodes``, and then each request whose prompt ends among the ``prefills``."""

    decodes: list[Request]
    prefills: list[tuple[Request, range]]
    sampled: list[Request]


class Scheduler:
    """First come, first served. If pages run out, the latest request gives up its own, and is recomputed."""

    def __init__(self, requests: Sequence[Request], pool: PagePool, rows: int, *, mixed: bool) -> None:
        self._waiting = deque(requests)
        self._running: list[Request] = []
        self._pool = pool
        self._free_rows = list(reversed(range(rows)))
        self._mixed = mixed

    def next_step(self) -> Step | None:
        """Return the next step; or None if there is nothing to run until the last one's tokens are known."""
        for request in self._running[:]:
            if request.has_stopped or request.sampled == request.settings.max_new_tokens:
                self._release(request)
        # A request that has just been preempted cannot start again, since its last token is still to come.
        may_admit = not self._make_room_to_decode()
        decodes = [request for request in self._running if request.is_decoding]
        prefills = self._prefills(self._prefill_budget(decodes), may_admit)
        if prefills and not self._mixed:
            decodes = []
        for request in decodes:
            request.cached += 1
        sampled = decodes + [request for request, _ in prefills if request.cached == request.length]
        for request in sampled:
            request.sampled += 1
            request.is_decoding = True
        return Step(decodes, prefills, sampled) if decodes or prefills else None

    def _make_room_to_decode(self) -> bool:
        """Give a page to each request that has filled its last, and return whether any was preempted."""
        has_preempted = False
        for request in self._running:  # Preemption shortens this list from its end.
            if request.is_decoding and request.cached == len(request.pages) * self._pool.page_size:
                if self._pool.available <= 0 and len(self._running) > 1:
                    latest = self._running[-1]
                    self._release(latest)
                    self._waiting.appendleft(latest)
                    has_preempted = True
                if request.is_decoding:
                    request.pages.append(self._pool.take())
        return has_preempted

    def _prefill_budget(self, decodes: list[Request]) -> int:
        if not (self._mixed and decodes):
            return PREFILL_CHUNK
        to_go = max(one.settings.max_new_tokens - one.sampled for one in decodes)
        is_short = self._waiting and to_go > self._waiting[0].settings.max_new_tokens
        chunk = (
            min(SHORT_CHUNK, PREFILL_CHUNK) if is_short and 2 * len(decodes) < SHORT_CHUNK else PREFILL_CHUNK
        )
        return chunk - len(decodes)

    def _prefills(self, budget: int, may_admit: bool) -> list[tuple[Request, range]]:
        prefills = []
        request = next((one for one in self._running[-1:] if not one.is_decoding), None)
        while budget > 0 and (request := request or (self._admit() if may_admit else None)):
            span = range(request.cached, min(request.length, request.cached + budget))
            prefills.append((request, span))
            request.cached = span.stop
            budget -= len(span)
            request = None
        return prefills

    def _admit(self) -> Request | None:
        while self._waiting and self._waiting[0].is_finished:
            self._waiting.popleft()
        if not (self._waiting and self._free_rows):
            return None
        pages = ceil_div(self._waiting[0].length, self._pool.page_size)
        # Those that run keep a page each in hand, or a newcomer would soon be preempted.
        if self._running and pages + len(self._running) > self._pool.available:
            return None
        request = self._waiting.popleft()
        request.row = self._free_rows.pop()
        request.pages = [self._pool.take() for _ in range(pages)]
        self._running.append(request)
        return request

    def _release(self, request: Request) -> None:
        self._running.remove(request)
        self._free_rows.append(request.row)
        self._pool.give_back(request.pages)
        request.pages = []
        request.cached = 0
        request.is_decoding = False
