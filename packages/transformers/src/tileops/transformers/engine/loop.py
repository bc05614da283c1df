"""The loop: choose a step, launch it, and meanwhile read the tokens of the step before."""

import math
from collections.abc import Iterator, Sequence

import torch

from tileops.core.device import facts_of
from tileops.tiles import ceil_div
from tileops.transformers.decoder import Decoder
from tileops.transformers.engine import batches
from tileops.transformers.engine.graphs import Workspace
from tileops.transformers.engine.pages import PAGE_SIZE, PagePool
from tileops.transformers.engine.runner import Runner
from tileops.transformers.engine.sampler import Sampler
from tileops.transformers.engine.scheduler import Request, Scheduler
from tileops.transformers.engine.warmup import DryRun

_FIRST_NEW_TOKENS = 256  # The cache starts with room for so many in each request.
_CACHE_SHARE = 0.8  # Of the free memory. The rest is for activations.
_STATES_SHARE = 0.5  # Of the free memory. Fewer sequences run at once if their states need more.


def layout_for(decoder: Decoder, longest: int, rows: int) -> batches.Layout:
    page_size = math.gcd(PAGE_SIZE, decoder.chunk or 0)  # A chunk starts on a page.
    return batches.Layout(
        page_size, batches.table_width(longest, page_size), batches.padded_rows(rows), decoder.chunk
    )


def steps(
    decoder: Decoder, requests: Sequence[Request], workspace: Workspace, max_batch: int, *, logprobs: bool
) -> Iterator[None]:
    """Generate the requests' tokens, and yield whenever some have come."""
    # Those that may run longest start first, and decode beside the others' prefill.
    requests = sorted(requests, key=lambda request: -request.settings.max_new_tokens)
    slot_bytes = _slot_bytes(decoder)
    rows = min(len(requests), max_batch)
    if slot_bytes:
        slots = int(_STATES_SHARE * free_memory(workspace)) // slot_bytes
        while rows > 1 and batches.padded_rows(rows) + 1 > slots:
            rows -= 1
    longest = max(len(one.prompt) + one.settings.max_new_tokens for one in requests)
    layout = layout_for(decoder, longest, rows)
    penalties = any(request.settings.has_penalties for request in requests)
    sampler = Sampler.create(workspace, decoder, layout, logprobs=logprobs, penalties=penalties)
    cache_bytes = int(_CACHE_SHARE * free_memory(workspace)) - (layout.spare_row + 1) * slot_bytes
    pool = _page_pool(decoder, requests[:rows], layout.page_size, cache_bytes)
    mixed = all(layer.mixer.mixes_prefill_and_decode for layer in decoder.layers)
    chooser = Scheduler(requests, pool, rows, mixed=mixed)
    dry_run = DryRun(decoder, layout, sampler)
    runner = Runner(decoder, workspace, layout, sampler)

    read_previous = None
    while (step := chooser.next_step()) or read_previous:
        read = None
        if step:
            if step.prefills and workspace.device.type == "cuda":
                tokens = len(step.decodes) + sum(len(span) for _, span in step.prefills)
                dry_run.build(facts_of(workspace.device), tokens, rows)
            runner.reserve(pool.capacity)
            read = runner.launch(step)
        if read_previous:
            read_previous()
            yield
        read_previous = read


def _slot_bytes(decoder: Decoder) -> int:
    """Return the size of one sequence's recurrent states."""
    states = [state for layer in decoder.layers for state in layer.mixer.states]
    dtype = decoder.embedding.weight.dtype
    return sum(math.prod(state.shape) * (state.dtype or dtype).itemsize for state in states)


def _page_pool(decoder: Decoder, first: Sequence[Request], page_size: int, most_bytes: int) -> PagePool:
    lengths = [len(one.prompt) + min(one.settings.max_new_tokens, _FIRST_NEW_TOKENS) for one in first]
    elements = sum(math.prod(shape) for layer in decoder.layers for shape in layer.mixer.cache_shapes)
    page_bytes = page_size * elements * decoder.embedding.weight.element_size()
    limit = min(most_bytes // max(page_bytes, 1), (2**31 - 1) // page_size)
    capacity = sum(ceil_div(length, page_size) for length in lengths)
    return PagePool(page_size, capacity, max(limit, 1))


def free_memory(workspace: Workspace) -> int:
    """Return the bytes that torch could still allocate, with those that the workspace has kept."""
    if workspace.device.type != "cuda":
        return 2**62
    free, total = torch.cuda.mem_get_info()
    stats = torch.cuda.memory_stats_as_nested_dict()
    allowed = min(
        free + stats["reserved_bytes"]["all"]["current"], total * torch.cuda.get_per_process_memory_fraction()
    )
    kept = sum(tensor.nbytes for tensor in workspace.buffers.values())
    return int(allowed - stats["allocated_bytes"]["all"]["current"] + kept)
