"""The general backward pass: any call, on Ampere and every later GPU.

A block owns 64 rows, 16 to a warp, and keeps them in shared memory. All threads stream the other side through
a ring by ``cp.async``, and multiply with ``mma.sync``.
"""

from functools import partial
from typing import Any

from tileops.attention.kernels import backward, strips
from tileops.attention.kernels.backward import TERM_BYTES, BackwardKernel, Pass
from tileops.attention.kernels.call_spec import AttentionCall
from tileops.attention.kernels.problem import VECTOR, Heads, Problem, Variant, attention_function
from tileops.attention.kernels.scores import Place, lane, warp_index
from tileops.attention.kernels.sequences import Run, band_of, head_at, walk
from tileops.attention.kernels.strips import Strips, round_up, tile_bytes
from tileops.core import Program, program
from tileops.tiles import T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous

_THREADS = 128


class BackwardMmaKernel(BackwardKernel):
    """The schedule that takes every call."""

    general = True
    blocks_per_sm = 16  # Not at once: the card hands them out as others end.

    @classmethod
    def config_for(cls, call: AttentionCall) -> tuple[Pass, ...]:
        gives = backward.passes_of(call)
        return tuple(Pass(one, 64, 32 if len(gives) == 2 else 16) for one in gives)

    @staticmethod
    def program(variant: Variant, config: Pass) -> Program:
        return backward_mma(variant, config)


@program(EXPLICIT_PASSES, by_address=True)
def backward_mma(variant: Variant, config: Pass) -> Any:
    return attention_function(_schedule, variant, config, backward=True)


@macro
def _schedule(p: Problem, config: Pass) -> None:
    size = config.own_bytes(p.variant) + 2 * (config.slot_bytes(p.variant) + config.columns * TERM_BYTES)
    results = [p.like(p.k if config.by_keys else p.q, p.results[0]), p.like(p.v, p.results[1])]
    with T.Kernel(p.plan.blocks, threads=_THREADS, name="backward_mma", prelude=strips.PRELUDE) as block:
        arena = T.alloc_shared((size,), "uint8")
        wait_for_previous(p.variant.overlap)
        walk(p, block, config.rows, config.by_keys, partial(_take, p, config, arena, results))


def _tiles(variant: Variant, arena: Any, start: Any, rows: int) -> list[Strips]:
    return [Strips(arena, start + offset, rows) for offset in (0, tile_bytes(rows, variant.width))]


def _slot(variant: Variant, config: Pass, arena: Any, step: Any) -> tuple[list[Strips], Any]:
    """Return the two tiles of a step's slot, and the offset of its terms."""
    size = config.slot_bytes(variant)
    start = pin(config.own_bytes(variant) + (step & 1) * (size + config.columns * TERM_BYTES))
    return _tiles(variant, arena, start, config.columns), start + size


def _locate(p: Problem, config: Pass, head: Any, first: Any, tiles: Any, step: Any) -> tuple[Any, Any]:
    """Return a step's head on the other side, and its first column."""
    turn = pin(T.truncdiv(step, tiles)) if config.by_keys else 0
    theirs = head * p.group + turn if config.by_keys else T.truncdiv(head, p.group)
    return pin(theirs), pin((first + step - turn * tiles) * config.columns)


@macro
def _take(
    p: Problem, config: Pass, arena: Any, results: list[Heads], queries: Run, keys: Run, head: Any, row: Any
) -> None:
    variant, by_keys, dtype = p.variant, config.by_keys, p.variant.dtype
    own, other = (keys, queries) if by_keys else (queries, keys)
    band, top = band_of(p, queries.length, keys.length, by_keys), warp_index() * 16
    first, tiles = band.tiles(row, T.min(row + config.rows, own.length) - 1, config.columns)
    steps, kept = pin(tiles * (p.group if by_keys else 1)), _tiles(variant, arena, 0, config.rows)
    locate = partial(_locate, p, config, head, first, tiles)
    depths = [round_up(width, 16) for width in (variant.width, variant.value_width)]
    lefts = [T.alloc_local((depth // 4,), "uint32") for depth in depths]
    sums = [T.alloc_local((depth // 2,), "float32") for depth in depths]
    scores, grads = (T.alloc_local((config.columns // 2,), "float32") for _ in range(2))
    words = T.alloc_local((config.columns // 4,), "uint32")
    wanted = tuple(int(name == "v") for name in config.gives)
    for side in wanted:
        for r in T.unroll(sums[side].shape[0]):
            sums[side][r] = 0
    rows = [pin(T.min(row + top + lane() // 4 + 8 * half, own.length - 1)) for half in (0, 1)]
    by_row = None if by_keys else backward.terms_by_row(p, own, head, rows)
    if steps > 0:
        strips.fetch(p, tuple(zip(kept, config.sides(p)[0], strict=False)), own, row, head, _THREADS)
        _fetch(p, config, arena, other, locate(0), 0)
    for step in T.unroll(steps, unroll_factor=1):
        T.ptx_wait_group(0)
        T.sync_threads()
        if step + 1 < steps:
            _fetch(p, config, arena, other, locate(step + 1), step + 1)
        (theirs, column), (streamed, at) = locate(step), _slot(variant, config, arena, step)
        terms, heads = (
            backward.terms_by_column(arena, at) if by_keys else by_row,
            (theirs if by_keys else head,) * 2,
        )
        place = Place(
            band, own.index, (rows[0], rows[1]), heads, (row + top, row + top + 15), column, by_keys
        )
        strips.load_rows(lefts[0], kept[0], top)
        strips.dot_rows(dtype, scores, lefts[0], streamed[0], 0)
        backward.weigh_again(p, scores, place, terms, words if 1 in wanted else None)
        if 1 in wanted:
            strips.add_rows(dtype, sums[1], words, streamed[1], 0)
        if 0 in wanted:
            strips.load_rows(lefts[1], kept[1], top)
            strips.dot_rows(dtype, grads, lefts[1], streamed[1], 0)
            backward.differentiate(p, words, scores, grads, terms)
            strips.add_rows(dtype, sums[0], words, streamed[0], 0)
    for side in wanted:
        _store(p, results[side], own, (head, row + top), sums[side], T.float32(1) if side else p.scale)
    T.sync_threads()


@macro
def _fetch(p: Problem, config: Pass, arena: Any, run: Run, where: tuple[Any, Any], step: Any) -> None:
    (head, column), (tiles, terms), thread = (
        where,
        _slot(p.variant, config, arena, step),
        T.get_thread_binding(),
    )
    strips.fetch(p, tuple(zip(tiles, config.sides(p)[1], strict=True)), run, column, head, _THREADS)
    if thread < config.columns if config.by_keys else False:
        source = head_at(p.rows, run, T.min(column + thread, run.length - 1), head)
        strips.copy_vector(arena, terms + thread * TERM_BYTES, p.rows, source, column + thread < run.length)
    T.ptx_commit_group()


@macro
def _store(p: Problem, heads: Heads, run: Run, where: tuple[Any, Any], sums: Any, factor: Any) -> None:
    for half in (0, 1):
        row = where[1] + lane() // 4 + 8 * half
        if row < run.length:
            start = head_at(heads, run, row, where[0])
            for vector in T.unroll(heads.width // VECTOR):
                pair = [sums[4 * vector + 2 * half + i] * factor for i in (0, 1)]
                heads.vectors[start + T.cast(vector, "int64"), lane() % 4] = strips.pack(
                    p.variant.dtype, *pair
                )
