format: 1

# An example, to be replaced.
LinearAttentionExampleFwdOp:
  family: linear_attention
  status: spec-only
  signature:
    forall: {L: Shape, N: Dim, T: "DType[float16 | bfloat16]"}
    params:
      factor: {type: float, default: 2.0}
    inputs:
      x: {dtype: T, shape: "[*L, N]"}
    outputs:
      y: {dtype: T, shape: "[*L, N]"}
    splits: [L, N]
  roofline: {flops: "prod(L) * N"}
  workloads:
    - {L: [4096], N: 4096, dtype_cases: [{T: bfloat16}], label: prefill}
