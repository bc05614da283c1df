"""How a length is factored into passes over memory, and a pass into radices."""

from itertools import count

PRIMES = (13, 11, 7, 5, 3, 2)
"""Those that have a butterfly."""


def prime_factors(length: int) -> list[int] | None:
    """Return the factors, largest first; or None if one is not among `PRIMES`."""
    found = []
    for prime in PRIMES:
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return found if length == 1 else None


def balanced_factors(length: int, most: int) -> list[int]:
    """Return few factors of about one size, largest first. None but a prime is above ``most``."""
    primes = prime_factors(length)
    assert primes is not None

    def dealt(parts: int) -> list[int]:
        factors = [1] * parts
        for prime in primes:
            factors[factors.index(min(factors))] *= prime
        return sorted(factors, reverse=True)

    return next(factors for factors in map(dealt, count(1)) if factors[0] <= max([most, *primes]))
