"""The shared memory of another block of the cluster, which TileLang has no word for."""

from typing import Any

from tileops.tiles.language import T

# Pass as ``T.Kernel(prelude=)`` in a program that calls either function.
PRELUDE = r"""
template <int Count>
__device__ __forceinline__ void read_from_block(float* v, const float* mine, int rank) {
  unsigned theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(smem_ptr_to_uint(mine)), "r"(rank));
  if (Count == 4)
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "r"(theirs) : "memory");
  else
    asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(v[0]) : "r"(theirs) : "memory");
}
__device__ __forceinline__ void write_to_block(unsigned word, const unsigned* mine, int rank) {
  unsigned theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(smem_ptr_to_uint(mine)), "r"(rank));
  asm volatile("st.shared::cluster.u32 [%0], %1;" : : "r"(theirs), "r"(word) : "memory");
}
"""


def read_from_block(target: Any, element: Any, rank: Any, count: int) -> Any:
    """Copy ``count`` (1 or 4) floats, from ``element`` on, out of block ``rank`` to ``target``."""
    source = T.access_ptr(element, "r", count)
    return T.call_extern("void", f"read_from_block<{count}>", T.access_ptr(target, "w", count), source, rank)


def write_to_block(word: Any, element: Any, rank: Any) -> Any:
    """Store a uint32 at ``element`` of block ``rank``, which must have started."""
    return T.call_extern("void", "write_to_block", word, T.access_ptr(element, "rw", 1), rank)


def has_clusters(arch: int) -> bool:
    return arch in (90, 100)
