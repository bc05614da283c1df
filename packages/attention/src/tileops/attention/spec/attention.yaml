format: 1

# B sequences have S queries and N keys: each in the dense layout, and together in the others. G KV heads serve
# R query heads each. Keys have D elements and values E. A cache has P pages of Z slots, and a table W columns.
_shared:
  op: &op {family: attention, status: implemented}
  half: &half "DType[float16 | bfloat16]"
  sizes: &sizes {B: Dim, S: Dim, G: Dim, R: Dim, D: Dim, E: Dim, T: *half, U: "DType[float32 | float16 | bfloat16]"}
  params: &params
    is_causal: {type: bool, default: false}
    window_size_left: {type: int, default: -1}
    window_size_right: {type: int, default: -1}
    sm_scale: {type: float | None, default: null}
    softcap: {type: float | None, default: null}
  training_params: &training_params {<<: *params, deterministic: {type: bool, default: true, kw_only: true}}
  rules:
    - &heads G > 0
    - &key_size D % 8 == 0 and 0 < D <= 512
    - &value_size E % 8 == 0 and 0 < E <= 512
    - &window min(window_size_left, window_size_right) >= -1
    - &scale sm_scale is None or 0 < sm_scale < 1e30
    - &cap softcap is None or 0 < softcap <= 1e4
  sinks: &sinks {dtype: U, shape: "[G * R]", optional: true}
  grad_sinks: &grad_sinks {dtype: U, shape: "[G * R]", nullable: true}
  qwen: &qwen {G: 8, R: 4, D: 128, E: 128, T: bfloat16}
  gemma: &gemma {G: 8, R: 2, D: 256, E: 256, T: bfloat16, is_causal: true, softcap: 50.0, sm_scale: 0.0625}
  gemma4: &gemma4 {G: 4, R: 8, D: 512, E: 512, T: bfloat16, is_causal: true}
  gpt_oss: &gpt_oss {G: 8, R: 8, D: 64, E: 64, T: bfloat16, U: bfloat16, is_causal: true, window_size_left: 127, some: [sinks]}
  deepseek: &deepseek {G: 32, R: 1, D: 192, E: 128, T: bfloat16, is_causal: true}

_dense:
  signature: &dense
    splits: &by_item_or_head [[B, MB], [G, MH]]
    forall: &dense_sizes {<<: *sizes, N: Dim, MB: Dim, MH: Dim, MS: Dim, M: &mask_dtype "DType[bool | float16 | bfloat16 | float32]"}
    params: *training_params
    let: &dense_pairs
      pairs: >-
        B * G * R * S * (min(N, window_size_left + 1) if is_causal and window_size_left >= 0
        else N - min(S, N) / 2 if is_causal else N)
    shape_rules:
      - *heads
      - *key_size
      - *value_size
      - *window
      - *scale
      - *cap
      - &mask_axes not present(mask) or ((MB == 1 or MB == B) and (MH == 1 or MH == G * R) and (MS == 1 or MS == S))
    inputs:
      q: &dense_q {dtype: T, shape: "[B, S, G * R, D]"}
      k: &dense_k {dtype: T, shape: "[B, N, G, D]"}
      v: &dense_v {dtype: T, shape: "[B, N, G, E]"}
      mask: &mask {dtype: M, shape: "[MB, MH, MS, N]", optional: true}
      sinks: *sinks
  out: &dense_out {dtype: T, shape: "[B, S, G * R, E]"}
  lse: &dense_lse {dtype: float32, shape: "[B, S, G * R]"}
  flops: &dense_flops {flops: "2 * pairs * (D + E)"}
  masked: &masked {<<: *qwen, B: 4, S: 1024, N: 1024, MB: 1, MH: 1, MS: 1, M: bool, some: [mask], label: key-mask-4x1024}

GQADenseLseFwdOp:
  <<: *op
  signature: {<<: *dense, outputs: {out: *dense_out, lse: *dense_lse}}
  backward: {op: GQADenseBwdOp, saves: [q, k, v, out, lse, mask, sinks]}
  roofline: *dense_flops
  workloads:
    - *masked
    - {<<: *qwen, B: 2, S: 1024, N: 1024, MB: 1, MH: 32, MS: 1024, M: bfloat16, some: [mask], label: bias-2x1024}
    - {<<: *gemma, B: 2, S: 2048, N: 2048, label: gemma2-9b-2x2048}
    - {<<: *gpt_oss, B: 2, S: 2048, N: 2048, label: gpt-oss-2x2048}
    - {<<: *qwen, B: 8, S: 1, N: 8192, label: qwen3-8b-decode-8x8192}

GQADenseFwdOp:
  <<: *op
  signature: {<<: *dense, outputs: {out: *dense_out}}
  composition: [{name: attention, op: GQADenseLseFwdOp}]
  roofline: *dense_flops
  workloads:
    - *masked
    - {<<: *qwen, B: 2, S: 4096, N: 4096, is_causal: true, label: qwen3-8b-2x4096}
    - {<<: *qwen, B: 4, S: 512, N: 512, is_causal: true, label: qwen3-8b-4x512}
    - {<<: *qwen, B: 1, S: 8192, N: 8192, label: full-1x8192}
    - {<<: *deepseek, B: 1, S: 4096, N: 4096, label: deepseek-v3-1x4096}
    - {<<: *gemma4, B: 1, S: 4096, N: 4096, label: gemma4-31b-1x4096}
    - {<<: *qwen, B: 32, S: 1, N: 4096, label: qwen3-8b-decode-32x4096}
    - {<<: *qwen, B: 1, S: 1, N: 32768, label: qwen3-8b-decode-1x32768}

GQADenseBwdOp:
  <<: *op
  signature:
    <<: *dense
    inputs:
      grad_out: *dense_out
      q: *dense_q
      k: *dense_k
      v: *dense_v
      out: *dense_out
      lse: {<<: *dense_lse, values: "uniform(6, 7)"}
      grad_lse: {<<: *dense_lse, optional: true}
      mask: *mask
      sinks: *sinks
    outputs: {grad_q: *dense_q, grad_k: *dense_k, grad_v: *dense_v, grad_sinks: *grad_sinks}
  roofline: {flops: "2 * pairs * (3 * D + 2 * E)"}
  workloads:
    - {<<: *masked, some: [], label: full-4x1024}
    - {<<: *qwen, B: 2, S: 4096, N: 4096, is_causal: true, label: qwen3-8b-2x4096}
    - {<<: *qwen, B: 1, S: 8192, N: 8192, is_causal: true, window_size_left: 4095, label: mistral-7b-1x8192}
    - {<<: *gemma4, B: 1, S: 2048, N: 2048, label: gemma4-31b-1x2048}

_dropout:
  signature: &dropout
    forall: *dense_sizes
    params: {<<: *params, dropout_p: {type: float, default: 0.1, kw_only: true}}
    let: *dense_pairs
    shape_rules: [*heads, *key_size, *value_size, *window, *scale, *cap, *mask_axes, 0 <= dropout_p <= 1]
  seed: &seed {dtype: int64, shape: "[]", values: "randint(0, 4611686018427387904)"}
  workloads: &with_dropout
    - {B: 12, S: 1024, N: 1024, G: 12, R: 1, D: 64, E: 64, T: bfloat16, is_causal: true, label: gpt2-12x1024}

GQADenseDropoutFwdOp:
  <<: *op
  signature:
    <<: *dropout
    inputs: {q: *dense_q, k: *dense_k, v: *dense_v, seed: *seed, mask: *mask, sinks: *sinks}
    outputs: {out: *dense_out, lse: *dense_lse}
  backward: {op: GQADenseDropoutBwdOp, saves: [q, k, v, seed, out, lse, mask, sinks]}
  roofline: *dense_flops
  workloads: *with_dropout

GQADenseDropoutBwdOp:
  <<: *op
  signature:
    <<: *dropout
    inputs:
      grad_out: *dense_out
      q: *dense_q
      k: *dense_k
      v: *dense_v
      seed: *seed
      out: *dense_out
      lse: {<<: *dense_lse, values: "uniform(6, 7)"}
      grad_lse: {<<: *dense_lse, optional: true}
      mask: *mask
      sinks: *sinks
    outputs: {grad_q: *dense_q, grad_k: *dense_k, grad_v: *dense_v, grad_sinks: *grad_sinks}
  roofline: {flops: "2 * pairs * (3 * D + 2 * E)"}
  workloads: *with_dropout

SDPAFwdOp:
  <<: *op
  ref_api: torch.nn.functional.scaled_dot_product_attention
  signature:
    forall: {B: Dim, S: Dim, N: Dim, G: Dim, R: Dim, D: Dim, E: Dim, MB: Dim, MH: Dim, MS: Dim, T: *half, M: *mask_dtype}
    params:
      is_causal: {type: bool, default: false}
      scale: {type: float | None, default: null}
      enable_gqa: {type: bool, default: false}
    splits: *by_item_or_head
    shape_rules:
      - *heads
      - *key_size
      - *value_size
      - scale is None or 0 < scale < 1e30
      - enable_gqa or R == 1 or G == 1
      - not present(attn_mask) or ((MB == 1 or MB == B) and (MH == 1 or MH == G * R) and (MS == 1 or MS == S))
    inputs:
      query: {dtype: T, shape: "[B, G * R, S, D]"}
      key: {dtype: T, shape: "[B, G, N, D]"}
      value: {dtype: T, shape: "[B, G, N, E]"}
      attn_mask: *mask
    outputs:
      out: {dtype: T, shape: "[B, G * R, S, E]"}
  composition: [{name: attention, op: GQADenseLseFwdOp}]
  roofline: {flops: "2 * B * G * R * (D + E) * (min(S, N) * (S - min(S, N) / 2) if is_causal else S * N)"}
  workloads:
    - {<<: *qwen, B: 2, S: 1, N: 4096, MB: 1, MH: 1, MS: 1, enable_gqa: true, label: qwen3-8b-decode-2x4096}
    - {<<: *qwen, B: 2, S: 1, N: 256, enable_gqa: true, label: qwen3-8b-decode-2x256}
    - {<<: *qwen, B: 1, S: 2048, N: 2048, is_causal: true, enable_gqa: true, label: qwen3-8b-1x2048}

_varlen:
  signature: &varlen
    splits: [G]
    forall: {<<: *sizes, N: Dim}
    params: *training_params
    let:
      # A call does not know the lengths, so this is for equal ones.
      pairs: "G * R * S * (N - min(S, N) / 2 if is_causal else N) / B"
    shape_rules: [B > 0, *heads, *key_size, *value_size, *window, *scale, *cap]
    inputs:
      q: &packed_q {dtype: T, shape: "[S, G * R, D]"}
      k: &packed_k {dtype: T, shape: "[N, G, D]"}
      v: &packed_v {dtype: T, shape: "[N, G, E]"}
      cu_seqlens_q: &q_offsets
        dtype: int32
        shape: "[B + 1]"
        values: "[S * b * (b + 1) // (B * (B + 1)) for b in range(B + 1)]"
        requires:
          - entry == 0 if at[0] == 0 else entry >= cu_seqlens_q[at[0] - 1]
          - entry <= S
      cu_seqlens_k: &k_offsets
        dtype: int32
        shape: "[B + 1]"
        values: "[N * b * (b + 1) // (B * (B + 1)) for b in range(B + 1)]"
        requires:
          - entry == 0 if at[0] == 0 else entry >= cu_seqlens_k[at[0] - 1]
          - entry <= N
      sinks: *sinks
  out: &packed_out {dtype: T, shape: "[S, G * R, E]"}
  lse: &packed_lse {dtype: float32, shape: "[S, G * R]"}
  rows:
    - &full {<<: *qwen, B: 16, S: 16384, N: 16384, label: full-16-of-16384}
    - &causal {<<: *qwen, B: 8, S: 16384, N: 16384, is_causal: true, label: qwen3-8b-8-of-16384}

GQAVarlenLseFwdOp:
  <<: *op
  signature: {<<: *varlen, outputs: {out: *packed_out, lse: *packed_lse}}
  backward: {op: GQAVarlenBwdOp, saves: [q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, sinks]}
  roofline: *dense_flops
  workloads: [*full]

GQAVarlenFwdOp:
  <<: *op
  signature: {<<: *varlen, outputs: {out: *packed_out}}
  composition: [{name: attention, op: GQAVarlenLseFwdOp}]
  roofline: *dense_flops
  workloads:
    - *causal
    - {<<: *qwen, B: 32, S: 8192, N: 8192, is_causal: true, label: qwen3-8b-32-of-8192}

GQAVarlenBwdOp:
  <<: *op
  signature:
    <<: *varlen
    inputs:
      grad_out: *packed_out
      q: *packed_q
      k: *packed_k
      v: *packed_v
      out: *packed_out
      lse: {<<: *packed_lse, values: "uniform(6, 7)"}
      cu_seqlens_q: *q_offsets
      cu_seqlens_k: *k_offsets
      grad_lse: {<<: *packed_lse, optional: true}
      sinks: *sinks
    outputs: {grad_q: *packed_q, grad_k: *packed_k, grad_v: *packed_v, grad_sinks: *grad_sinks}
  roofline: {flops: "2 * pairs * (3 * D + 2 * E)"}
  workloads: [*full, *causal]

# In a workload, sequence b holds 1 / (1 + K * b) of what its row of the table has room for. All have one
# query, and the last quarter of them share any more.
_paged:
  pages: &pages {P: Dim, Z: Dim, W: Dim, K: Dim}
  let: &cached
    lengths: "[(W * Z if P > 0 else 0) // (1 + K * b) for b in range(B)]"
    slots: min(P, B * W) * Z
  table: &table
    dtype: int32
    shape: "[B, W]"
    values: >-
      [[(first + j) * 7919 % max(P, 1) for j in range(W)] for first in prefix_sum([ceil_div(n, Z) for n in lengths])[:-1]]
    requires: ["at[1] * Z >= cache_seqlens[at[0]] or 0 <= entry < P"]
  seqlens: &seqlens {dtype: int32, shape: "[B]", values: lengths, requires: ["0 <= entry <= min(W * Z, 2**29)"]}
  offsets: &new_tokens
    <<: *q_offsets
    values: "[min(b, S) + max(S - B, 0) * max(b - B + ceil_div(B, 4), 0) // ceil_div(B, 4) for b in range(B + 1)]"
    requires:
      - entry == 0 if at[0] == 0 else entry >= cu_seqlens_q[at[0] - 1]
      - at[0] < B or entry == S
  signature: &paged
    splits: [G]
    forall: {<<: [*sizes, *pages]}
    params: *params
    let: *cached
    shape_rules: [B > 0, Z > 0, *heads, *key_size, *value_size, *window, *scale, *cap]
    inputs:
      q: *packed_q
      k_cache: &k_cache {dtype: T, shape: "[P, Z, G, D]"}
      v_cache: &v_cache {dtype: T, shape: "[P, Z, G, E]"}
      block_table: *table
      cache_seqlens: *seqlens
      cu_seqlens_q: *new_tokens
      sinks: *sinks
  roofline: &paged_roofline {flops: "2 * S * G * R * (D + E) * slots / B", bytes: "2 * (slots + S * R) * G * (D + E)"}
  decode: &decode {<<: *qwen, Z: 16, K: 0, is_causal: true}

GQAPagedLseFwdOp:
  <<: *op
  signature: {<<: *paged, outputs: {out: *packed_out, lse: *packed_lse}}
  roofline: *paged_roofline
  workloads:
    - {<<: *decode, B: 64, S: 64, W: 2048, P: 9744, K: 1, is_causal: false, label: unequal-64-to-32768}
    - {<<: *decode, B: 64, S: 64, W: 152, P: 9728, label: even-64x2432}
    - {<<: *decode, B: 1, S: 1, W: 64, P: 64, label: qwen3-8b-decode-1x1024}

GQAPagedFwdOp:
  <<: *op
  signature: {<<: *paged, outputs: {out: *packed_out}}
  composition: [{name: attention, op: GQAPagedLseFwdOp}]
  roofline: *paged_roofline
  workloads:
    - {<<: *decode, B: 1, S: 2048, W: 512, P: 512, is_causal: false, label: chunk-2048-of-8192}
    - {<<: *decode, B: 32, S: 32, W: 256, P: 8192, label: qwen3-8b-decode-32x4096}
    - {<<: *decode, B: 1, S: 1, W: 2048, P: 2048, label: qwen3-8b-decode-1x32768}
    - {<<: *decode, B: 32, S: 2048, W: 256, P: 8192, label: mixed-32x4096}
    - {<<: [*gemma4, *decode], B: 16, S: 16, W: 256, P: 4096, label: gemma4-31b-decode-16x4096}

GQAPagedFP8FwdOp:
  <<: *op
  signature:
    <<: *paged
    shape_rules: [B > 0, Z > 0, *heads, *key_size, *value_size, *window, *scale, *cap, D % 16 == 0 and E % 16 == 0]
    inputs:
      q: *packed_q
      k_cache: &k_codes {<<: *k_cache, dtype: float8_e4m3fn}
      v_cache: &v_codes {<<: *v_cache, dtype: float8_e4m3fn}
      block_table: *table
      cache_seqlens: *seqlens
      cu_seqlens_q: *new_tokens
      cache_scales: &cache_scales {dtype: float32, shape: "[2]", values: "uniform(0.5, 1.5)", requires: [entry > 0]}
      sinks: *sinks
    outputs: {out: *packed_out, lse: *packed_lse}
  roofline: {<<: *paged_roofline, bytes: "(slots + 2 * S * R) * G * (D + E)"}
  workloads:
    - {<<: *decode, B: 1, S: 2048, W: 512, P: 512, is_causal: false, label: chunk-2048-of-8192}
    - {<<: *decode, B: 32, S: 32, W: 256, P: 8192, label: qwen3-8b-decode-32x4096}

GQAPagedOutFwdOp:
  <<: *op
  signature:
    <<: *paged
    forall: {<<: [*sizes, *pages], C: &stored "DType[float16 | bfloat16 | float8_e4m3fn]"}
    shape_rules:
      - B > 0
      - Z > 0
      - *heads
      - *key_size
      - *value_size
      - *window
      - *scale
      - *cap
      - C == (float8_e4m3fn if present(cache_scales) else T)
      - not present(cache_scales) or (D % 16 == 0 and E % 16 == 0)
    inputs:
      q: *packed_q
      k_cache: {<<: *k_cache, dtype: C}
      v_cache: {<<: *v_cache, dtype: C}
      block_table: *table
      cache_seqlens: *seqlens
      cu_seqlens_q: &padded_tokens
        <<: *new_tokens
        requires: ["entry == 0 if at[0] == 0 else entry >= cu_seqlens_q[at[0] - 1]", entry <= S]
      out: {<<: *packed_out, mutated: true}
      cache_scales: {<<: *cache_scales, optional: true}
      sinks: *sinks
    outputs: {lse: *packed_lse}
  roofline: {<<: *paged_roofline, bytes: "(itemsize(C) * slots + 2 * S * R) * G * (D + E)"}
  workloads:
    - {<<: *decode, B: 32, S: 32, W: 256, P: 8192, C: bfloat16, is_causal: false, label: qwen3-8b-decode-32x4096}
    - {<<: *decode, B: 1, S: 1, W: 64, P: 64, C: bfloat16, label: qwen3-8b-decode-1x1024}

MLAPagedFwdOp:
  <<: *op
  signature: &latent
    forall: &latent_sizes {<<: *pages, B: Dim, S: Dim, R: Dim, D: Dim, T: *half}
    splits: [R]
    params:
      sm_scale: {type: float | None, default: null}
      latent_size: {type: int, default: 512}
    let: *cached
    shape_rules:
      - B > 0
      - Z > 0
      - &latent_key D % 8 == 0 and D <= 576
      - &latent_value latent_size % 8 == 0 and 0 < latent_size <= min(D, 512)
      - &one_each present(cu_seqlens_q) or S == B
      - *scale
    inputs:
      q: {dtype: T, shape: "[S, R, D]"}
      kv_cache: {dtype: T, shape: "[P, Z, D]"}
      block_table: *table
      cache_seqlens: *seqlens
      cu_seqlens_q: {<<: *new_tokens, optional: true}
    outputs:
      out: {dtype: T, shape: "[S, R, latent_size]"}
  roofline: &latent_roofline {flops: "2 * S * R * (D + latent_size) * slots / B", bytes: "2 * (slots * D + S * R * (D + latent_size))"}
  workloads:
    - {B: 64, S: 64, R: 16, D: 576, Z: 64, W: 1024, P: 4889, K: 1, T: bfloat16, label: 16-heads-unequal-64-to-65536}
    - {B: 64, S: 64, R: 16, D: 576, Z: 64, W: 64, P: 4096, K: 0, T: bfloat16, label: 16-heads-64x4096}
    - {B: 64, S: 64, R: 128, D: 576, Z: 64, W: 64, P: 4096, K: 0, T: bfloat16, label: 128-heads-64x4096}
    - {B: 32, S: 32, R: 128, D: 576, Z: 64, W: 4, P: 128, K: 0, T: bfloat16, label: 128-heads-32x256}

MLAPagedOutFwdOp:
  <<: *op
  signature:
    <<: *latent
    forall: {<<: *latent_sizes, C: *stored}
    shape_rules:
      - B > 0
      - Z > 0
      - *latent_key
      - *latent_value
      - *one_each
      - *scale
      - C == (float8_e4m3fn if present(cache_scale) else T)
      - not present(cache_scale) or (D % 16 == 0 and latent_size % 16 == 0)
    inputs:
      q: {dtype: T, shape: "[S, R, D]"}
      kv_cache: {dtype: C, shape: "[P, Z, D]"}
      block_table: *table
      cache_seqlens: *seqlens
      out: {dtype: T, shape: "[S, R, latent_size]", mutated: true}
      cu_seqlens_q: {<<: *padded_tokens, optional: true}
      cache_scale: {<<: *cache_scales, shape: "[1]", optional: true}
    outputs:
      lse: {dtype: float32, shape: "[S, R]"}
  roofline: {<<: *latent_roofline, bytes: "itemsize(C) * slots * D + 2 * S * R * (D + latent_size)"}
  workloads:
    - &fp8_latents
      {B: 64, S: 64, R: 16, D: 576, Z: 64, W: 64, P: 4096, K: 0, T: bfloat16, C: float8_e4m3fn, some: [cache_scale], label: 16-heads-64x4096}
    - {<<: *fp8_latents, R: 128, label: 128-heads-64x4096}
    - {<<: *fp8_latents, B: 8, S: 8, R: 64, P: 512, C: bfloat16, some: [], label: 64-heads-8x4096}

PagedKVCacheWriteFwdOp:
  <<: *op
  signature: &write
    forall: {S: Dim, G: Dim, D: Dim, E: Dim, P: Dim, Z: Dim, T: *half, I: "DType[int64 | int32]"}
    splits: [G]
    shape_rules: [D % 8 == 0 and D > 0, E % 8 == 0 and E > 0]
    inputs:
      k: &new_k {dtype: T, shape: "[S, G, D]"}
      v: &new_v {dtype: T, shape: "[S, G, E]"}
      k_cache: {<<: *k_cache, mutated: true}
      v_cache: {<<: *v_cache, mutated: true}
      slot_mapping: &slot_mapping {dtype: I, shape: "[S]", values: "distinct(-1, max(P * Z, S))"}
    outputs: {}
  roofline: {flops: "0", bytes: "4 * S * G * (D + E)"}
  workloads:
    - {S: 8192, G: 8, D: 128, E: 128, P: 1024, Z: 16, T: bfloat16, I: int64, label: qwen3-8b-8192}
    - {S: 32, G: 8, D: 128, E: 128, P: 1024, Z: 16, T: bfloat16, I: int64, label: qwen3-8b-32}

PagedKVCacheWriteFP8FwdOp:
  <<: *op
  signature:
    <<: *write
    inputs:
      k: *new_k
      v: *new_v
      k_cache: {<<: *k_codes, mutated: true}
      v_cache: {<<: *v_codes, mutated: true}
      slot_mapping: *slot_mapping
      cache_scales: *cache_scales
  roofline: {flops: "0", bytes: "3 * S * G * (D + E)"}
  workloads:
    - {S: 8192, G: 8, D: 128, E: 128, P: 1024, Z: 16, T: bfloat16, I: int64, label: qwen3-8b-8192}

MLAKVCacheWriteFwdOp:
  <<: *op
  signature: &latent_write
    forall: {S: Dim, C: Dim, R: Dim, P: Dim, Z: Dim, T: *half, I: "DType[int64 | int32]"}
    shape_rules: [C % 8 == 0 and C > 0, R % 8 == 0 and R > 0]
    inputs:
      latent: {dtype: T, shape: "[S, C]"}
      k_rope: {dtype: T, shape: "[S, R]"}
      kv_cache: {dtype: T, shape: "[P, Z, C + R]", mutated: true}
      slot_mapping: *slot_mapping
    outputs: {}
  roofline: {flops: "0", bytes: "4 * S * (C + R)"}
  workloads:
    - {S: 8192, C: 512, R: 64, P: 256, Z: 64, T: bfloat16, I: int64, label: deepseek-v3-8192}
    - {S: 32, C: 512, R: 64, P: 256, Z: 64, T: bfloat16, I: int64, label: deepseek-v3-32}

MLAKVCacheWriteFP8FwdOp:
  <<: *op
  signature:
    <<: *latent_write
    inputs:
      latent: {dtype: T, shape: "[S, C]"}
      k_rope: {dtype: T, shape: "[S, R]"}
      kv_cache: {dtype: float8_e4m3fn, shape: "[P, Z, C + R]", mutated: true}
      slot_mapping: *slot_mapping
      cache_scale: {<<: *cache_scales, shape: "[1]"}
  roofline: {flops: "0", bytes: "3 * S * (C + R)"}
  workloads:
    - {S: 8192, C: 512, R: 64, P: 256, Z: 64, T: bfloat16, I: int64, label: deepseek-v3-8192}

PagedKVCacheGatherFwdOp:
  <<: *op
  signature:
    forall: {B: Dim, N: Dim, H: Shape, D: Dim, P: Dim, Z: Dim, W: Dim, T: *half}
    let:
      # In a workload, sequence b has a share of the rows that grows with b, as far as the table has room.
      lengths: "[min(2 * N * (b + 1) // (B * (B + 1)), W * Z if P > 0 else 0) for b in range(B)]"
    shape_rules: [Z > 0, len(H) <= 1, D % 8 == 0 and D > 0]
    inputs:
      cache: {dtype: T, shape: "[P, Z, *H, D]"}
      block_table:
        <<: *table
        requires: ["at[1] * Z >= cu_seqlens[at[0] + 1] - cu_seqlens[at[0]] or 0 <= entry < P"]
      cu_seqlens:
        dtype: int32
        shape: "[B + 1]"
        values: prefix_sum(lengths)
        requires: ["entry == 0 if at[0] == 0 else 0 <= entry - cu_seqlens[at[0] - 1] <= W * Z", entry <= N]
      out: {dtype: T, shape: "[N, *H, D]", mutated: true}
    outputs: {}
  roofline: {flops: "0", bytes: "4 * N * prod(H) * D"}
  workloads:
    - {B: 8, N: 32768, H: [], D: 576, P: 1024, Z: 64, W: 128, T: bfloat16, label: deepseek-v3-8-of-32768}
    - {B: 64, N: 16384, H: [8], D: 128, P: 2048, Z: 16, W: 32, T: bfloat16, label: qwen3-8b-64-of-16384}

MergeAttentionStatesFwdOp:
  <<: *op
  signature:
    forall: {L: Shape, E: Dim, T: *half}
    splits: [L]
    shape_rules: [E % 8 == 0 and E > 0]
    inputs:
      out_a: &state {dtype: T, shape: "[*L, E]"}
      lse_a: &total {dtype: float32, shape: "[*L]"}
      out_b: *state
      lse_b: *total
    outputs: {out: *state, lse: *total}
  roofline: {flops: "0"}
  workloads:
    - {L: [4096, 32], E: 128, T: bfloat16, label: qwen3-8b-4096}
    - {L: [32, 32], E: 128, T: bfloat16, label: qwen3-8b-32}
