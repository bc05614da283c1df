format: 1

# B rows have S tokens of D channels, and a filter has W taps. With cu_seqlens, one row holds Q sequences.
# A pool has Z slots, each with the last K tokens of a sequence.
_shared:
  op: &op {family: mamba, status: implemented}
  float: &float "DType[float16 | bfloat16 | float32]"
  sizes: &sizes {B: Dim, S: Dim, D: Dim, W: Dim, Q: Dim, T: *float, U: *float, I: &index "DType[int32 | int64]"}
  combos: &combos
    - {T: bfloat16, U: bfloat16}
    - {T: float16, U: float16}
    - {T: float32, U: float32}
    - {T: bfloat16, U: float32}
    - {T: float16, U: float32}
  activation: &activation {type: "Literal['silu'] | None", default: null}
  rules:
    - &taps 2 <= W <= 8
    - &packed not present(cu_seqlens) or (B == 1 and Q > 0)
    - &one_packing not (present(cu_seqlens) and present(seq_idx))
  x: &x {dtype: T, shape: "[B, S, D]"}
  weight: &weight {dtype: U, shape: "[D, W]"}
  bias: &bias {dtype: U, shape: "[D]", optional: true}
  cu_seqlens: &cu_seqlens
    dtype: I
    shape: "[Q + 1]"
    optional: true
    values: "[S * q * (q + 1) // (Q * (Q + 1)) for q in range(Q + 1)]"
    requires:
      - entry == 0 if at[0] == 0 else entry >= cu_seqlens[at[0] - 1]
      - entry <= S
  seq_idx: &seq_idx
    dtype: J
    shape: "[B, S]"
    optional: true
    values: "[-1 if 16 * s >= 15 * S + 16 else 12 * s * s // (S * S) for s in range(S)]"
  roofline: &roofline {flops: "0"}  # They are memory-bound.
  qwen: &qwen {D: 8192, W: 4, Q: 1, activation: silu, T: bfloat16, U: bfloat16, I: int32, J: int32}
  nemotron: &nemotron {<<: *qwen, D: 6144}
  lfm2: &lfm2 {<<: *qwen, D: 2048, W: 3, activation: null}

CausalConv1dFwdOp:
  <<: *op
  signature:
    forall: {<<: *sizes, J: *index}
    dtype_combos: *combos
    splits: [D]
    params: {activation: *activation}
    shape_rules: [*taps, *packed, *one_packing]
    inputs: {x: *x, weight: *weight, bias: *bias, cu_seqlens: *cu_seqlens, seq_idx: *seq_idx}
    outputs: {y: *x}
  backward: {op: CausalConv1dBwdOp, saves: [x, weight, bias, cu_seqlens, seq_idx]}
  roofline: *roofline
  workloads: &training
    - {<<: *qwen, B: 1, S: 8192, label: qwen3.5-9b-1x8192}
    - {<<: *qwen, B: 1, S: 2048, label: qwen3.5-9b-1x2048}
    - {<<: *qwen, B: 1, S: 32768, D: 10240, label: qwen3.5-27b-1x32768}
    - {<<: *qwen, B: 1, S: 8192, Q: 24, some: [cu_seqlens], label: qwen3.5-9b-packed-8192}
    - {<<: *nemotron, B: 8, S: 1024, some: [bias], label: nemotron-3-nano-8x1024}
    - {<<: *lfm2, B: 2, S: 8192, some: [seq_idx], label: lfm2-packed-2x8192}

CausalConv1dBwdOp:
  <<: *op
  signature:
    forall: {<<: *sizes, J: *index}
    dtype_combos: *combos
    splits: [D]
    params: {activation: *activation}
    shape_rules: [*taps, *packed, *one_packing]
    inputs: {grad_y: *x, x: *x, weight: *weight, bias: *bias, cu_seqlens: *cu_seqlens, seq_idx: *seq_idx}
    outputs:
      grad_x: *x
      grad_weight: *weight
      grad_bias: {dtype: U, shape: "[D]", nullable: not present(bias)}
  roofline: *roofline
  workloads: *training

CausalConv1dUpdateFwdOp:
  <<: *op
  signature:
    forall: {<<: *sizes, Z: Dim, K: Dim, J: *index}
    dtype_combos: *combos
    splits: [D]
    params: {activation: *activation}
    let: {sequences: Q if present(cu_seqlens) else B}
    shape_rules: [*taps, *packed, W - 1 <= K <= 16, present(slots) or Z >= sequences]
    inputs:
      x: *x
      weight: *weight
      conv_state: {dtype: T, shape: "[Z, D, K]", mutated: true}
      bias: *bias
      slots: {dtype: J, shape: "[sequences]", optional: true, values: "distinct(-1, max(Z, sequences))"}
      cu_seqlens: *cu_seqlens
      has_initial_state: {dtype: bool, shape: "[sequences]", optional: true}
    outputs: {y: *x}
  roofline: {flops: "0", bytes: "2 * (B * S + sequences * K) * D * itemsize(T) + D * W * itemsize(U)"}
  workloads:
    - {<<: *qwen, B: 256, S: 1, Z: 256, K: 3, some: [slots], label: qwen3.5-9b-decode-256}
    - {<<: *qwen, B: 32, S: 1, Z: 64, K: 3, some: [slots], label: qwen3.5-9b-decode-32}
    - {<<: *qwen, B: 1, S: 1, Z: 1, K: 4, label: qwen3.5-9b-decode-1}
    - {<<: *nemotron, B: 1024, S: 1, Z: 1024, K: 4, some: [bias], label: nemotron-3-nano-decode-1024}
    - {<<: *lfm2, B: 32, S: 1, Z: 32, K: 3, label: lfm2-decode-32}
    - {<<: *qwen, B: 1, S: 8192, Q: 24, Z: 256, K: 3, some: [slots, cu_seqlens, has_initial_state], label: qwen3.5-9b-prefill-8192}
