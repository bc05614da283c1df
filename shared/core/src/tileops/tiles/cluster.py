"""Distributed shared memory: loads from and stores to another CTA of the cluster, which TileLang lacks."""

from tileops.tiles.language import Expr, T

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


def read_from_block(target: Expr, element: Expr, rank: Expr, count: int) -> Expr:
    """Load ``count`` (1 or 4) floats at ``element`` from the CTA of ``rank`` to the registers ``target``."""
    source = T.access_ptr(element, "r", count)
    return T.call_extern("void", f"read_from_block<{count}>", T.access_ptr(target, "w", count), source, rank)


def write_to_block(word: Expr, element: Expr, rank: Expr) -> Expr:
    """Store a uint32 at ``element`` in the CTA of ``rank``, which must have started."""
    return T.call_extern("void", "write_to_block", word, T.access_ptr(element, "rw", 1), rank)


def has_clusters(arch: int) -> bool:
    """Return whether kernels launch thread block clusters on this architecture."""
    return arch in (90, 100)
