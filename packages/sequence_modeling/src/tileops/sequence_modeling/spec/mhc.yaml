format: 1

# Each of the tokens L has N residual streams of C channels. U is the dtype of the parameters.
_shared:
  op: &op {family: sequence_modeling, status: implemented}
  sizes: &sizes {L: Shape, N: Dim, C: Dim, T: &float "DType[float16 | bfloat16 | float32]"}
  rules:
    - &few_streams 2 <= N <= 4
    - &whole_vectors C > 0 and C % 8 == 0
  streams: &streams {dtype: T, shape: "[*L, N, C]"}
  layer: &layer {dtype: T, shape: "[*L, C]"}
  post: &post {dtype: float32, shape: "[*L, N]"}
  mix: &mix {dtype: float32, shape: "[*L, N, N]"}
  weight: &weight {dtype: U, shape: "[N * (N + 2), N * C]"}
  scale: &scale {dtype: U, shape: "[3]"}
  base: &base {dtype: U, shape: "[N * (N + 2)]"}
  pre: &pre
    forall: {<<: *sizes, U: *float}
    dtype_combos:
      - {T: bfloat16, U: float32}
      - {T: float16, U: float32}
      - {T: float32, U: float32}
      - {T: bfloat16, U: bfloat16}
      - {T: float16, U: float16}
    params:
      sinkhorn_iters: {type: int, default: 20}
      eps: {type: float, default: 1e-6}
      norm_eps: {type: float, default: 1e-6}
    shape_rules: [*few_streams, *whole_vectors, 1 <= sinkhorn_iters <= 64, eps >= 0, norm_eps >= 0]
  # At this scale the projections have a variance of 1. Standard normal weights would saturate every sigmoid.
  small_weight: &small_weight {<<: *weight, values: "uniform(-(3 / (N * C)) ** 0.5, (3 / (N * C)) ** 0.5)"}
  v4: &v4 {N: 4, C: 4096, T: bfloat16}
  v4_pre: &v4_pre {<<: *v4, U: float32}
  glm_pre: &glm_pre {<<: *v4, U: bfloat16, norm_eps: 1e-5}

MHCPreFwdOp:
  <<: *op
  signature:
    <<: *pre
    splits: [L]
    inputs: {streams: *streams, weight: *small_weight, scale: *scale, base: *base}
    outputs: {post: *post, mix: *mix, layer_input: *layer}
  backward: {op: MHCPreBwdOp, saves: [streams, weight, scale, base]}
  roofline: {flops: "2 * prod(L) * N * C * N * (N + 2)"}
  workloads:
    - {<<: *v4_pre, L: [1, 8192], label: deepseek-v4-flash-8192}
    - {<<: *v4_pre, L: [1, 1024], label: deepseek-v4-flash-1024}
    - {<<: *v4_pre, L: [64, 1], label: deepseek-v4-flash-decode-64}
    - {<<: *v4_pre, L: [1, 1], label: deepseek-v4-flash-decode-1}
    - {<<: *glm_pre, L: [2, 2048], label: glm-5.3-flash-2x2048}

MHCPreBwdOp:
  <<: *op
  signature:
    <<: *pre
    splits: [{along: L, sums: true}]
    inputs:
      grad_post: *post
      grad_mix: *mix
      grad_layer_input: *layer
      streams: *streams
      weight: *small_weight
      scale: *scale
      base: *base
    outputs: {grad_streams: *streams, grad_weight: *weight, grad_scale: *scale, grad_base: *base}
  roofline: {flops: "4 * prod(L) * N * C * N * (N + 2)"}
  workloads:
    - {<<: *v4_pre, L: [1, 8192], label: deepseek-v4-flash-8192}
    - {<<: *v4_pre, L: [1, 1024], label: deepseek-v4-flash-1024}
    - {<<: *glm_pre, L: [2, 2048], label: glm-5.3-flash-2x2048}

MHCPostFwdOp:
  <<: *op
  signature:
    forall: *sizes
    splits: [L]
    shape_rules: [*few_streams, *whole_vectors]
    inputs: {layer_output: *layer, streams: *streams, post: *post, mix: *mix}
    outputs: {new_streams: *streams}
  backward: {op: MHCPostBwdOp, saves: [layer_output, streams, post, mix]}
  roofline: {flops: "2 * prod(L) * N * C * (N + 1)"}
  workloads:
    - {<<: *v4, L: [1, 8192], label: deepseek-v4-flash-8192}
    - {<<: *v4, L: [1, 1024], label: deepseek-v4-flash-1024}
    - {<<: *v4, L: [64, 1], label: deepseek-v4-flash-decode-64}
    - {<<: *v4, L: [1, 1], label: deepseek-v4-flash-decode-1}

MHCPostBwdOp:
  <<: *op
  signature:
    forall: *sizes
    splits: [L]
    shape_rules: [*few_streams, *whole_vectors]
    inputs: {grad_new_streams: *streams, layer_output: *layer, streams: *streams, post: *post, mix: *mix}
    outputs: {grad_layer_output: *layer, grad_streams: *streams, grad_post: *post, grad_mix: *mix}
  roofline: {flops: "4 * prod(L) * N * C * (N + 1)"}
  workloads:
    - {<<: *v4, L: [1, 8192], label: deepseek-v4-flash-8192}
    - {<<: *v4, L: [1, 1024], label: deepseek-v4-flash-1024}
