format: 1

_shared:
  op: &op {family: gemm, status: implemented}
  forall: &forall {L: Shape, V: Dim, K: Dim, T: "DType[float16 | bfloat16]", I: "DType[int64 | int32]"}
  wanted: &wanted {type: bool, default: true, kw_only: true}
  zero: &zero {type: float, default: 0.0, kw_only: true}
  params: &params
    ignore_index: {type: int, default: -100, kw_only: true}
    softcap: {type: float | None, default: null, kw_only: true}
  temperature: &temperature {type: float, default: 1.0, kw_only: true}
  rules:
    - &sizes V > 0 and K > 0
    - &ignored abs(ignore_index) < 2**63
    - &capped not present(softcap) or 0 < softcap < 1e30
    - &tempered 0 < temperature < 1e30
  x: &x {dtype: T, shape: "[*L, K]"}
  weight: &weight {dtype: T, shape: "[V, K]"}
  head: &head {<<: *weight, values: "uniform(-0.05, 0.05)"}
  labels: &labels {dtype: I, shape: "[*L]", values: "randint(0, V)"}
  inputs: &inputs {x: *x, weight: *head, labels: *labels}
  per_token: &per_token {dtype: float32, shape: "[*L]"}
  scalar: &scalar {dtype: float32, shape: "[]"}
  grad_x: &grad_x {<<: *x, nullable: not needs_x}
  grad_weight: &grad_weight {<<: *weight, nullable: not needs_weight}
  three_gemms: &three_gemms {flops: "2 * prod(L) * V * K * (1 + needs_x + needs_weight)"}
  qwen: &qwen {L: [2, 512], V: 151936, K: 2048, T: bfloat16, I: int64, label: qwen3-1.7b-1024}
  gemma: &gemma {L: [512], V: 256000, K: 2304, softcap: 30.0, ignore_index: 0, T: bfloat16, I: int64, label: gemma2-2b-512}

# In float16, a gradient that is summed before any loss scaling would overflow or vanish.
LinearCrossEntropyFwdOp:
  <<: *op
  signature:
    forall: {<<: *forall, T: "DType[bfloat16]"}
    params:
      <<: *params
      label_smoothing: *zero
      z_loss: *zero
      chunk_size: {type: int | None, default: null, kw_only: true}
      needs_x: *wanted
      needs_weight: *wanted
    inputs: *inputs
    outputs: {total: *scalar, count: *scalar, grad_x: *grad_x, grad_weight: *grad_weight}
    shape_rules:
      [*sizes, *ignored, *capped, 0 <= label_smoothing <= 1, z_loss >= 0, not present(chunk_size) or 0 < chunk_size < 2**24]
  roofline: *three_gemms
  workloads:
    - *qwen
    - {<<: *gemma, label_smoothing: 0.1, z_loss: 1e-4}

LinearCrossEntropyBwdOp:
  <<: *op
  signature:
    forall: {L: Shape, K: Dim, T: "DType[bfloat16]"}
    inputs: {grad_total: *scalar, grad: {<<: *x, mutated: true}}
    outputs: {}
  roofline: {flops: "prod(L) * K"}
  workloads:
    - {L: [151936], K: 2048, T: bfloat16, label: qwen3-1.7b}

LinearLogProbsFwdOp:
  <<: *op
  signature:
    forall: *forall
    params: {<<: *params, temperature: *temperature}
    splits: [L]
    inputs: *inputs
    outputs: {log_probs: *per_token, entropy: *per_token}
    shape_rules: [*sizes, *ignored, *capped, *tempered]
  backward: {op: LinearLogProbsBwdOp, saves: [x, weight, labels]}
  roofline: {flops: "2 * prod(L) * V * K"}
  workloads: &log_probs
    - *qwen
    - {<<: *gemma, temperature: 0.7}

LinearLogProbsBwdOp:
  <<: *op
  signature:
    forall: *forall
    params: {<<: *params, temperature: *temperature, needs_x: *wanted, needs_weight: *wanted}
    inputs: {grad_log_probs: *per_token, grad_entropy: *per_token, x: *x, weight: *head, labels: *labels}
    outputs: {grad_x: *grad_x, grad_weight: *grad_weight}
    shape_rules: [*sizes, *ignored, *capped, *tempered, needs_x or needs_weight]
  roofline: *three_gemms
  workloads: *log_probs
