"""How a pass's points come from memory and go to it.

Every pass computes a forward transform of complex points. All else happens at its two ends, in registers: an
inverse conjugates at both, a real transform converts to or from half a spectrum, and Bluestein's algorithm
pads and multiplies.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tileops.fft.kernels.butterflies import Complex, load, root, store
from tileops.fft.kernels.call_spec import Transform
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import vectors_at


class Boundary(NamedTuple):
    """One end of a pass.

    Attributes:
        form: What a row holds of the ``length`` points.

            - ``complex``, ``real``: all of them, or their real parts.
            - ``half``: the first ``length // 2 + 1``. The others are their conjugates, mirrored.
            - ``packed``: ``length + 1`` bins of a real signal. The points are the spectrum of that signal
              taken as ``length`` complex numbers.
            - ``filter``: nothing. The points are Bluestein's filter, for a transform of ``length``.
            - ``product``: what the points are the conjugates of, after a product with the filter's spectrum.
        conjugate: Whether the points are conjugated, next to memory.
        chirped: Whether Bluestein's chirp lies between the points and the pass, which then has more points.
        scale: The factor of what is stored.
        edge_scale: See `Transform`.
    """

    form: Literal["complex", "real", "half", "packed", "filter", "product"]
    length: int
    conjugate: bool = False
    chirped: bool = False
    scale: float = 1.0
    edge_scale: float = 1.0

    @property
    def width(self) -> int:
        """The elements of a row."""
        return {"half": self.length // 2 + 1, "packed": self.length + 1}.get(self.form, self.length)


def boundaries(transform: Transform, packed: bool = False) -> tuple[Boundary, Boundary]:
    """Return the two ends of a transform. A ``packed`` one is real, and takes half as many points."""
    length = transform.length // 2 if packed else transform.length
    signal = spectrum = Boundary("complex", length, transform.inverse)
    if transform.kind != "c2c":
        signal = signal if packed else signal._replace(form="real")
        spectrum = spectrum._replace(form="packed" if packed else "half", edge_scale=transform.edge_scale)
    source, target = (spectrum, signal) if transform.inverse else (signal, spectrum)
    return source, target._replace(scale=transform.scale)


class Rows:
    """A tensor at one end of a pass. Make it in the program, before its kernel."""

    def __init__(self, boundary: Boundary, address: Expr, dtype: str) -> None:
        self.boundary = boundary
        self.dtype = dtype
        self.memory = vectors_at(address, 1 if boundary.form == "real" else 2, dtype)
        number = getattr(T, dtype)
        self.zero = Complex(number(0), number(0))

    def chirp(self, index: Expr) -> Complex:
        """Return ``exp(-pi i index**2 / length)``. The square is reduced exactly, as an integer."""
        order = 2 * self.boundary.length
        wide = T.cast(index, "int64")
        chirp: Complex = root(pin(T.cast(T.truncmod(wide * wide, order), "int32")), order, self.dtype)
        return chirp

    def at_edge(self, value: Complex, is_edge: Expr) -> Complex:
        """Return a bin, or what counts of it if it is its own mirror image."""
        return Complex(value.scaled(self.boundary.edge_scale).real, self.zero.imag).where(is_edge, value)

    def is_edge(self, index: Expr) -> Expr:
        return T.Or(index == 0, 2 * index == self.boundary.length)

    def packing_roots(self, first: Expr, offsets: Sequence[int]) -> list[Complex]:
        """Return the roots that join the spectra of a signal's even and odd samples, times -i."""
        order = 2 * self.boundary.length
        base = root(first, order, self.dtype).rotated(1, 4)
        return [base.rotated(offset, order) for offset in offsets]


def _joined(value: Complex, mirror: Complex, factor: Complex) -> Complex:
    """The step between a real signal's spectrum and its packed one. It is the same in both directions."""
    other = mirror.conjugate()
    return (value + other + (value - other).pinned() * factor).pinned()


class Source(Rows):
    """Where the first stage reads. ``spectrum`` is that of Bluestein's filter, and ``padded`` its length."""

    def __init__(self, boundary: Boundary, address: Expr, dtype: str, spectrum: Expr, padded: int) -> None:
        super().__init__(boundary, address, dtype)
        self._spectrum = vectors_at(spectrum, 2, dtype)
        self._padded = padded

    def read(self, row: Expr, first: Expr, offsets: Sequence[int]) -> list[Complex]:
        """Return a row's points at ``offsets`` from ``first``."""
        boundary = self.boundary
        start = pin(row * boundary.width)
        if boundary.form == "packed":
            return self._packed(start, first, offsets)
        if boundary.form == "filter":
            distances = (pin(T.min(first + offset, self._padded - offset - first)) for offset in offsets)
            return [self.chirp(at).conjugate().where(at < boundary.length, self.zero) for at in distances]
        if not boundary.chirped:
            return [self._point(start, first, offset) for offset in offsets]
        points = []
        for offset in offsets:
            if offset < boundary.length:
                at = pin(T.min(first + offset, boundary.length - 1))
                point = self._point(start, at, 0) * self.chirp(at)
                points.append(point.where(first + offset < boundary.length, self.zero))
            else:
                points.append(self.zero)
        return points

    def _point(self, start: Expr, first: Expr, offset: int) -> Complex:
        form, length = self.boundary[:2]
        index = first + offset
        value: Complex
        if form == "real":
            return Complex(pin(self.memory[start + first + offset, 0]), self.zero.imag)
        if form == "half":
            value = load(self.memory, start + T.min(index, length - index))
            value = self.at_edge(value.where(2 * index < length, value.conjugate()), self.is_edge(index))
        else:
            # The sum is in 64 bits from the start, so that the constant becomes the load's own offset.
            value = load(self.memory, start + first + offset)
        if form == "product":
            value = (value * load(self._spectrum, index)).conjugate()
        return value.conjugate() if self.boundary.conjugate else value

    def _packed(self, start: Expr, first: Expr, offsets: Sequence[int]) -> list[Complex]:
        """Only an inverse reads this form, so the points are conjugated."""
        values = [load(self.memory, start + first + offset) for offset in offsets]
        mirrors = [load(self.memory, start - first + (self.boundary.length - offset)) for offset in offsets]
        values[0] = self.at_edge(values[0], first == 0)
        mirrors[0] = self.at_edge(mirrors[0], first == 0)
        terms = zip(values, mirrors, self.packing_roots(first, offsets), strict=True)
        return [_joined(value.conjugate(), mirror.conjugate(), factor) for value, mirror, factor in terms]


class Target(Rows):
    """Where the last stage writes."""

    def write(self, row: Expr, first: Expr, points: dict[int, Complex], valid: Expr) -> None:
        """Store a row's ``points``, which are given by their offsets from ``first``."""
        boundary = self.boundary
        start = pin(row * boundary.width + first)
        for offset, value in points.items():
            if offset >= boundary.width:
                continue
            index = first + offset
            if boundary.chirped:
                value = value.conjugate() * self.chirp(index)
            if boundary.form == "half":
                value = self.at_edge(value, self.is_edge(index))
            value = (value.conjugate() if boundary.conjugate else value).scaled(boundary.scale)
            is_kept = (
                T.And(valid, index < boundary.width) if boundary.chirped or boundary.form == "half" else valid
            )
            (_store_real if boundary.form == "real" else store)(self.memory, start + offset, value, is_kept)

    def write_packed(
        self, row: Expr, first: Expr, points: dict[int, Complex], mirrors: Sequence[Complex], valid: Expr
    ) -> None:
        """`write`, for the ``packed`` form. The mirror image of a point ``k`` is the point ``-k``."""
        boundary = self.boundary
        start = pin(row * boundary.width + first)
        factors = self.packing_roots(first, list(points))
        for (offset, value), mirror, factor in zip(points.items(), mirrors, factors, strict=True):
            joined = _joined(value, mirror, factor).scaled(boundary.scale / 2)
            store(self.memory, start + offset, joined if offset else self.at_edge(joined, first == 0), valid)
        last = Complex(points[0].real - points[0].imag, self.zero.imag).scaled(
            boundary.scale * boundary.edge_scale
        )
        store(self.memory, start + boundary.length, last, T.And(valid, first == 0))


@macro
def _store_real(memory: Buffer, index: Expr, value: Complex, valid: Expr) -> None:
    if valid:
        memory[index, 0] = value.real
