format: 1

_shared:
  op: &op {family: quantization, status: implemented, roofline: {flops: "0"}}
  float: &float "DType[float16 | bfloat16 | float32]"
  half: &half "DType[float16 | bfloat16]"
  granularity: &granularity {type: "Literal['row', 'group', 'block', 'tensor']", default: row}
  row_granularity: &row_granularity {type: "Literal['row', 'group']", default: row}
  whole_groups: &whole_groups "per != 'group' or K % 128 == 0"
  scales: &scales
    Scales:
      params: {per: Str, B: Shape, M: Dim, K: Dim}
      match: per
      cases:
        - {when: row, is: "[*B, M, 1]"}
        - {when: group, is: "[*B, M, K // 128]"}
        - {when: block, is: "[*B, ceil_div(M, 128), ceil_div(K, 128)]"}
        - {when: tensor, is: "[]"}
  x: &x {dtype: T, shape: "[*B, M, K]"}
  scale: &scale {dtype: float32, shape: "Scales[per, B, M, K]"}
  fp8: &fp8 {dtype: float8_e4m3fn, shape: "[*B, M, K]"}
  tokens: &tokens {B: [], M: 8192, K: 7168, T: bfloat16}
  layout: &layout {type: "Literal['gptq', 'awq']"}
  words: &words
    Words:
      params: {layout: Str, J: Dim, W: Dim}
      match: layout
      cases: [{when: gptq, is: "[J, 8 * W]"}, {when: awq, is: "[8 * J, W]"}]
  weight: &weight {dtype: T, shape: "[8 * W, 8 * J]"}
  qweight: &qweight {dtype: int32, shape: "Words[layout, J, W]", values: &bits "randint(-2147483648, 2147483647)"}
  up: &up {W: 1536, J: 512, T: float16}

QuantizeFwdOp:
  <<: *op
  roofline:
    flops: "0"
    # A dynamic per-tensor scale takes a second read of the input.
    bytes: prod(B) * M * K * (1 + itemsize(T) * (2 if per == 'tensor' and not present(fixed_scale) else 1))
  signature:
    types: *scales
    forall: {B: Shape, M: Dim, K: Dim, T: *float}
    params: {per: *granularity, dtype: {type: dtype, default: float8_e4m3fn}}
    shape_rules: ["dtype in (float8_e4m3fn, int8)", K > 0, *whole_groups, "per == 'tensor' or not present(fixed_scale)"]
    splits: [{along: B, when: per != 'tensor'}, {along: M, when: "per in ('row', 'group')"}]
    inputs:
      x: *x
      fixed_scale: {dtype: float32, shape: "[]", optional: true, values: "uniform(0.005, 0.01)"}
    outputs: {q: {dtype: dtype, shape: "[*B, M, K]"}, scale: *scale}
  workloads:
    - {<<: *tokens, per: row, label: fp8-token-8192}
    - {<<: *tokens, per: row, M: 32, label: fp8-token-32}
    - {<<: *tokens, per: group, label: fp8-group-8192}
    - {<<: *tokens, per: group, M: 32, label: fp8-group-32}
    - {<<: *tokens, per: tensor, label: fp8-tensor-8192}
    - {<<: *tokens, per: tensor, M: 32, label: fp8-tensor-32}
    - {<<: *tokens, per: tensor, some: [fixed_scale], label: fp8-fixed-8192}
    - {<<: *tokens, per: block, B: [4], M: 2112, label: fp8-block-4x2112}
    - {<<: *tokens, per: row, dtype: int8, label: int8-token-8192}
    - {<<: *tokens, per: row, dtype: int8, M: 4096, K: 12288, label: int8-channel-4096}
    - {<<: *tokens, per: tensor, dtype: int8, label: int8-tensor-8192}

DequantizeFwdOp:
  <<: *op
  signature:
    types: *scales
    forall: {B: Shape, M: Dim, K: Dim, Q: "DType[float8_e4m3fn | int8]", S: "DType[float32 | bfloat16 | float16]"}
    params: {per: *granularity, dtype: {type: dtype, default: bfloat16}}
    shape_rules: ["dtype in (bfloat16, float16, float32)", *whole_groups]
    splits: [B, {along: M, when: per != 'block'}]
    inputs: {q: {dtype: Q, shape: "[*B, M, K]"}, scale: {<<: *scale, dtype: S}}
    outputs: {x: {<<: *x, dtype: dtype}}
  workloads:
    - &stored {B: [4], M: 2112, K: 7168, Q: float8_e4m3fn, S: float32, per: block, label: fp8-block-4x2112}
    - {<<: *stored, per: group, label: fp8-group-4x2112}
    - {<<: *stored, per: tensor, dtype: float32, label: fp8-tensor-4x2112}
    - {<<: *stored, per: row, Q: int8, dtype: float16, label: int8-channel-4x2112}

FusedAddRMSNormQuantizeFwdOp:
  <<: *op
  signature:
    types: *scales
    forall: {B: Shape, M: Dim, K: Dim, T: *half}
    params: {per: *row_granularity, eps: {type: float, default: 1e-6}}
    shape_rules: [K > 0, *whole_groups, eps >= 0]
    splits: [B, M]
    inputs: {x: *x, weight: {dtype: T, shape: "[K]"}, residual: {<<: *x, optional: true}}
    outputs: {q: *fp8, scale: *scale, summed: {<<: *x, nullable: not present(residual)}}
  workloads:
    - {<<: *tokens, per: group, some: [residual], label: ds-v3-8192}
    - {<<: *tokens, per: row, K: 4096, some: [residual], label: qwen3-8b-8192}
    - {<<: *tokens, per: row, K: 4096, M: 32, some: [residual], label: qwen3-8b-32}

SiLUAndMulQuantizeFwdOp:
  <<: *op
  signature:
    types: *scales
    forall: {B: Shape, M: Dim, K: Dim, T: *half}
    params: {per: *row_granularity}
    shape_rules: [K > 0, *whole_groups]
    splits: [B, M]
    inputs: {x: {dtype: T, shape: "[*B, M, 2 * K]"}}
    outputs: {q: *fp8, scale: *scale}
  workloads:
    - {<<: *tokens, per: group, M: 32768, K: 2048, label: ds-v3-experts-32768}
    - {<<: *tokens, per: row, M: 4096, K: 12288, label: qwen3-8b-4096}
    - {<<: *tokens, per: row, M: 32, K: 12288, label: qwen3-8b-32}

SmoothQuantFwdOp:
  <<: *op
  signature:
    forall: {B: Shape, M: Dim, K: Dim, T: *half}
    shape_rules: [K > 0]
    splits: [B, M]
    inputs:
      x: *x
      smooth: {dtype: float32, shape: "[K]", values: "uniform(0.25, 4)", requires: [entry > 0]}
    outputs: {q: {dtype: int8, shape: "[*B, M, K]"}, scale: {dtype: float32, shape: "[*B, M, 1]"}}
  workloads:
    - {<<: *tokens, K: 4096, label: llama-8b-8192}
    - {<<: *tokens, K: 4096, M: 32, label: llama-8b-32}
    - {<<: *tokens, K: 28672, M: 2048, T: float16, label: opt-30b-fc2-2048}

QuantizeInt4FwdOp:
  <<: *op
  signature:
    types: *words
    forall: {W: Dim, J: Dim, T: *half}
    params: {layout: *layout, group_size: {type: int, default: 128}, scale_dtype: {type: dtype, default: float16}}
    shape_rules: ["group_size in (32, 64, 128)", 8 * J % group_size == 0, "scale_dtype in (float16, bfloat16)"]
    splits: [W]
    inputs: {weight: *weight}
    outputs:
      qweight: {dtype: int32, shape: "Words[layout, J, W]"}
      scales: {dtype: scale_dtype, shape: "[8 * J // group_size, 8 * W]"}
      qzeros: {dtype: int32, shape: "[8 * J // group_size, W]"}
  workloads:
    - {<<: *up, layout: gptq, label: gptq-12288x4096}
    - {<<: *up, layout: awq, label: awq-12288x4096}
    - {<<: *up, layout: gptq, group_size: 32, T: bfloat16, scale_dtype: bfloat16, label: gptq-32-12288x4096}

DequantizeInt4FwdOp:
  <<: *op
  signature:
    types: *words
    forall: {W: Dim, J: Dim, G: Dim, T: *half}
    params: {layout: *layout}
    shape_rules: [G > 0, present(g_idx) or J % G == 0]
    splits: [W]
    inputs:
      qweight: *qweight
      scales: {dtype: T, shape: "[G, 8 * W]"}
      qzeros: {dtype: int32, shape: "[G, W]", values: *bits}
      g_idx: {dtype: int32, shape: "[8 * J]", optional: true, values: "randint(0, G)", requires: [0 <= entry < G]}
    outputs: {weight: *weight}
  workloads:
    - {<<: *up, G: 32, layout: gptq, label: gptq-12288x4096}
    - {<<: *up, G: 32, layout: awq, label: awq-12288x4096}
    - {<<: *up, G: 32, layout: gptq, some: [g_idx], label: gptq-reordered-12288x4096}
