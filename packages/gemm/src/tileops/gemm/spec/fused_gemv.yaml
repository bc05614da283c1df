format: 1

# N, N2 and N3 count tiles of 16 outputs, and S steps along K.
_shared:
  op: &op {family: gemm, status: implemented, roofline: {flops: "32 * tiles * K"}}
  half: &half "DType[float16 | bfloat16]"
  params: &params
    activation: &activation {type: "Literal['silu', 'gelu', 'gelu_tanh'] | None", default: null}
    eps: &eps {type: float, default: 1e-6}
    unit_offset: &unit_offset {type: bool, default: false}
  tiles: &tiles "N + (N2 if present(weight2) else 0) + (N3 if present(weight3) else 0)"
  width: &width "16 * tiles if activation == null else 8 * tiles"
  sizes: &sizes "0 < K <= 32768 and N > 0 and eps >= 0"
  halves: &halves "activation == null or tiles % 2 == 0"
  x: &x {dtype: T, shape: "[1, K]"}
  bias: &bias {dtype: T, shape: "[16 * N]", optional: true}
  bias2: &bias2 {dtype: T, shape: "[16 * N2]", optional: true}
  bias3: &bias3 {dtype: T, shape: "[16 * N3]", optional: true}
  norm_weight: &norm_weight {dtype: T, shape: "[K]", optional: true}
  x_residual: &x_residual {<<: *x, optional: true}
  residual: &residual {dtype: T, shape: "[1, width]", optional: true}
  outputs: &outputs
    y: {dtype: T, shape: "[1, width]"}
    summed: {<<: *x, nullable: not present(x_residual)}
  packed: &packed {dtype: int32, values: "randint(-2147483648, 2147483647)"}
  factors: &factors
    dtype: T
    values: "randint(0, 17)"
    requires: ["at[2] == 0 or entry % 1 == 0 and 0 <= entry <= 16"]
  qwen: &qwen {K: 4096, T: bfloat16}

FusedGemvFwdOp:
  <<: *op
  signature:
    forall: {N: Dim, N2: Dim, N3: Dim, K: Dim, T: *half}
    params: *params
    let: {tiles: *tiles, width: *width}
    shape_rules:
      - *sizes
      - K % 64 == 0
      - *halves
      - present(weight2) or not present(weight3)
      - present(bias2) == (present(bias) and present(weight2))
      - present(bias3) == (present(bias) and present(weight3))
    inputs:
      x: *x
      weight: {dtype: T, shape: "[16 * N, K]"}
      bias: *bias
      norm_weight: *norm_weight
      x_residual: *x_residual
      residual: *residual
      weight2: {dtype: T, shape: "[16 * N2, K]", optional: true}
      bias2: *bias2
      weight3: {dtype: T, shape: "[16 * N3, K]", optional: true}
      bias3: *bias3
    outputs: *outputs
  workloads:
    - {<<: *qwen, N: 256, N2: 64, N3: 64, some: [norm_weight, weight2, weight3], label: qwen3-8b-qkv}
    - {<<: *qwen, N: 768, N2: 768, activation: silu, some: [norm_weight, weight2], label: qwen3-8b-gate-up}
    - {<<: *qwen, N: 256, K: 12288, some: [residual], label: qwen3-8b-down}

FusedGemvFP8FwdOp:
  <<: *op
  signature:
    types:
      Scales:
        params: {per: Str, N: Dim, K: Dim}
        match: per
        cases: [{when: row, is: "[16 * N, 1]"}, {when: block, is: "[ceil_div(N, 8), K // 128]"}]
    forall: {N: Dim, K: Dim, T: *half}
    params:
      activation: *activation
      eps: *eps
      unit_offset: *unit_offset
      per: {type: "Literal['row', 'block']", default: row}
    let: {tiles: N, width: *width}
    shape_rules: [*sizes, K % 128 == 0, *halves]
    inputs:
      x: *x
      weight: {dtype: float8_e4m3fn, shape: "[16 * N, K]"}
      weight_scale:
        {dtype: float32, shape: "Scales[per, N, K]", values: "uniform(0.01, 0.1)", requires: [abs(entry) < 1e38]}
      bias: *bias
      norm_weight: *norm_weight
      x_residual: *x_residual
      residual: *residual
    outputs: *outputs
  workloads:
    - {<<: *qwen, N: 384, some: [norm_weight], label: qwen3-8b-qkv-row}
    - {<<: *qwen, N: 1536, activation: silu, some: [norm_weight], label: qwen3-8b-gate-up-row}
    - {<<: *qwen, N: 256, K: 12288, some: [residual], label: qwen3-8b-down-row}
    - {<<: *qwen, N: 1536, per: block, activation: silu, some: [norm_weight], label: qwen3-8b-gate-up-block}
    - {<<: *qwen, N: 256, K: 12288, per: block, some: [residual], label: qwen3-8b-down-block}

FusedGemvW4A16FwdOp:
  <<: *op
  signature:
    forall: {N: Dim, N2: Dim, N3: Dim, S: Dim, G: Dim, T: *half}
    params: *params
    let:
      K: 128 * S
      tiles: "N + (N2 if present(packed2) else 0) + (N3 if present(packed3) else 0)"
      width: *width
    shape_rules:
      - *sizes
      - G > 0 and (S % G == 0 or G in (2 * S, 4 * S))
      - *halves
      - present(packed2) or not present(packed3)
      - present(factors2) == present(packed2) and present(factors3) == present(packed3)
      - present(bias2) == (present(bias) and present(packed2))
      - present(bias3) == (present(bias) and present(packed3))
    inputs:
      x: {dtype: T, shape: "[1, 128 * S]"}
      packed: {<<: *packed, shape: "[ceil_div(N, 4), 2 * S, 512]"}
      factors: {<<: *factors, shape: "[G, 16 * N, 2]"}
      bias: *bias
      norm_weight: *norm_weight
      x_residual: *x_residual
      residual: *residual
      packed2: {<<: *packed, shape: "[ceil_div(N2, 4), 2 * S, 512]", optional: true}
      factors2: {<<: *factors, shape: "[G, 16 * N2, 2]", optional: true}
      bias2: *bias2
      packed3: {<<: *packed, shape: "[ceil_div(N3, 4), 2 * S, 512]", optional: true}
      factors3: {<<: *factors, shape: "[G, 16 * N3, 2]", optional: true}
      bias3: *bias3
    outputs: *outputs
  workloads:
    - S: 32
      G: 32
      N: 256
      N2: 64
      N3: 64
      T: bfloat16
      some: [norm_weight, packed2, factors2, packed3, factors3]
      label: qwen3-8b-qkv
    - S: 32
      G: 32
      N: 768
      N2: 768
      T: bfloat16
      activation: silu
      some: [norm_weight, packed2, factors2]
      label: qwen3-8b-gate-up
    - {S: 96, G: 96, N: 256, T: bfloat16, some: [residual], label: qwen3-8b-down}
