format: 1

# B sequences have S tokens together, and N compressed keys. G KV heads serve R query heads each. Keys have D
# elements and values E, and a list has L entries. In a workload a sequence is a quarter of the one before.
_shared:
  op: &op {family: attention, status: implemented}
  sizes: &sizes {B: Dim, S: Dim, G: Dim, R: Dim, D: Dim, T: "DType[float16 | bfloat16]"}
  params: &params
    block_size: {type: int, default: 64}
    sm_scale: {type: float | None, default: null}
  rules:
    - &counts B > 0 and G > 0 and R > 0
    - &key_size D % 8 == 0 and 0 < D <= 192
    - &value_size E % 8 == 0 and 0 < E <= 128
    - &block_size 0 < block_size <= 2**29
    - &scale sm_scale is None or 0 < sm_scale < 1e30
  q: &q {dtype: T, shape: "[S, G * R, D]"}
  out: &out {dtype: T, shape: "[S, G * R, E]"}
  lse: &lse {dtype: float32, shape: "[S, G * R]"}
  saved_lse: &saved_lse {<<: *lse, values: "uniform(6, 7)"}
  grad_lse: &grad_lse {<<: *lse, optional: true}
  offsets: &offsets
    dtype: int32
    shape: "[B + 1]"
    values: "[S if b == B else S - S // 4**min(b, 15) for b in range(B + 1)]"
    requires: ["entry == 0 if at[0] == 0 else entry >= cu_seqlens[at[0] - 1]", entry <= S]
  nsa: &nsa {G: 4, R: 16, D: 128, T: bfloat16}

_compressed:
  signature: &compressed
    forall: {<<: *sizes, N: Dim, E: Dim}
    splits: [G]
    params: *params
    let: &compressed_let
      pairs: S * G * R * N / B / 2
    shape_rules: [*counts, *key_size, *value_size, *block_size, *scale]
  k: &k_cmp {dtype: T, shape: "[N, G, D]"}
  v: &v_cmp {dtype: T, shape: "[N, G, E]"}
  offsets: &cmp_offsets
    dtype: int32
    shape: "[B + 1]"
    values: "[N if b == B else N - N // 4**min(b, 15) for b in range(B + 1)]"
    requires: ["entry == 0 if at[0] == 0 else entry >= cu_seqlens_cmp[at[0] - 1]", entry <= N]
  rows: &compressed_rows
    - {<<: *nsa, E: 128, B: 1, S: 4096, N: 1024, block_size: 4, label: 1x4096-by-4}
    - {<<: *nsa, E: 128, B: 1, S: 8192, N: 128, label: nsa-1x8192}

NSACompressedVarlenFwdOp:
  <<: *op
  signature:
    <<: *compressed
    inputs: {q: *q, k_cmp: *k_cmp, v_cmp: *v_cmp, cu_seqlens: *offsets, cu_seqlens_cmp: *cmp_offsets}
    outputs: {out: *out, lse: *lse}
  backward: {op: NSACompressedVarlenBwdOp, saves: [q, k_cmp, v_cmp, out, lse, cu_seqlens, cu_seqlens_cmp]}
  roofline: &forward_flops {flops: "2 * pairs * (D + E)"}
  workloads: *compressed_rows

NSACompressedVarlenBwdOp:
  <<: *op
  signature:
    <<: *compressed
    inputs:
      grad_out: *out
      q: *q
      k_cmp: *k_cmp
      v_cmp: *v_cmp
      out: *out
      lse: *saved_lse
      cu_seqlens: *offsets
      cu_seqlens_cmp: *cmp_offsets
      grad_lse: *grad_lse
    outputs: {grad_q: *q, grad_k_cmp: *k_cmp, grad_v_cmp: *v_cmp}
  roofline: &backward_flops {flops: "2 * pairs * (3 * D + 2 * E)"}
  workloads: *compressed_rows

NSATopKVarlenFwdOp:
  <<: *op
  signature:
    forall: {<<: *sizes, N: Dim}
    splits: [G]
    params:
      top_k: {type: int, default: 16}
      block_size: {type: int, default: 64}
      sm_scale: {type: float | None, default: null}
    let: *compressed_let
    shape_rules: [*counts, *key_size, *block_size, *scale, 0 < top_k <= 32]
    inputs:
      q: *q
      # Tests then scale only q. With both tiny, all blocks tie within float32's rounding, and no choice is the true one.
      k_cmp: {<<: *k_cmp, values: "uniform(-2, 2)"}
      lse: *saved_lse
      cu_seqlens: *offsets
      cu_seqlens_cmp: *cmp_offsets
    outputs:
      block_indices: {dtype: int32, shape: "[S, G, top_k]"}
  roofline: {flops: "2 * pairs * D"}
  workloads:
    - {<<: *nsa, B: 1, S: 2048, N: 1024, block_size: 2, top_k: 4, label: 4-of-1024-pairs}
    - {<<: *nsa, B: 1, S: 8192, N: 128, label: nsa-1x8192}

_listed:
  signature: &listed
    forall: {<<: *sizes, E: Dim, L: Dim}
    splits: [G]
    params: {<<: *params, is_causal: {type: bool, default: true}}
    let:
      pairs: S * G * R * min(L * block_size, S / B / (2 if is_causal else 1))
    shape_rules: [*counts, *key_size, *value_size, *block_size, *scale, block_size % 16 == 0, L <= 2**24]
  k: &k {dtype: T, shape: "[S, G, D]"}
  v: &v {dtype: T, shape: "[S, G, E]"}
  # In a workload a list is spread evenly over the blocks up to its token's, from a start that differs by token.
  # One entry in 16 is padding.
  indices: &indices
    dtype: int32
    shape: "[S, G, L]"
    values: >-
      [[[(97 * l + (s * 37 + g) % 97) * max(s // block_size + 1, L) // (97 * L) if (s + l) % 16 else -1 for l in range(L)]
      for g in range(G)] for s in range(S)]
    requires: [entry >= -1]
  counts: &list_counts {dtype: int32, shape: "[S, G]", values: "randint(0, L + 1)", requires: [0 <= entry <= L], optional: true}
  rows: &listed_rows
    - {<<: *nsa, E: 128, B: 1, S: 4096, L: 16, block_size: 16, label: 1x4096-blocks-of-16}
    - {<<: *nsa, E: 128, B: 1, S: 8192, L: 16, label: nsa-1x8192}

NSAVarlenFwdOp:
  <<: *op
  signature:
    <<: *listed
    inputs: {q: *q, k: *k, v: *v, block_indices: *indices, cu_seqlens: *offsets, block_counts: *list_counts}
    outputs: {out: *out, lse: *lse}
  backward: {op: NSAVarlenBwdOp, saves: [q, k, v, out, lse, block_indices, cu_seqlens, block_counts]}
  roofline: *forward_flops
  workloads: *listed_rows

NSAVarlenBwdOp:
  <<: *op
  signature:
    <<: *listed
    inputs:
      grad_out: *out
      q: *q
      k: *k
      v: *v
      out: *out
      lse: *saved_lse
      block_indices: *indices
      cu_seqlens: *offsets
      grad_lse: *grad_lse
      block_counts: *list_counts
    outputs: {grad_q: *q, grad_k: *k, grad_v: *v}
  roofline: *backward_flops
  workloads: *listed_rows
