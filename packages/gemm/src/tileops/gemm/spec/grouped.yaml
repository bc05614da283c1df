format: 1

_shared:
  op: &op {family: gemm, status: implemented, roofline: {flops: "2 * M * N * K"}}
  grouped: &grouped
    types:
      Weights:
        params: {t: Bool, E: Dim, N: Dim, K: Dim}
        match: t
        cases:
          - {when: true, is: "[E, N, K]"}
          - {when: false, is: "[E, K, N]"}
    forall: {M: Dim, N: Dim, K: Dim, E: Dim, T: "DType[float16 | bfloat16]"}
    shape_rules: [E > 0, K > 0 and K % 8 == 0, N > 0 and N % 8 == 0]
  trans_b: &trans_b {type: bool, default: true}
  wanted: &wanted {type: bool, default: true, kw_only: true}
  x: &x {dtype: T, shape: "[M, K]"}
  y: &y {dtype: T, shape: "[M, N]"}
  weight: &weight {dtype: T, shape: "Weights[trans_b, E, N, K]"}
  offsets: &offsets
    dtype: int32
    shape: "[E]"
    values: "[M * (e + 1) // E - (E - 1 - e) % 3 * M // (8 * E) for e in range(E)]"
    requires: ["(offsets[at[0] - 1] if at[0] else 0) <= entry <= M"]
  bias: &bias {dtype: T, shape: "[E, N]", optional: true}
  panels: &panels {dtype: T, shape: "[M, 64 * S]"}
  oss: &oss {M: 4096, E: 32, N: 2880, T: bfloat16, some: [bias]}
  up: &up {M: 32768, E: 128, N: 1536, K: 2048}
  wide: &wide {M: 8192, E: 32, N: 3072, K: 4096}

GroupedGemmFwdOp:
  <<: *op
  ref_api: torch.nn.functional.grouped_mm
  signature:
    <<: *grouped
    splits: [N]
    params: {trans_b: *trans_b}
    inputs: {x: *x, weight: *weight, offsets: *offsets}
    outputs: {y: *y}
  backward: {op: GroupedGemmBwdOp, saves: [x, weight, offsets]}
  workloads:
    - {<<: *wide, T: bfloat16, label: 32-of-256}
    - {<<: *up, T: bfloat16, label: qwen3-30b-up-4096}
    - {<<: *up, M: 256, T: bfloat16, label: qwen3-30b-up-32}

GroupedGemmBwdOp:
  <<: *op
  signature:
    <<: *grouped
    params: {trans_b: *trans_b, needs_x: *wanted, needs_weight: *wanted}
    inputs: {grad_y: *y, x: *x, weight: *weight, offsets: *offsets}
    outputs:
      grad_x: {<<: *x, nullable: not needs_x}
      grad_weight: {<<: *weight, nullable: not needs_weight}
  composition:
    - {name: grad_x, op: GroupedGemmFwdOp}
    - {name: grad_weight, op: GroupedWeightBwdOp}
  roofline: {flops: "2 * M * N * K * (needs_x + needs_weight)"}
  workloads:
    - {<<: *up, N: 2048, K: 768, T: bfloat16, label: qwen3-30b-down-4096}

GroupedWeightBwdOp:
  <<: *op
  signature:
    <<: *grouped
    inputs: {grad_y: *y, x: *x, offsets: *offsets}
    outputs:
      grad_weight: {dtype: T, shape: "[E, N, K]"}
  workloads:
    - {<<: *up, N: 2048, K: 768, T: bfloat16, label: qwen3-30b-down-4096}

GroupedLinearFwdOp:
  <<: *op
  signature:
    <<: *grouped
    splits: [N]
    params: {trans_b: *trans_b}
    inputs: {x: *x, weight: *weight, offsets: *offsets, bias: *bias}
    outputs: {y: *y}
  workloads:
    - {<<: *oss, K: 2880, trans_b: false, label: gpt-oss-down-1024}

GroupedGemmFP8FwdOp:
  <<: *op
  signature:
    forall: {M: Dim, N: Dim, K: Dim, E: Dim}
    params:
      dtype: {type: dtype, default: bfloat16}
      per: {type: "Literal['block', 'row']", default: block, kw_only: true}
    let: {S: "K // 128 if per == 'block' else 1"}
    shape_rules:
      - dtype in (bfloat16, float16)
      - E > 0
      - 0 < K < 2**29 and K % 16 == 0
      - per != 'block' or K % 128 == 0
      - N % 8 == 0
    inputs:
      x: {dtype: float8_e4m3fn, shape: "[M, K]"}
      weight: {dtype: float8_e4m3fn, shape: "[E, N, K]"}
      offsets: *offsets
      x_scale: &scales {dtype: float32, shape: "[M, S]", values: "uniform(0.01, 0.1)", requires: [abs(entry) < 1e38]}
      weight_scale: {<<: *scales, shape: "[E, ceil_div(N, 128) if per == 'block' else N, S]"}
      bias: {<<: *bias, dtype: dtype}
    outputs:
      y: {dtype: dtype, shape: "[M, N]"}
  workloads:
    - {<<: *wide, label: 32-of-256}
    - {<<: *up, M: 256, label: qwen3-30b-up-32}
    - {<<: *up, M: 256, per: row, label: qwen3-30b-up-32-by-row}

GroupedGatedLinearFP8FwdOp:
  <<: *op
  signature:
    forall: {M: Dim, E: Dim, S: Dim, G: Dim}  # A row has S groups of 128 inputs, and G of outputs.
    params:
      activation: {type: "Literal['silu', 'gelu', 'gelu_tanh']", default: silu}
    shape_rules: [E > 0, 0 < S < 2**22]
    inputs:
      x: {dtype: float8_e4m3fn, shape: "[M, 128 * S]"}
      weight: {dtype: float8_e4m3fn, shape: "[E, 256 * G, 128 * S]"}
      offsets: *offsets
      x_scale: {<<: *scales, values: "uniform(0.1, 1)"}
      weight_scale: {<<: *scales, shape: "[E, 2 * G, S]", values: "uniform(0.1, 0.3)"}
    outputs:
      y: {dtype: float8_e4m3fn, shape: "[M, 128 * G]"}
      y_scale: {dtype: float32, shape: "[M, G]"}
  roofline: {flops: "2 * M * 256 * G * 128 * S"}
  workloads:
    - {M: 32768, E: 128, S: 16, G: 6, label: qwen3-30b-4096}
    - {M: 8192, E: 32, S: 56, G: 16, label: ds-v3-32-of-256}

GroupedGemmW4A16FwdOp:
  <<: *op
  signature:
    forall: {M: Dim, N: Dim, S: Dim, G: Dim, E: Dim, T: "DType[float16 | bfloat16]"}
    shape_rules:
      - E > 0
      - N % 8 == 0
      - S > 0 and G > 0 and (G == 1 or S % (4 * G) == 0 or 2 * S in (G, 2 * G, 4 * G))
    inputs:
      x: *panels
      packed: {dtype: int32, shape: "[E, ceil_div(N, 64), S, 512]", values: "randint(-2147483648, 2147483647)"}
      offsets: *offsets
      factors:
        dtype: T
        shape: "[E, G, N, 2]"
        values: "randint(0, 17)"
        requires: ["at[3] == 0 or entry % 1 == 0 and 0 <= entry <= 16"]
      bias: *bias
    outputs: {y: *y}
  roofline: {flops: "128 * M * N * S"}
  workloads:
    - &int4 {M: 8192, E: 32, N: 1536, S: 32, G: 16, T: bfloat16, label: qwen3-30b-up-32-experts-8192}
    - {<<: *int4, M: 64, label: qwen3-30b-up-32-experts-64}

GroupedGemmMXFP4FwdOp:
  <<: *op
  signature:
    forall: {M: Dim, N: Dim, S: Dim, E: Dim, T: "DType[float16 | bfloat16]"}
    shape_rules: [E > 0, S > 0, N % 8 == 0]
    splits: [N]
    inputs:
      x: *panels
      blocks: {dtype: uint8, shape: "[E, N, 2 * S, 16]", values: "randint(0, 256)"}
      offsets: *offsets
      scales: {dtype: uint8, shape: "[E, N, 2 * S]", values: "randint(118, 124)", requires: [entry <= 192]}
      bias: *bias
    outputs: {y: *y}
  roofline: {flops: "128 * M * N * S"}
  workloads:
    - {<<: *oss, S: 45, label: gpt-oss-down-1024}
    - {<<: *oss, S: 45, M: 128, label: gpt-oss-down-32}
