format: 1

# B sequences have S tokens, each with N residual streams of C channels. A filter has W taps, and a token's
# n-gram embeddings have E channels in all.
_shared:
  op: &op {family: sequence_modeling, status: implemented}
  sizes: &sizes {B: Dim, S: Dim, N: Dim, C: Dim, W: Dim, T: "DType[float16 | bfloat16 | float32]"}
  params: &params
    dilation: {type: int, default: 3}
    eps: {type: float, default: 1e-6}
    signed_sqrt: {type: bool, default: true}
    unit_offset: {type: bool, default: true}
  rules:
    - &few_streams 1 <= N <= 8
    - &whole_vectors C > 0 and C % 8 == 0
    - &taps 2 <= W <= 4
    - &dilation 1 <= dilation <= 6
    - &eps eps > 0
  all_rules: &rules [*few_streams, *whole_vectors, *taps, *dilation, *eps]
  streams: &streams {dtype: T, shape: "[B, S, N, C]"}
  value: &value {dtype: T, shape: "[B, S, C]"}
  norm: &norm {dtype: T, shape: "[N, C]"}
  filter: &filter {dtype: T, shape: "[N, C, W]"}
  state: &state {dtype: T, shape: "[B, N, C, (W - 1) * dilation]", mutated: true}
  mask: &mask {dtype: bool, shape: "[B, S]", optional: true}
  roofline: &roofline {flops: "0"}  # They are memory-bound.
  qwen: &qwen {N: 4, C: 2048, W: 4, T: bfloat16}
  plain: &plain {N: 1, C: 4096, W: 4, dilation: 1, signed_sqrt: false, unit_offset: false, T: bfloat16}

EngramGateConvFwdOp:
  <<: *op
  signature:
    forall: *sizes
    splits: [B]
    params: *params
    shape_rules: *rules
    inputs:
      streams: *streams
      key: *streams
      value: *value
      query_norm: *norm
      key_norm: *norm
      conv_norm: *norm
      conv_weight: *filter
      mask: *mask
    outputs: {y: *streams}
  backward:
    op: EngramGateConvBwdOp
    saves: [streams, key, value, query_norm, key_norm, conv_norm, conv_weight, mask]
  roofline: *roofline
  workloads: &training
    - {<<: *qwen, B: 1, S: 8192, label: qwen4-exp-1x8192}
    - {<<: *qwen, B: 1, S: 1024, label: qwen4-exp-1x1024}
    - {<<: *qwen, B: 8, S: 512, some: [mask], label: qwen4-exp-padded-8x512}
    - {<<: *plain, B: 2, S: 4096, label: one-stream-2x4096}

EngramGateConvBwdOp:
  <<: *op
  signature:
    forall: *sizes
    splits: [{along: B, sums: true}]
    params: *params
    shape_rules: *rules
    inputs:
      grad_y: *streams
      streams: *streams
      key: *streams
      value: *value
      query_norm: *norm
      key_norm: *norm
      conv_norm: *norm
      conv_weight: *filter
      mask: *mask
    outputs:
      grad_streams: *streams
      grad_key: *streams
      grad_value: *value
      grad_query_norm: *norm
      grad_key_norm: *norm
      grad_conv_norm: *norm
      grad_conv_weight: *filter
  roofline: *roofline
  workloads: *training

EngramGateConvUpdateFwdOp:
  <<: *op
  signature:
    forall: *sizes
    splits: [B]
    params: *params
    shape_rules: *rules
    inputs:
      streams: *streams
      key: *streams
      value: *value
      query_norm: *norm
      key_norm: *norm
      conv_norm: *norm
      conv_weight: *filter
      conv_state: *state
      mask: *mask
    outputs: {y: *streams}
  roofline: *roofline
  workloads:
    - {<<: *qwen, B: 256, S: 1, label: qwen4-exp-decode-256}
    - {<<: *qwen, B: 1, S: 1, label: qwen4-exp-decode-1}
    - {<<: *qwen, B: 1, S: 8192, label: qwen4-exp-prefill-8192}

EngramDecodeFwdOp:
  <<: *op
  signature:
    forall: {<<: *sizes, E: Dim}
    splits: [B]
    params: *params
    shape_rules: *rules
    inputs:
      streams: *streams
      embeddings: {dtype: T, shape: "[B, S, E]"}
      key_weight: {dtype: T, shape: "[N * C, E]", values: &projection "uniform(-(3 / max(E, 1)) ** 0.5, (3 / max(E, 1)) ** 0.5)"}
      value_weight: {dtype: T, shape: "[C, E]", values: *projection}
      query_norm: *norm
      key_norm: *norm
      conv_norm: *norm
      conv_weight: *filter
      conv_state: *state
      mask: *mask
    outputs: {y: *streams}
  composition:
    - {name: key, op: GemmFwdOp}
    - {name: value, op: GemmFwdOp}
    - {name: gate_conv, op: EngramGateConvUpdateFwdOp}
  roofline: {flops: "2 * B * S * E * (N + 1) * C"}
  workloads:
    - {<<: *qwen, B: 32, S: 1, E: 2048, label: qwen4-exp-decode-32}
    - {<<: *qwen, B: 1, S: 1, E: 2048, label: qwen4-exp-decode-1}
    - {<<: *qwen, B: 256, S: 1, E: 2048, label: qwen4-exp-decode-256}
