format: 1

# Each of B sequences has S queries and N keys. G key heads serve R query heads each, and a list has L entries.
# A cache has P pages of Z slots, and a table W columns.
_shared:
  op: &op {family: attention, status: implemented}
  # In a workload the ranges are causal.
  starts: &starts {dtype: int32, shape: "[B, S]", values: 0}
  ends: &ends {dtype: int32, shape: "[B, S]", values: "[[max(N - S + s + 1, 0) for s in range(S)] for b in range(B)]"}
  logits: &logits {dtype: float32, shape: "[B, S, N, G]"}

FP8LightningIndexerFwdOp:
  <<: *op
  signature:
    forall: {B: Dim, S: Dim, N: Dim, G: Dim, R: Dim}
    splits: [B, S]
    shape_rules: [G > 0, N <= 2**29, R >= 8 and 128 % R == 0]
    inputs:
      index_q: {dtype: float8_e4m3fn, shape: "[B, S, G * R, 128]"}
      index_k: {dtype: float8_e4m3fn, shape: "[B, N, G, 128]"}
      weights: {dtype: float32, shape: "[B, S, G * R]"}
      starts: *starts
      ends: *ends
      index_k_scale: {dtype: float32, shape: "[B, N, G]", values: "uniform(0.5, 1.5)", optional: true}
    outputs: {logits: *logits}
  roofline: {flops: "256 * B * G * R * S * (N - min(S, N) / 2)"}
  workloads:
    - {B: 1, S: 2048, N: 8192, G: 1, R: 64, some: [index_k_scale], label: deepseek-v3.2-2048-of-8192}
    - {B: 1, S: 512, N: 65536, G: 1, R: 32, some: [index_k_scale], label: glm-5-512-of-65536}
    - {B: 32, S: 1, N: 32768, G: 1, R: 64, some: [index_k_scale], label: deepseek-v3.2-decode-32x32768}

# Here the B sequences have S queries together.
_index_cache:
  keys: &index_keys {dtype: float8_e4m3fn, shape: "[P, Z, 128]"}
  scales: &index_scales {dtype: float32, shape: "[P, Z]", values: "uniform(0.5, 1.5)"}
  lengths: &lengths
    {dtype: int32, shape: "[B]", values: "W * Z if P > 0 else 0", requires: ["0 <= entry <= min(W * Z, 2**29)"]}
  table: &table
    dtype: int32
    shape: "[B, W]"
    values: "randint(0, max(P, 1))"
    requires: ["at[1] * Z >= cache_seqlens[at[0]] or 0 <= entry < P"]

FP8LightningIndexerPagedFwdOp:
  <<: *op
  signature:
    forall: {B: Dim, S: Dim, R: Dim, P: Dim, Z: Dim, W: Dim}
    shape_rules:
      - B > 0
      - Z % 16 == 0 and Z > 0
      - W * Z <= 2**29
      - R >= 8 and 128 % R == 0
      - present(cu_seqlens_q) or S == B
    inputs:
      index_q: {dtype: float8_e4m3fn, shape: "[S, R, 128]"}
      k_cache: *index_keys
      k_scale_cache: *index_scales
      weights: {dtype: float32, shape: "[S, R]"}
      block_table: *table
      cache_seqlens: *lengths
      ends: {dtype: int32, shape: "[S]", values: "[max(W * Z - (S - 1 - s) % ceil_div(S, B), 0) for s in range(S)]"}
      cu_seqlens_q:
        dtype: int32
        shape: "[B + 1]"
        values: "[S * b // B for b in range(B + 1)]"
        requires: ["entry == 0 if at[0] == 0 else entry >= cu_seqlens_q[at[0] - 1]", entry <= S]
        optional: true
    outputs:
      logits: {dtype: float32, shape: "[S, W * Z]"}
  roofline:
    flops: "256 * R * S * (W * Z - min(S / B, W * Z) / 2)"
    bytes: "132 * (min(P, B * W) * Z + S * R) + 4 * S * W * Z"
  workloads:
    - {B: 2, S: 1024, R: 64, Z: 128, W: 64, P: 128, some: [cu_seqlens_q], label: deepseek-v3.2-2x512-of-8192}
    - {B: 32, S: 32, R: 64, Z: 64, W: 512, P: 16384, label: deepseek-v3.2-decode-32x32768}
    - {B: 4, S: 4, R: 32, Z: 64, W: 2048, P: 8192, label: glm-5-decode-4x131072}

IndexerKCacheWriteFwdOp:
  <<: *op
  signature:
    forall: {S: Dim, P: Dim, Z: Dim, T: "DType[float16 | bfloat16]", I: "DType[int64 | int32]"}
    inputs:
      index_k: {dtype: T, shape: "[S, 128]"}
      k_cache: {<<: *index_keys, mutated: true}
      k_scale_cache: {<<: *index_scales, mutated: true}
      slot_mapping: {dtype: I, shape: "[S]", values: "distinct(-1, max(P * Z, S))"}
    outputs: {}
  roofline: {flops: "0", bytes: "S * (388 + itemsize(I))"}
  workloads:
    - {S: 8192, P: 256, Z: 64, T: bfloat16, I: int64, label: deepseek-v3.2-8192}
    - {S: 32, P: 256, Z: 64, T: bfloat16, I: int64, label: deepseek-v3.2-32}

TopKSelectFwdOp:
  <<: *op
  signature:
    forall: {B: Dim, S: Dim, N: Dim, G: Dim}
    splits: [B, S, G]
    params:
      top_k: {type: int}
    shape_rules: [0 <= top_k <= 2**29, N <= 2**29]
    inputs: {logits: *logits, starts: *starts, ends: *ends}
    outputs:
      indices: {dtype: int32, shape: "[B, S, G, top_k]"}
  roofline: {flops: "0"}
  workloads:
    - {B: 1, S: 512, N: 1024, G: 1, top_k: 16, label: 16-of-1024-blocks}
    - {B: 1, S: 2048, N: 8192, G: 1, top_k: 2048, label: deepseek-v3.2-2048-of-8192}
    - {B: 1, S: 512, N: 65536, G: 1, top_k: 512, label: deepseek-v4-512-of-65536}
    - {B: 32, S: 1, N: 32768, G: 1, top_k: 2048, label: deepseek-v3.2-decode-32x32768}

_listed:
  sizes: &sizes
    {B: Dim, S: Dim, R: Dim, D: Dim, L: Dim, T: "DType[float16 | bfloat16]", U: "DType[float32 | float16 | bfloat16]"}
  params: &params
    sm_scale: {type: float | None, default: null}
  rules:
    - &key_size D % 8 == 0 and 512 <= D <= 576
    - &list_size L <= 2**29
    - &scale sm_scale is None or 0 < sm_scale < 1e30
  q: &q {dtype: T, shape: "[B, S, R, D]"}
  sinks: &sinks {dtype: U, shape: "[R]", optional: true}
  outputs: &outputs
    out: &out {dtype: T, shape: "[B, S, R, 512]"}
    lse: &lse {dtype: float32, shape: "[B, S, R]"}

DSADenseFwdOp:
  <<: *op
  signature: &dense
    forall: {<<: *sizes, N: Dim}
    splits: [B, S, R]
    params: *params
    shape_rules: [*key_size, *list_size, *scale, N <= 2**29]
    inputs:
      q: *q
      kv: &kv {dtype: T, shape: "[B, N, 1, D]"}
      indices: &indices {dtype: int32, shape: "[B, S, 1, L]", values: "randint(-1, N + 1)", requires: [-1 <= entry <= N]}
      sinks: *sinks
    outputs: *outputs
  backward: {op: DSADenseBwdOp, saves: [q, kv, out, lse, indices, sinks]}
  roofline: {flops: "2 * B * S * R * L * (D + 512)"}
  workloads: &dense_rows
    - {B: 1, S: 1024, N: 8192, R: 128, D: 576, L: 2048, T: bfloat16, label: deepseek-v3.2-1024-of-8192}
    - {B: 1, S: 2048, N: 8192, R: 64, D: 512, L: 512, T: bfloat16, U: float32, some: [sinks], label: deepseek-v4-2048-of-8192}

DSADenseBwdOp:
  <<: *op
  signature:
    <<: *dense
    splits: [{along: B, sums: true}]
    inputs:
      grad_out: *out
      q: *q
      kv: *kv
      out: *out
      lse: {<<: *lse, values: "uniform(6, 7)"}
      indices: *indices
      grad_lse: {<<: *lse, optional: true}
      sinks: *sinks
    outputs:
      grad_q: *q
      grad_kv: *kv
      grad_sinks: {dtype: U, shape: "[R]", nullable: true}
  roofline: {flops: "2 * B * S * R * L * (3 * D + 1024)"}
  workloads: *dense_rows

DSAPagedFwdOp:
  <<: *op
  signature:
    forall: {<<: *sizes, P: Dim, Z: Dim, W: Dim, X: Dim, C: "DType[float16 | bfloat16 | uint8]"}
    splits: [B, S, R]
    params: *params
    shape_rules:
      - Z > 0
      - *key_size
      - *list_size
      - *scale
      - (C == T and X == D) or (C == uint8 and X == 656 and T == bfloat16 and D == 576)
    inputs:
      q: *q
      kv_cache: {dtype: C, shape: "[P, Z, X]"}
      block_table: *table
      cache_seqlens: *lengths
      indices: {dtype: int32, shape: "[B, S, 1, L]", values: "randint(-1, W * Z + 1)", requires: [-1 <= entry <= W * Z]}
      sinks: *sinks
    outputs: *outputs
  roofline: {flops: "2 * B * S * R * L * (D + 512)", bytes: "B * S * (L * (X * itemsize(C) + 4) + 2 * R * (D + 512))"}
  workloads:
    - {B: 64, S: 1, R: 128, D: 576, X: 576, L: 2048, Z: 64, W: 128, P: 8192, T: bfloat16, C: bfloat16, label: deepseek-v3.2-64x8192}
    - {B: 4, S: 2, R: 64, D: 576, X: 576, L: 2048, Z: 64, W: 512, P: 2048, T: bfloat16, C: bfloat16, label: glm-5-4x32768}

# A window has M tokens, and an entry D elements.
KVCompressFwdOp:
  <<: *op
  signature:
    forall: {B: Dim, S: Dim, M: Dim, D: Dim, T: &float "DType[bfloat16 | float16 | float32]", U: *float}
    splits: [B]
    params:
      overlap: {type: bool, default: false}
    shape_rules: [0 < M <= 2**29, D % 8 == 0 and D <= 2**29, U == T or U == float32]
    inputs:
      kv: &tokens {dtype: T, shape: "[B, S, (2 if overlap else 1) * D]"}
      gate: *tokens
      position_bias: {dtype: U, shape: "[M, (2 if overlap else 1) * D]"}
    outputs:
      entries: {dtype: T, shape: "[B, S // M, D]"}
  roofline: {flops: "6 * B * S * (2 if overlap else 1) * D"}
  workloads:
    - {B: 1, S: 8192, M: 4, D: 512, T: bfloat16, U: float32, overlap: true, label: deepseek-v4-csa-8192}
    - {B: 1, S: 8192, M: 4, D: 128, T: bfloat16, U: float32, overlap: true, label: deepseek-v4-indexer-8192}
    - {B: 1, S: 8192, M: 128, D: 512, T: bfloat16, U: float32, label: deepseek-v4-hca-8192}
    - {B: 32, S: 128, M: 128, D: 512, T: bfloat16, U: float32, label: deepseek-v4-hca-decode-32}
