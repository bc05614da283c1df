format: 1

_shared:
  op: &op {family: gemm, status: implemented}
  float: &float "DType[float16 | bfloat16 | float32]"
  forall: &forall {L: Shape, N: Dim, K: Dim, R: Dim, T: *float}
  scale: &scale {type: float, default: 1.0}
  wanted: &wanted {type: bool, default: true, kw_only: true}
  unwanted: &unwanted {type: bool, default: false, kw_only: true}
  x: &x {dtype: T, shape: "[*L, K]"}
  y: &y {dtype: T, shape: "[*L, N]"}
  weight: &weight {dtype: T, shape: "[N, K]"}
  lora_a: &lora_a {dtype: T, shape: "[R, K]"}
  lora_b: &lora_b {dtype: T, shape: "[N, R]"}
  workloads: &workloads
    - {L: [4, 2048], N: 6144, K: 2048, R: 16, scale: 2.0, T: bfloat16, label: qwen3-1.7b-up-rank-16}
    - {L: [1, 512], N: 4096, K: 4096, R: 64, scale: 0.25, T: bfloat16, label: qwen3-8b-out-rank-64}

ScaledLinearFwdOp:
  <<: *op
  signature:
    forall: {L: Shape, N: Dim, K: Dim, T: *float}
    params: {scale: *scale}
    splits: [L, N, {along: K, sums: true}]
    inputs: {x: *x, weight: *weight}
    outputs: {y: *y}
  roofline: {flops: "2 * prod(L) * N * K"}
  workloads:
    - {L: [4, 2048], N: 16, K: 2048, scale: 2.0, T: bfloat16, label: qwen3-1.7b-to-rank-16}

LoRALinearFwdOp:
  <<: *op
  signature:
    forall: *forall
    params: {scale: *scale}
    splits: [L, N]
    inputs:
      x: *x
      weight: *weight
      lora_a: *lora_a
      lora_b: *lora_b
      bias: {dtype: T, shape: "[N]", optional: true}
    outputs: {y: *y}
  backward: {op: LoRALinearBwdOp, saves: [x, weight, lora_a, lora_b]}
  composition:
    - {name: to_rank, op: ScaledLinearFwdOp}
    - {name: from_rank, op: LinearFwdOp}
    - {name: layer, op: LinearFwdOp}
  roofline: {flops: "2 * prod(L) * (N * K + R * (N + K))"}
  workloads: *workloads

LoRALinearBwdOp:
  <<: *op
  signature:
    forall: *forall
    params:
      scale: *scale
      needs_x: *wanted
      needs_weight: *unwanted
      needs_lora_a: *wanted
      needs_lora_b: *wanted
      needs_bias: *unwanted
    inputs: {grad_y: *y, x: *x, weight: *weight, lora_a: *lora_a, lora_b: *lora_b}
    outputs:
      grad_x: {<<: *x, nullable: not needs_x}
      grad_weight: {<<: *weight, nullable: not needs_weight}
      grad_lora_a: {<<: *lora_a, nullable: not needs_lora_a}
      grad_lora_b: {<<: *lora_b, nullable: not needs_lora_b}
      grad_bias: {dtype: T, shape: "[N]", nullable: not needs_bias}
  composition:
    - {name: to_rank, op: ScaledLinearFwdOp}
    - {name: grad_x, op: LinearFwdOp}
    - {name: grad_weights, op: GemmFwdOp}
    - {name: grad_bias, op: GemmFwdOp}
  roofline:
    flops: >-
      2 * prod(L) * (N * K * (needs_x + needs_weight) + R * K * (needs_x + needs_lora_a + needs_lora_b)
      + R * N * (max(needs_x, needs_lora_a) + needs_lora_b))
  workloads: *workloads

LinearSumFwdOp:
  <<: *op
  signature:
    forall: {L: Shape, N: Dim, K0: Dim, K1: Dim, K2: Dim, K3: Dim, T: "DType[float16 | bfloat16]"}
    splits: [L]
    inputs:
      x0: {dtype: T, shape: "[*L, K0]"}
      weight0: {dtype: T, shape: "[N, K0]"}
      x1: {dtype: T, shape: "[*L, K1]"}
      weight1: {dtype: T, shape: "[N, K1]"}
      x2: {dtype: T, shape: "[*L, K2]", optional: true}
      weight2: {dtype: T, shape: "[N, K2]", optional: true}
      x3: {dtype: T, shape: "[*L, K3]", optional: true}
      weight3: {dtype: T, shape: "[N, K3]", optional: true}
      bias: {dtype: T, shape: "[N]", optional: true}
      residual: {<<: *y, optional: true}
    outputs: {y: *y}
    let:
      depths: "(K0, K1, K2 if present(x2) else 8, K3 if present(x3) else 8)"
    shape_rules:
      - present(x2) == present(weight2) and present(x3) == present(weight3)
      - present(x2) or not present(x3)
      - N % 8 == 0
      - all(k > 0 and k % 8 == 0 for k in depths)
  roofline:
    flops: "2 * prod(L) * N * (K0 + K1 + (K2 if present(x2) else 0) + (K3 if present(x3) else 0))"
  workloads:
    - {L: [4, 2048], N: 2048, K0: 6144, K1: 16, K2: 6144, K3: 16, some: [x2, weight2, x3, weight3], T: bfloat16, label: qwen3-1.7b-gate-up-gradient-rank-16}
    - {L: [4, 2048], N: 2048, K0: 2048, K1: 1024, K2: 1024, K3: 8, some: [x2, weight2], T: bfloat16, label: qwen3-1.7b-qkv-gradient}
    - {L: [4, 2048], N: 6144, K0: 2048, K1: 16, K2: 8, K3: 8, T: bfloat16, label: qwen3-1.7b-up-rank-16}
