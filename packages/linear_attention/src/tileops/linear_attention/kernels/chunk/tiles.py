"""Tiles of 64 by 64, on their way between global memory, shared memory and a warpgroup's registers.

An accumulator is 32 floats a thread and a fragment 16 words, both in the layout of `tileops.tiles.mma`. Every
GEMM multiplies a fragment by a tile in shared memory: as one WGMMA group on Hopper, and else by ``mma.sync``.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tileops.linear_attention.kernels.chunk.problem import CHUNK, THREADS, Chunk, ChunkVariant
from tileops.linear_attention.kernels.chunk.stored import StoredTile, stored_vector
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, wgmma
from tileops.tiles.strided import View
from tileops.tiles.tile import OperandTile, SwizzledTile
from tileops.tiles.warp import lane_id


def thread_in_group() -> Expr:
    return T.get_thread_binding() % THREADS


def warp_in_group() -> Expr:
    return thread_in_group() // 32


def row_of(register: Expr) -> Expr:
    """Return the row of the tile that an accumulator's register holds."""
    return wgmma.accumulator_coords(register, warp_in_group())[0]


def column_of(register: Expr) -> Expr:
    return wgmma.accumulator_coords(register, warp_in_group())[1]


def accumulator() -> Buffer:
    return T.alloc_local((32,), "float32")


def fragment() -> Buffer:
    return T.alloc_local((16,), "uint32")


@macro
def assign(registers: Buffer, value: Callable[[Expr], Expr]) -> None:
    """Set each register of a local array to ``value(register)``."""
    for register in T.unroll(registers.shape[0]):
        registers[register] = value(register)


@dataclass(frozen=True)
class Columns:
    """A number for each column of a tile, of which a thread holds 16. It is indexed by register."""

    values: Buffer

    def __getitem__(self, register: Expr) -> Expr:
        return self.values[register // 4 * 2 + register % 2]


@dataclass(frozen=True)
class Rows:
    """A number for each row of a tile, of which a thread holds two. It is indexed by register."""

    values: Buffer

    def __getitem__(self, register: Expr) -> Expr:
        return self.values[register // 2 % 2]


@dataclass(frozen=True)
class Tiles:
    """A CTA's shared memory, in which tiles and rows of floats lie at byte offsets."""

    variant: ChunkVariant
    smem: Buffer

    def view(self, dtype: str, width: int) -> Buffer:
        """Return all of it as vectors of ``width`` elements of a 32-bit type."""
        return T.view(self.smem, (self.smem.shape[0] // (4 * width), width), dtype)

    def tile(self, offset: Expr, stored: bool = False) -> SwizzledTile:
        return (StoredTile if stored else SwizzledTile)(self.smem, offset, CHUNK)

    def float_at(self, offset: Expr, index: Expr) -> Expr:
        return self.view("float32", 1)[(offset >> 2) + index, 0]

    @macro
    def set_float(self, offset: Expr, index: Expr, value: Expr) -> None:
        floats = self.view("float32", 1)
        floats[(offset >> 2) + index, 0] = value

    @macro
    def load_floats(self, registers: Buffer, first: Expr, width: int, offset: Expr, vector: Expr) -> None:
        """Read ``width`` floats, which are vector number ``vector`` from ``offset`` on."""
        floats = self.view("float32", width)
        at = pin((offset >> (width.bit_length() + 1)) + vector)
        for i in T.vectorized(width):
            registers[first + i] = floats[at, i]

    @macro
    def columns(self, offset: Expr) -> Columns:
        """Read this thread's part of a row of 64 floats."""
        values = T.alloc_local((16,), "float32")
        for block in T.unroll(8):
            self.load_floats(values, 2 * block, 2, offset, 4 * block + lane_id() % 4)
        return Columns(values)

    def rows(self, offset: Expr) -> Rows:
        """Like `columns`, for the rows of the tile that this thread holds."""
        values = T.alloc_local((2,), "float32")
        assign(values, lambda half: self.float_at(offset, row_of(2 * half)))
        return Rows(values)

    def element(self, words: Buffer, register: Expr) -> Expr:
        """Return the value of a fragment that lies where an accumulator has ``register``."""
        return T.call_pure_extern(
            "float32", f"unpack_{self.variant.dtype}", words[register // 2], register % 2
        )

    def pack(self, words: Buffer, value: Callable[[Expr], Expr]) -> None:
        """Set a fragment to ``value(register)``, rounded."""
        assign(words, lambda word: mma.pack(self.variant.dtype, value(2 * word), value(2 * word + 1)))

    def pack_scaled(self, words: Buffer, source: Buffer, factors: Buffer, first: int = 0) -> None:
        """Set a fragment to another, from register ``first`` on, times an accumulator's ``factors``."""
        self.pack(words, lambda r: self.element(source, first + r) * factors[r])

    # From global to shared memory, by cp.async.

    def copy_vector(self, byte: Expr, source: Buffer, vector: Expr, in_bounds: Expr = None) -> None:
        """Start to copy 16 bytes, or zeros if they are not ``in_bounds``."""
        target = T.access_ptr(self.view("uint32", 4)[pin(byte >> 4), 0], "w", 4)
        T.evaluate(T.ptx_cp_async(target, T.access_ptr(source[pin(vector), 0], "r", 4), 4, in_bounds))

    @macro
    def copy_panel(
        self, offset: Expr, tensor: View, chunk: Chunk, head: Expr, panel: Expr, size: Expr
    ) -> None:
        """Start to copy a panel of a head of ``size`` elements, with zeros past that and past the chunk."""
        row, vector, byte, at = self._panel_walk(offset, tensor, chunk, head, panel)
        for i in T.unroll(4):
            in_bounds = T.And(row + 16 * i < chunk.length, 8 * vector < size)
            source = pin(at + 16 * i * tensor.strides[1]) + 8 * panel
            self.copy_vector(byte + 16 * 128 * i, tensor.vectors, source, in_bounds)

    @macro
    def copy_stored(self, offset: Expr, scratch: Buffer, first_vector: Expr, nbytes: int) -> None:
        """Start to copy stored tiles or rows as they are."""
        byte = pin(offset + 16 * thread_in_group())
        source = pin(first_vector + thread_in_group())
        for first in tuple(range(0, nbytes // 16, THREADS)):
            if first + THREADS <= nbytes // 16 or first + thread_in_group() < nbytes // 16:
                self.copy_vector(byte + 16 * first, scratch, source + first)

    @macro
    def wait_for_copies(self, pending: int) -> None:
        """Wait for this thread's copies. After the next barrier, GEMMs may read them."""
        T.ptx_wait_group(pending)
        if self.variant.hopper:
            T.fence_proxy_async()

    # Between shared memory and registers.

    @macro
    def load(self, offset: Expr) -> Buffer:
        words = fragment()
        mma.load_fragment(words, self.tile(offset), 16 * warp_in_group())
        return words

    @macro
    def load_transposed(self, offset: Expr, stored: bool = False) -> Buffer:
        """Return the fragment of a tile's transpose, for which each warp reads 16 columns."""
        words = fragment()
        tile = self.tile(offset, stored)
        for block in T.unroll(4):
            mma.ldmatrix(words, 4 * block, 4, tile, *_transposed_lane(block), transposed=True)
        return words

    @macro
    def store_transposed(self, offset: Expr, acc: Buffer) -> None:
        """Round an accumulator, and write it where `load_transposed` reads."""
        tile = self.tile(offset)
        if self.variant.hopper:
            for block in T.unroll(4):
                byte = pin(tile.byte(*_transposed_lane(block), lane_id() % 8))
                pairs = [(acc[8 * block + 2 * i], acc[8 * block + 2 * i + 1]) for i in (0, 1, 2, 3)]
                words = [mma.pack(self.variant.dtype, *pair) for pair in pairs]
                # TileLang takes any other pointer for a write, and adds a proxy fence before the next WGMMA.
                wgmma.stmatrix_packed(T.access_ptr(self.smem[byte], "r"), words, transposed=True)
        else:
            elements = T.view(self.smem, (self.smem.shape[0] // 2,), self.variant.dtype)
            T.sync_warp()  # Wait for the other lanes' ldmatrix of this tile.
            for r in T.unroll(32):
                byte = tile.byte(column_of(r), row_of(r) // 8, column_of(r) % 8)
                elements[(byte >> 1) + row_of(r) % 8] = T.cast(acc[r], self.variant.dtype)

    # To global memory.

    @macro
    def store_panel(
        self, offset: Expr, tensor: View, chunk: Chunk, head: Expr, panel: Expr, size: Expr
    ) -> None:
        """The reverse of `copy_panel`. Each thread reads just the bytes that it would write there."""
        row, vector, byte, at = self._panel_walk(offset, tensor, chunk, head, panel)
        words = fragment()
        for i in T.unroll(4):
            source = pin((byte >> 4) + 128 * i)
            for word in T.vectorized(4):
                words[4 * i + word] = self.view("uint32", 4)[source, word]
        for i in T.unroll(4):
            if T.And(row + 16 * i < chunk.length, 8 * vector < size):
                store_vector(tensor.vectors, at + 16 * i * tensor.strides[1] + 8 * panel, words, 4 * i)

    # GEMMs.

    @macro
    def gemm(
        self, acc: Buffer, a: Buffer, tile: SwizzledTile, transposed: bool, accumulate: bool = True
    ) -> None:
        """Start to multiply the fragment ``a`` by a tile, or by its transpose. `wait` waits for it."""
        dtype = self.variant.dtype
        if self.variant.hopper and isinstance(tile, StoredTile):
            tile.issue(acc, dtype, a, transposed, accumulate)
        elif self.variant.hopper:
            b = wgmma.make_operand(OperandTile(None, transposed, CHUNK, CHUNK, tile.offset), self.smem)
            wgmma.issue(acc, dtype, a, b, accumulate)
        else:
            if not accumulate:
                assign(acc, lambda _: T.float32(0))
            for k_step in T.unroll(4):
                for n_step in T.unroll(4):
                    mma.m16n16k16(dtype, acc, n_step, a, k_step, self.block(tile, k_step, n_step, transposed))

    @macro
    def block(self, tile: SwizzledTile, k_step: Expr, n_step: Expr, transposed: bool) -> Buffer:
        """Return 16 by 16 of a tile, or of its transpose, as the B operand of `mma.m16n16k16`."""
        words = T.alloc_local((4,), "uint32")
        lane = lane_id()
        if transposed:
            row = 16 * n_step + lane // 16 * 8 + lane % 8
            mma.ldmatrix(words, 0, 4, tile, row, 2 * k_step + lane // 8 % 2)
        else:
            mma.ldmatrix(words, 0, 4, tile, 16 * k_step + lane % 16, 2 * n_step + lane // 16, True)
        return words

    @macro
    def wait(self, pending: int, *accumulators: Buffer) -> None:
        """Wait for all but the last ``pending`` GEMMs, which completes these accumulators."""
        if self.variant.hopper:
            T.wait_wgmma(pending)
            for acc in accumulators:
                T.warpgroup_fence_operand(acc)

    def _panel_walk(
        self, offset: Expr, tensor: View, chunk: Chunk, head: Expr, panel: Expr
    ) -> tuple[Expr, Expr, Expr, Expr]:
        """Return this thread's row and vector, their byte in the tile, and their offset in panel 0."""
        thread = thread_in_group()
        row = thread // 8
        vector = 8 * panel + thread % 8
        byte = pin(self.tile(offset).byte(row, thread % 8, row % 8))
        # In this order, chunks and panels share most of the sum.
        in_chunk = pin(tensor.offset((chunk.batch, row, head, thread % 8)))
        first = pin(in_chunk + T.cast(chunk.start, "int64") * tensor.strides[1])
        return row, vector, byte, first


def _transposed_lane(block: Expr) -> tuple[Expr, Expr]:
    """Return the row and the vector that this lane names for 16 rows of its warp's 16 columns."""
    return 16 * block + lane_id() // 16 * 8 + lane_id() % 8, 2 * warp_in_group() + lane_id() // 8 % 2


@macro
def store_vector(vectors: Buffer, index: Expr, words: Buffer, first: Expr = 0) -> None:
    at = pin(index)
    for word in T.vectorized(4):
        vectors[at, word] = words[first + word]


@macro
def store_fragment(scratch: Buffer, first_vector: Expr, words: Buffer) -> None:
    """Write a stored tile from registers."""
    at = pin(first_vector + stored_vector(row_of(0), 0))
    for word in T.unroll(16):
        scratch[at + stored_vector(word % 2 * 8, word // 2), lane_id() % 4] = words[word]


@macro
def store_zeros(tensor: View, chunk: Chunk, head: Expr, size: Expr) -> None:
    """Clear a head in the rows of a chunk of padding."""
    zeros = T.alloc_local((4,), "uint32")
    assign(zeros, lambda _: T.uint32(0))
    thread = thread_in_group()
    for i in T.serial((chunk.rows + 15 - thread // 8) >> 4):
        for panel in T.serial(((size >> 3) + 7 - thread % 8) >> 3):
            index = (chunk.batch, chunk.start + 16 * i + thread // 8, head, 8 * panel + thread % 8)
            tensor.store(index, zeros)
