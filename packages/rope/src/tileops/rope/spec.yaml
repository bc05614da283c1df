format: 1

_shared:
  op: &op {family: rope, status: implemented, roofline: {flops: "0", bytes: moved}}
  float: &float "DType[float16 | bfloat16 | float32]"
  interleaved: &interleaved {type: bool, default: false}
  like_q: &like_q {dtype: T, shape: "[*B, S, H, D]"}
  like_k: &like_k {dtype: T, shape: "[*B, S, G, D]"}
  table: &table {dtype: W, shape: "[P, R]", values: "uniform(-1, 1)"}
  positions: &positions {dtype: I, shape: "[*B, S]", optional: true, values: "randint(0, P)"}
  indices: &indices {B: Shape, S: Dim, H: Dim, G: Dim, D: Dim, P: Dim, R: Dim, T: *float, W: *float, I: "DType[int64 | int32]"}
  rotation: &rotation
    forall: *indices
    params: {interleaved: *interleaved}
    let:
      # Only the rows of the tables that a call can index are read.
      moved: >-
        2 * prod(B) * S * (H + G) * D * itemsize(T)
        + 2 * min(P, S * (prod(B) if present(positions) else 1)) * R * itemsize(W)
    splits: [B, [H, G], {along: S, when: present(positions)}]
    shape_rules: [0 < 2 * R <= D, P > 0, present(positions) or S <= P]
  bf16: &bf16 {T: bfloat16, W: float32}
  qwen: &qwen {<<: *bf16, H: 32, G: 8, D: 128, R: 64, P: 40960}
  served: &served {<<: *qwen, B: [], I: int64, some: [positions]}

RoPEFwdOp:
  <<: *op
  signature:
    <<: *rotation
    inputs: {q: *like_q, k: *like_k, cos: *table, sin: *table, positions: *positions}
    outputs: {rotated_q: *like_q, rotated_k: *like_k}
  backward: {op: RoPEBwdOp, saves: [cos, sin, positions]}
  workloads:
    - {<<: *served, S: 8192, label: qwen3-8b-8192}
    - {<<: *served, S: 1, label: qwen3-8b-1}
    - {<<: *served, S: 32, label: qwen3-8b-32}
    - {<<: *qwen, B: [2], S: 4096, H: 64, label: llama-70b-2x4096}
    - {<<: *served, S: 8192, H: 28, G: 4, label: qwen2-7b-8192}
    - {B: [4], S: 2048, H: 16, G: 16, D: 256, R: 32, P: 2048, interleaved: true, T: float16, W: float32, label: gpt-j-4x2048}

RoPEBwdOp:
  <<: *op
  signature:
    <<: *rotation
    inputs: {grad_rotated_q: *like_q, grad_rotated_k: *like_k, cos: *table, sin: *table, positions: *positions}
    outputs: {grad_q: *like_q, grad_k: *like_k}
  workloads:
    - {<<: *served, S: 8192, label: qwen3-8b-8192}
    - {<<: *qwen, B: [2], S: 4096, H: 64, label: llama-70b-2x4096}

_multimodal:
  signature: &multimodal
    forall: {B: Shape, S: Dim, H: Dim, G: Dim, D: Dim, P: Dim, T: *float, W: *float, I: "DType[int64 | int32]"}
    params:
      sections: {type: "tuple[int, ...]"}
      interleaved_sections: {type: bool, default: false}
      interleaved: *interleaved
    let:
      R: sum(sections)
      moved: 2 * prod(B) * S * (H + G) * D * itemsize(T) + 2 * min(P, prod(B) * S) * R * itemsize(W)
    splits: [B, [H, G], S]
    shape_rules: [len(sections) == 3 and min(sections) >= 0, 0 < 2 * R <= D, P > 0]
  positions: &three_positions {dtype: I, shape: "[3, *B, S]", values: "randint(0, P)"}
  rows: &vision_language
    - {<<: *bf16, B: [], S: 8192, H: 28, G: 4, D: 128, P: 4096, I: int64, sections: [16, 24, 24], label: qwen2.5-vl-7b-8192}
    - {<<: *bf16, B: [2], S: 4096, H: 32, G: 8, D: 128, P: 4096, I: int64, sections: [24, 20, 20], interleaved_sections: true, label: qwen3-vl-8b-2x4096}

MRoPEFwdOp:
  <<: *op
  signature:
    <<: *multimodal
    inputs: {q: *like_q, k: *like_k, cos: *table, sin: *table, positions: *three_positions}
    outputs: {rotated_q: *like_q, rotated_k: *like_k}
  backward: {op: MRoPEBwdOp, saves: [cos, sin, positions]}
  workloads: *vision_language

MRoPEBwdOp:
  <<: *op
  signature:
    <<: *multimodal
    inputs: {grad_rotated_q: *like_q, grad_rotated_k: *like_k, cos: *table, sin: *table, positions: *three_positions}
    outputs: {grad_q: *like_q, grad_k: *like_k}
  workloads: *vision_language

_long:
  signature: &long
    <<: *rotation
    params: {original_length: {type: int}, interleaved: *interleaved}
    splits: [[H, G]]  # The largest position of the whole call chooses the tables.
    shape_rules: [0 < 2 * R <= D, P > 0, present(positions) or S <= P, 0 <= original_length < 2**62]
  table: &two_tables {<<: *table, shape: "[2, P, R]"}
  rows: &phi
    - {<<: *bf16, B: [], S: 8192, H: 32, G: 32, D: 96, R: 48, P: 16384, I: int64, original_length: 4096, some: [positions], label: phi-3.5-mini-8192}
    - {<<: *bf16, B: [2], S: 2048, H: 24, G: 8, D: 128, R: 48, P: 16384, original_length: 4096, label: phi-4-mini-2x2048}

LongRoPEFwdOp:
  <<: *op
  signature:
    <<: *long
    inputs: {q: *like_q, k: *like_k, cos: *two_tables, sin: *two_tables, positions: *positions}
    outputs: {rotated_q: *like_q, rotated_k: *like_k}
  backward: {op: LongRoPEBwdOp, saves: [cos, sin, positions]}
  workloads: *phi

LongRoPEBwdOp:
  <<: *op
  signature:
    <<: *long
    inputs: {grad_rotated_q: *like_q, grad_rotated_k: *like_k, cos: *two_tables, sin: *two_tables, positions: *positions}
    outputs: {grad_q: *like_q, grad_k: *like_k}
  workloads: *phi

FusedQKNormRoPEFwdOp:
  <<: *op
  signature:
    <<: *rotation
    forall: &with_weights {<<: *indices, U: *float}
    params: &with_eps {eps: {type: float, default: 1e-6}, interleaved: *interleaved}
    inputs:
      q: *like_q
      k: *like_k
      q_weight: &weight {dtype: U, shape: "[D]"}
      k_weight: *weight
      cos: *table
      sin: *table
      positions: *positions
    outputs: {rotated_q: *like_q, rotated_k: *like_k}
  backward: {op: FusedQKNormRoPEBwdOp, saves: [q, k, q_weight, k_weight, cos, sin, positions]}
  workloads:
    - {<<: *served, S: 8192, U: bfloat16, label: qwen3-8b-8192}
    - {<<: *served, S: 1, U: bfloat16, label: qwen3-8b-1}
    - {<<: *served, S: 32, U: bfloat16, label: qwen3-8b-32}

FusedQKNormRoPEBwdOp:
  <<: *op
  signature:
    forall: *with_weights
    params: *with_eps
    let:
      moved: >-
        3 * prod(B) * S * (H + G) * D * itemsize(T)
        + 2 * min(P, S * (prod(B) if present(positions) else 1)) * R * itemsize(W)
    shape_rules: [0 < 2 * R <= D, P > 0, present(positions) or S <= P]
    inputs:
      grad_rotated_q: *like_q
      grad_rotated_k: *like_k
      q: *like_q
      k: *like_k
      q_weight: *weight
      k_weight: *weight
      cos: *table
      sin: *table
      positions: *positions
    outputs: {grad_q: *like_q, grad_k: *like_k, grad_q_weight: *weight, grad_k_weight: *weight}
  workloads:
    - {<<: *served, S: 8192, U: bfloat16, label: qwen3-8b-8192}
    - {<<: *qwen, B: [4], S: 2048, H: 16, U: bfloat16, label: qwen3-1.7b-4x2048}

FusedRoPECacheWriteFwdOp:
  <<: *op
  signature:
    forall: {S: Dim, H: Dim, G: Dim, D: Dim, C: Dim, Z: Dim, P: Dim, R: Dim, T: *float, W: *float, I: "DType[int64 | int32]"}
    params:
      eps: {type: float, default: 1e-6}
      interleaved: *interleaved
      unit_offset: {type: bool, default: false, kw_only: true}
      normalize_v: {type: bool, default: false, kw_only: true}
    let:
      moved: 2 * S * (H + 2 * G) * D * itemsize(T) + 2 * min(P, S) * R * itemsize(W)
    splits: [[H, G]]
    shape_rules:
      - 0 < 2 * R <= D
      - P > 0
      - present(q_weight) == present(k_weight)
      - present(q_weight) or not (unit_offset or normalize_v)
    inputs:
      q: &packed_q {dtype: T, shape: "[S, H, D]"}
      k: &packed_k {dtype: T, shape: "[S, G, D]"}
      v: *packed_k
      k_cache: &cache {dtype: T, shape: "[C, Z, G, D]", mutated: true}
      v_cache: *cache
      slot_mapping: {dtype: I, shape: "[S]", values: "distinct(-1, max(C * Z, S))"}
      cos: *table
      sin: *table
      positions: {dtype: I, shape: "[S]", values: "randint(0, P)"}
      q_weight: &norm {dtype: T, shape: "[D]", optional: true}
      k_weight: *norm
    outputs: {rotated_q: *packed_q}
  workloads:
    - &cached {<<: *qwen, S: 4096, C: 64, Z: 128, I: int64, some: [q_weight, k_weight], label: qwen3-8b-4096}
    - {<<: *cached, S: 1, C: 4, label: qwen3-8b-1}
    - {<<: *cached, S: 32, C: 4, some: [], label: llama-8b-32}
    - {<<: *cached, H: 16, D: 256, R: 128, P: 8192, unit_offset: true, label: gemma3-12b-4096}
    - {<<: *cached, S: 1024, C: 16, G: 4, D: 512, R: 256, P: 8192, normalize_v: true, label: gemma4-31b-1024}

AlibiFwdOp:
  <<: *op
  roofline: {flops: "0"}
  signature:
    forall: {S: Dim, I: "DType[int64 | int32]"}
    params: {num_heads: {type: int}, dtype: &result {type: dtype, default: float32}}
    shape_rules: [num_heads > 0, &is_float "dtype in (float16, bfloat16, float32)"]
    inputs: {positions: {dtype: I, shape: "[S]", values: "randint(0, 8192)"}}
    outputs: {bias: {dtype: dtype, shape: "[num_heads, S, S]"}}
  workloads:
    - {S: 2048, I: int64, num_heads: 32, dtype: bfloat16, label: mpt-7b-2048}
    - {S: 512, I: int64, num_heads: 12, label: mosaic-bert-512}

SinusoidalFwdOp:
  <<: *op
  roofline: {flops: "0"}
  signature:
    forall: {B: Shape, S: Dim, I: "DType[int64 | int32]"}
    params: {dim: {type: int}, base: {type: float, default: 10000.0}, dtype: *result}
    shape_rules: [dim > 0, dim % 2 == 0, 1 < base < 1e300, *is_float]
    splits: [B, S]
    inputs: {positions: {dtype: I, shape: "[*B, S]", values: "randint(0, 8192)"}}
    outputs: {table: {dtype: dtype, shape: "[*B, S, dim]"}}
  workloads:
    - {B: [], S: 512, I: int64, dim: 768, label: distilbert-512}
    - {B: [], S: 5000, I: int64, dim: 512, dtype: float16, label: conformer-5000}
