"""Which pages of the KV cache are in use. The cache starts small, and grows up to a limit."""

from tileops.tiles import ceil_div

PAGE_SIZE = 128


def rounded_capacity(pages: int) -> int:
    """Round up, to one of four sizes between two powers of two. Similar calls then share their graphs."""
    step = max(1 << pages.bit_length() >> 3, 4)
    return ceil_div(pages, step) * step


class PagePool:
    """Hands out page numbers below ``capacity``, which it raises by half when they run out.

    It goes past the limit if it is asked to, as by a request that runs alone.
    """

    def __init__(self, page_size: int, capacity: int, limit: int) -> None:
        self.page_size = page_size
        self.capacity = min(rounded_capacity(capacity), limit)
        self._limit = limit
        self._returned: list[int] = []
        self._first_unused = 0

    @property
    def available(self) -> int:
        return self._limit - self._first_unused + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        if self._first_unused == self.capacity:
            grown = rounded_capacity(self.capacity * 3 // 2)
            self.capacity = max(min(grown, self._limit), self.capacity + 1)
        self._first_unused += 1
        return self._first_unused - 1

    def give_back(self, pages: list[int]) -> None:
        self._returned += pages
