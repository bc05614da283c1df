format: 1

# M tokens of width H, each with K experts. The router knows N experts, and a rank holds E of inner width I.
# F is 2 where gate_up has both, and 1 without a gate. With 4-bit weights, H and I are P and Q times 64, and in MoEGemvFP8FwdOp times 128.
_shared:
  op: &op {family: moe, status: implemented}
  float: &float "DType[bfloat16 | float16 | float32]"
  half: &half "DType[bfloat16 | float16]"
  stored: &stored "DType[bfloat16 | float16 | float8_e4m3fn]"
  routing: &routing
    top_k: {type: int}
    scoring: &scoring {type: "Literal['softmax', 'sigmoid', 'sqrtsoftplus']", default: softmax, kw_only: true}
    renormalize: &on {type: bool, default: true, kw_only: true}
    scale: &scale {type: float, default: 1.0, kw_only: true}
    groups: {type: int, default: 1, kw_only: true}
    top_groups: {type: int, default: 1, kw_only: true}
  first: &first {type: int, default: 0, kw_only: true}
  experts: &experts
    first_expert: *first
    activation: &activation
      {type: "Literal['silu', 'gelu', 'gelu_tanh', 'relu2', 'clamped_swiglu', 'clamped_silu']", default: silu, kw_only: true}
    weights_on_input: &off {type: bool, default: false, kw_only: true}
  stored_experts: &stored_experts
    <<: *experts
    transposed: *off
    per: {type: "Literal['block', 'row']", default: block, kw_only: true}
  projections: &projections {F: "1 if activation == 'relu2' else 2"}
  panels: &panels {<<: *projections, H: 64 * P, I: 64 * Q}
  matrices: &matrices
    Matrices:
      params: {t: Bool, E: Dim, N: Dim, K: Dim}
      match: t
      cases: [{when: false, is: "[E, N, K]"}, {when: true, is: "[E, K, N]"}]
    Scales:
      params: {per: Str, E: Dim, N: Dim, K: Dim}
      match: per
      cases: [{when: block, is: "[E, N // 128, K // 128]"}, {when: row, is: "[E, N, 1]"}]
  rules:
    - &routed N <= 1024
    - &chosen 0 < top_k <= 32
    - &kept 0 < top_groups <= groups <= 32
    - &grouped groups == 1 or (N % groups == 0 and N >= 2 * groups)
    - &enough top_k <= N // groups * top_groups
    - &paired 0 < K <= 32
    - &numbered 0 <= first_expert <= 1000000000
    - &held 0 < E <= 1024
    - &sized H > 0 and I > 0 and H % 8 == 0 and I % 8 == 0
    - &blocks W != float8_e4m3fn or per == 'row' or (H % 128 == 0 and I % 128 == 0)
    - &channels W != float8_e4m3fn or (H % 16 == 0 and I % 16 == 0)
    - &untransposed W != float8_e4m3fn or not transposed
    - &unbiased not (weights_on_input and (present(gate_up_bias) or present(down_bias)))
    - &shared present(shared_gate_up) == present(shared_down)
    - &shared_size not present(shared_down) or (S > 0 and S % 8 == 0)
    - &scaled present(gate_up_scale) == present(down_scale) == (W == float8_e4m3fn)
  combos: &combos
    - {T: bfloat16, W: bfloat16}
    - {T: float16, W: float16}
    - {T: bfloat16, W: float8_e4m3fn}
    - {T: float16, W: float8_e4m3fn}
  x: &x {dtype: T, shape: "[M, H]"}
  x_in_panels: &x_in_panels {dtype: T, shape: "[M, 64 * P]"}
  ids: &ids {dtype: int32, shape: "[M, K]", values: "randint(0, first_expert + E)"}
  logits: &logits {dtype: L, shape: "[M, N]"}
  bias: &bias {dtype: float32, shape: "[N]", optional: true, values: "uniform(-0.02, 0.02)"}
  weights: &weights {dtype: float32, shape: "[M, K]", values: "uniform(0, 1)"}
  gate_up: &gate_up
    dtype: W
    shape: "Matrices[transposed, E, F * I, H]"
    values: &small uniform(-448, 448) if W == float8_e4m3fn else uniform(-0.05, 0.05)
  down: &down {dtype: W, shape: "Matrices[transposed, E, H, I]", values: *small}
  gate_up_scale: &gate_up_scale
    dtype: float32
    shape: "Scales[per, E, F * I, H]"
    optional: true
    values: uniform(0.00005, 0.00015)
  down_scale: &down_scale {<<: *gate_up_scale, shape: "Scales[per, E, H, I]"}
  gate_up_bias: &gate_up_bias {dtype: T, shape: "[E, F * I]", optional: true}
  down_bias: &down_bias {dtype: T, shape: "[E, H]", optional: true}
  residual: &residual {<<: *x, optional: true}
  shared_gate_up: &shared_gate_up {dtype: T, shape: "[F * S, H]", optional: true, values: "uniform(-0.05, 0.05)"}
  shared_down: &shared_down {<<: *shared_gate_up, shape: "[H, S]"}
  deepseek: &deepseek {N: 256, top_k: 8, scoring: sigmoid, scale: 2.5, groups: 8, top_groups: 4, L: float32}
  qwen: &qwen {H: 2048, I: 768, E: 16, T: bfloat16, W: bfloat16}

FusedTopKFwdOp:
  <<: *op
  signature:
    forall: {M: Dim, N: Dim, L: *float}
    params: *routing
    shape_rules: [*routed, *chosen, *kept, *grouped, *enough]
    splits: [M]
    inputs: {logits: *logits, bias: *bias}
    outputs: {weights: {dtype: float32, shape: "[M, top_k]"}, ids: {dtype: int32, shape: "[M, top_k]"}}
  backward: {op: FusedTopKBwdOp, saves: [logits, ids]}
  roofline: {flops: "0"}
  workloads:
    - {M: 4096, N: 128, top_k: 8, L: bfloat16, label: qwen3-4096}
    - {M: 32, N: 128, top_k: 8, L: bfloat16, label: qwen3-32}
    - {<<: *deepseek, M: 4096, some: [bias], label: ds-v3-4096}
    - {<<: *deepseek, M: 32, some: [bias], label: ds-v3-32}

FusedTopKBwdOp:
  <<: *op
  signature:
    forall: {M: Dim, N: Dim, K: Dim, L: *float}
    params: {scoring: *scoring, renormalize: *on, scale: *scale}
    shape_rules: [*routed, *paired, K <= N]
    splits: [M]
    inputs:
      grad_weights: {dtype: float32, shape: "[M, K]"}
      logits: *logits
      ids: {dtype: int32, shape: "[M, K]", values: "randint(0, N)", requires: [0 <= entry < N]}
    outputs: {grad_logits: *logits}
  roofline: {flops: "0"}
  workloads:
    - {M: 4096, N: 128, K: 8, L: bfloat16, label: qwen3-4096}
    - {M: 4096, N: 256, K: 8, scoring: sigmoid, scale: 2.5, L: float32, label: ds-v3-4096}

MoEPermuteFwdOp:
  <<: *op
  signature:
    forall: {M: Dim, K: Dim, H: Dim, S: Dim, T: "DType[bfloat16 | float16 | float32 | float8_e4m3fn]"}
    params: {experts: {type: int}, first_expert: *first}
    shape_rules: [0 < experts <= 1024, *numbered, *paired]
    inputs:
      x: *x
      ids: {dtype: int32, shape: "[M, K]", values: "randint(-1, first_expert + experts + 1)"}
      x_scale: {dtype: float32, shape: "[M, S]", optional: true}
    outputs:
      rows: {dtype: T, shape: "[M * K, H]"}
      offsets: {dtype: int32, shape: "[experts]"}
      places: {dtype: int32, shape: "[M, K]"}
      rows_scale: {dtype: float32, shape: "[M * K, S]", nullable: not present(x_scale)}
  roofline: {flops: "0"}
  workloads:
    - &permuted {M: 4096, K: 8, H: 2048, S: 16, experts: 128, T: bfloat16, label: qwen3-30b-4096}
    - {<<: *permuted, M: 32, label: qwen3-30b-32}

MoECombineFwdOp:
  <<: *op
  signature:
    forall: {M: Dim, K: Dim, R: Dim, H: Dim, T: *float}
    params: {weighted: {type: bool, default: true, kw_only: true}}
    shape_rules: [*paired]
    splits: [M, H]
    inputs:
      rows: {dtype: T, shape: "[R, H]"}
      weights: *weights
      places: {dtype: int32, shape: "[M, K]", values: "distinct(0, R) if R == M * K else randint(-1, R + 1)"}
      residual: *residual
    outputs: {y: *x}
  roofline: {flops: 2 * M * K * H}
  workloads:
    - {M: 4096, K: 8, R: 32768, H: 2048, T: bfloat16, label: qwen3-30b-4096}
    - {M: 32, K: 8, R: 256, H: 2048, T: bfloat16, label: qwen3-30b-32}

MoEActivationFwdOp:
  <<: *op
  signature: &activating
    forall: {R: Dim, N: Dim, T: *half}
    params: {activation: {<<: *activation, kw_only: false}, scales_output: *off}
    let: *projections
    shape_rules: ["N % 8 == 0", "activation == 'relu2' or N % 16 == 0"]
    splits: [R]
    inputs:
      rows: &rows {dtype: T, shape: "[R, N]"}
      scales: &scales {dtype: float32, shape: "[R, 1]", optional: true, values: "uniform(0, 1)"}
    outputs: {y: &activated {dtype: T, shape: "[R, N // F]"}}
  backward: {op: MoEActivationBwdOp, saves: [rows, scales]}
  roofline: {flops: "0"}
  workloads: &activations
    - {R: 16384, N: 5760, activation: clamped_swiglu, T: bfloat16, label: gpt-oss-4096}
    - {R: 4096, N: 16384, some: [scales], T: bfloat16, label: llama4-4096}
    - {R: 32768, N: 1536, scales_output: true, some: [scales], T: bfloat16, label: qwen3-30b-4096}

MoEActivationBwdOp:
  <<: *op
  signature:
    <<: *activating
    inputs: {grad_y: *activated, rows: *rows, scales: *scales}
    outputs:
      grad_rows: *rows
      grad_scales: {dtype: float32, shape: "[R, 1]", nullable: not present(scales)}
  roofline: {flops: "0"}
  workloads: *activations

MoEReorderFwdOp:
  <<: *op
  signature:
    forall: {R: Dim, H: Dim, E: Dim, T: *half}
    shape_rules: [*held, H % 8 == 0]
    inputs:
      rows: {dtype: T, shape: "[R, H]"}
      offsets: {dtype: int32, shape: "[E]", values: "[R * (e + 1) // (E + 1) for e in range(E)]"}
      order: {dtype: int32, shape: "[E, H]", values: "randint(0, H)", requires: [0 <= entry < H]}
    outputs: {y: {dtype: T, shape: "[R, H]"}}
  roofline: {flops: "0"}
  workloads:
    - {R: 32768, H: 2048, E: 128, T: bfloat16, label: qwen3-30b-4096}

MoEGemvFwdOp:
  <<: *op
  signature:
    forall: {M: Dim, K: Dim, E: Dim, H: Dim, I: Dim, T: *half}
    params: *experts
    let: *projections
    shape_rules: [M <= 64, F * I * H <= 16 * 10**9, *paired, *numbered, *held, *sized, *unbiased]
    inputs:
      x: *x
      weights: *weights
      ids: *ids
      gate_up: {dtype: T, shape: "[E, F * I, H]", values: "uniform(-0.05, 0.05)"}
      down: {dtype: T, shape: "[E, H, I]", values: "uniform(-0.05, 0.05)"}
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
      residual: *residual
    outputs: {y: *x}
  roofline:
    flops: 2 * M * K * H * I * (F + 1)
    bytes: 4 * M * H + 2 * (F + 1) * H * I * E * (1 - (1 - 1 / E) ** (M * K))
  workloads:
    - {M: 1, K: 8, H: 2048, I: 768, E: 32, T: bfloat16, some: [residual], label: qwen3-30b-32-experts-1}

MoEGemvFP8FwdOp:
  <<: *op
  signature:
    forall: {M: Dim, K: Dim, E: Dim, P: Dim, Q: Dim, T: *half}
    params: *experts
    let: {<<: *projections, H: 128 * P, I: 128 * Q}
    shape_rules: [M <= 64, F * I * H <= 16 * 10**9, *paired, *numbered, *held, P > 0 and Q > 0, *unbiased]
    inputs:
      x: {dtype: T, shape: "[M, 128 * P]"}
      weights: *weights
      ids: *ids
      gate_up: &e4m3 {dtype: float8_e4m3fn, shape: "[E, F * I, H]", values: "uniform(-448, 448)"}
      down: {<<: *e4m3, shape: "[E, H, 128 * Q]"}
      gate_up_scale: &by_block {dtype: float32, shape: "[E, F * Q, P]", values: "uniform(0.00005, 0.00015)"}
      down_scale: {<<: *by_block, shape: "[E, P, Q]"}
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
      residual: *residual
    outputs: {y: *x}
  roofline:
    flops: 2 * M * K * H * I * (F + 1)
    bytes: 4 * M * H + (F + 1) * H * I * E * (1 - (1 - 1 / E) ** (M * K))
  workloads:
    - {M: 1, K: 8, P: 16, Q: 6, E: 32, T: bfloat16, some: [residual], label: qwen3-30b-32-experts-1}

MoEGemvMXFP4FwdOp:
  <<: *op
  signature: &mxfp4
    forall: {M: Dim, K: Dim, E: Dim, P: Dim, Q: Dim, T: *half}
    params: *experts
    let: *panels
    shape_rules: [M <= 64, F * I * H <= 16 * 10**9, *paired, *numbered, *held, P > 0 and Q > 0, *unbiased]
    inputs:
      x: *x_in_panels
      weights: *weights
      ids: *ids
      gate_up: &blocks_of_32 {dtype: uint8, shape: "[E, F * I, 2 * P, 16]", values: "randint(0, 256)"}
      down: {<<: *blocks_of_32, shape: "[E, H, 2 * Q, 16]"}
      gate_up_scale: &e8m0 {dtype: uint8, shape: "[E, F * I, 2 * P]", values: "randint(117, 122)", requires: [entry <= 192]}
      down_scale: {<<: *e8m0, shape: "[E, H, 2 * Q]"}
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
      residual: *residual
    outputs: {y: *x}
  roofline: &four_bits
    flops: 2 * M * K * H * I * (F + 1)
    bytes: 4 * M * H + 17 / 32 * (F + 1) * H * I * E * (1 - (1 - 1 / E) ** (M * K))
  workloads:
    - &oss
      M: 1
      K: 4
      P: 45
      Q: 45
      E: 8
      activation: clamped_swiglu
      T: bfloat16
      some: [gate_up_bias, down_bias, residual]
      label: gpt-oss-8-experts-1

MoEExpertsFwdOp:
  <<: *op
  signature: &trained
    types: *matrices
    forall: {M: Dim, K: Dim, E: Dim, H: Dim, I: Dim, T: *half}
    params: {<<: *experts, transposed: *off}
    let: *projections
    shape_rules: [*paired, *numbered, *held, *sized]
    inputs:
      x: *x
      weights: *weights
      ids: *ids
      gate_up: &trained_gate_up {<<: *gate_up, dtype: T, values: "uniform(-0.05, 0.05)"}
      down: &trained_down {<<: *down, dtype: T, values: "uniform(-0.05, 0.05)"}
      residual: *residual
    outputs: {y: *x, projected: &projected {dtype: T, shape: "[M * K, F * I]"}}
  backward: {op: MoEExpertsBwdOp, saves: [x, weights, ids, gate_up, down, projected]}
  composition:
    - {name: permute, op: MoEPermuteFwdOp}
    - {name: gate_up, op: GroupedGemmFwdOp}
    - {name: gate, op: SiLUAndMulFwdOp}
    - {name: activation, op: MoEActivationFwdOp}
    - {name: down, op: GroupedGemmFwdOp}
    - {name: combine, op: MoECombineFwdOp}
  roofline: {flops: 2 * M * K * H * I * (F + 1)}
  workloads: &training
    - {M: 512, K: 8, H: 2048, I: 768, E: 16, T: bfloat16, label: qwen3-30b-16-experts-512}

MoEExpertsBwdOp:
  <<: *op
  signature:
    <<: *trained
    params:
      <<: *experts
      transposed: *off
      needs_x: *on
      needs_weights: *on
      needs_gate_up: *on
      needs_down: *on
      needs_residual: *off
    inputs:
      grad_y: *x
      x: *x
      weights: *weights
      ids: *ids
      gate_up: *trained_gate_up
      down: *trained_down
      projected: *projected
    outputs:
      grad_x: {<<: *x, nullable: not needs_x}
      grad_weights: {dtype: float32, shape: "[M, K]", nullable: not needs_weights}
      grad_gate_up: {dtype: T, shape: "Matrices[transposed, E, F * I, H]", nullable: not needs_gate_up}
      grad_down: {dtype: T, shape: "Matrices[transposed, E, H, I]", nullable: not needs_down}
      grad_residual: {<<: *x, nullable: not needs_residual}
  composition:
    - {name: permute, op: MoEPermuteFwdOp}
    - {name: activation, op: MoEActivationFwdOp}
    - {name: grad_down, op: GroupedWeightBwdOp}
    - {name: grad_activation, op: GroupedGemmFwdOp}
    - {name: through_activation, op: MoEActivationBwdOp}
    - {name: grad_gate_up, op: GroupedWeightBwdOp}
    - {name: grad_rows, op: GroupedGemmFwdOp}
    - {name: combine, op: MoECombineFwdOp}
  roofline:
    flops: 2 * M * K * H * I * (needs_down + max(needs_x, needs_weights, needs_gate_up) + F * (needs_x + needs_gate_up))
  workloads: *training

FusedMoEExpertsFwdOp:
  <<: *op
  signature:
    types: *matrices
    forall: {M: Dim, K: Dim, E: Dim, H: Dim, I: Dim, S: Dim, T: *half, W: *stored}
    params: *stored_experts
    let: *projections
    dtype_combos: *combos
    shape_rules:
      [*paired, *numbered, *held, *sized, *blocks, *channels, *scaled, *untransposed, *unbiased, *shared, *shared_size]
    inputs:
      x: *x
      weights: *weights
      ids: *ids
      gate_up: *gate_up
      down: *down
      gate_up_scale: *gate_up_scale
      down_scale: *down_scale
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
      residual: *residual
      shared_gate_up: *shared_gate_up
      shared_down: *shared_down
    outputs: {y: *x}
  composition:
    - {name: shared, op: LinearFwdOp}
    - {name: gemv, op: MoEGemvFwdOp}
    - {name: gemv_fp8, op: MoEGemvFP8FwdOp}
    - {name: with_gradients, op: MoEExpertsFwdOp}
    - {name: quantize, op: QuantizeFwdOp}
    - {name: permute, op: MoEPermuteFwdOp}
    - {name: gate_up, op: GroupedLinearFwdOp}
    - {name: gate_up_fp8, op: GroupedGemmFP8FwdOp}
    - {name: gated_fp8, op: GroupedGatedLinearFP8FwdOp}
    - {name: gate, op: SiLUAndMulFwdOp}
    - {name: gate_fp8, op: SiLUAndMulQuantizeFwdOp}
    - {name: activation, op: MoEActivationFwdOp}
    - {name: down, op: GroupedLinearFwdOp}
    - {name: down_fp8, op: GroupedGemmFP8FwdOp}
    - {name: combine, op: MoECombineFwdOp}
  roofline:  # With every pair on this rank, and the routed experts that even routing is expected to touch.
    flops: 2 * M * K * H * I * (F + 1)
    bytes: 4 * M * H + (F + 1) * H * I * itemsize(W) * E * (1 - (1 - 1 / E) ** (M * K))
  workloads:
    - {<<: *qwen, M: 512, K: 8, label: qwen3-30b-16-experts-512}
    - &fp8 {<<: *qwen, M: 32, K: 8, W: float8_e4m3fn, some: [gate_up_scale, down_scale], label: qwen3-30b-fp8-16-experts-32}
    - {<<: *fp8, M: 512, label: qwen3-30b-fp8-16-experts-512}
    - {<<: *fp8, per: row, label: qwen3-30b-fp8-by-row-16-experts-32}

FusedMoEExpertsInt4FwdOp:
  <<: *op
  signature:
    forall: {M: Dim, K: Dim, E: Dim, P: Dim, Q: Dim, G: Dim, D: Dim, T: *half}
    params: *experts
    let: *panels
    shape_rules:
      - *paired
      - *numbered
      - *held
      - *unbiased
      - P > 0 and G > 0 and (G == 1 or P % (4 * G) == 0 or 2 * P in (G, 2 * G, 4 * G))
      - Q > 0 and D > 0 and (D == 1 or Q % (4 * D) == 0 or 2 * Q in (D, 2 * D, 4 * D))
    inputs:
      x: {<<: *x_in_panels, values: "uniform(-0.001, 0.001)"}  # Small, since a workload's scales are whole numbers.
      weights: *weights
      ids: *ids
      gate_up: &packed {dtype: int32, shape: "[E, F * Q, P, 512]", values: "randint(-2147483648, 2147483647)"}
      down: {<<: *packed, shape: "[E, P, Q, 512]"}
      gate_up_factors: &factors
        dtype: T
        shape: "[E, G, F * I, 2]"
        values: "randint(0, 17)"
        requires: ["at[3] == 0 or entry % 1 == 0 and 0 <= entry <= 16"]
      down_factors: {<<: *factors, shape: "[E, D, H, 2]"}
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
      residual: *residual
      gate_up_order: {dtype: int32, shape: "[E, H]", optional: true, values: "randint(0, H)", requires: [0 <= entry < H]}
      down_order: {dtype: int32, shape: "[E, I]", optional: true, values: "randint(0, I)", requires: [0 <= entry < I]}
    outputs: {y: *x}
  composition:
    - {name: permute, op: MoEPermuteFwdOp}
    - {name: reorder, op: MoEReorderFwdOp}
    - {name: gate_up, op: GroupedGemmW4A16FwdOp}
    - {name: gate, op: SiLUAndMulFwdOp}
    - {name: activation, op: MoEActivationFwdOp}
    - {name: down, op: GroupedGemmW4A16FwdOp}
    - {name: combine, op: MoECombineFwdOp}
  roofline: *four_bits
  workloads:
    - &int4 {M: 512, K: 8, E: 16, P: 32, Q: 12, G: 16, D: 6, T: bfloat16, label: qwen3-30b-16-experts-512}
    - {<<: *int4, M: 8, some: [gate_up_order, down_order], label: qwen3-30b-reordered-16-experts-8}

FusedMoEExpertsMXFP4FwdOp:
  <<: *op
  signature:
    <<: *mxfp4
    shape_rules: [*paired, *numbered, *held, P > 0 and Q > 0, *unbiased]
  composition:
    - {name: gemv, op: MoEGemvMXFP4FwdOp}
    - {name: permute, op: MoEPermuteFwdOp}
    - {name: gate_up, op: GroupedGemmMXFP4FwdOp}
    - {name: gate, op: SiLUAndMulFwdOp}
    - {name: activation, op: MoEActivationFwdOp}
    - {name: down, op: GroupedGemmMXFP4FwdOp}
    - {name: combine, op: MoECombineFwdOp}
  roofline: *four_bits
  workloads:
    - {<<: *oss, M: 512, label: gpt-oss-8-experts-512}
    - {<<: *oss, M: 8, label: gpt-oss-8-experts-8}

FusedMoEFwdOp:
  <<: *op
  signature:
    types: *matrices
    forall: {M: Dim, N: Dim, E: Dim, H: Dim, I: Dim, S: Dim, T: *half, W: *stored, L: *float}
    params: {<<: [*routing, *stored_experts]}
    let: *projections
    dtype_combos: *combos
    shape_rules:
      [*routed, *chosen, *kept, *grouped, *enough, *held, *sized, *blocks, *channels, *scaled, *untransposed,
       *unbiased, *shared, *shared_size, 0 <= first_expert <= N - E]
    inputs:
      x: *x
      logits: *logits
      gate_up: *gate_up
      down: *down
      bias: *bias
      gate_up_scale: *gate_up_scale
      down_scale: *down_scale
      gate_up_bias: *gate_up_bias
      down_bias: *down_bias
      residual: *residual
      shared_gate_up: *shared_gate_up
      shared_down: *shared_down
    outputs: {y: *x}
  composition:
    - {name: route, op: FusedTopKFwdOp}
    - {name: experts, op: FusedMoEExpertsFwdOp}
  roofline:  # What even routing is expected to bring this rank.
    flops: 2 * M * top_k * H * I * (F + 1) * E / N
    bytes: 4 * M * H + (F + 1) * H * I * itemsize(W) * E * (1 - (1 - top_k / N) ** M)
  workloads:
    - {<<: *qwen, M: 512, N: 128, top_k: 8, L: float32, label: qwen3-30b-16-experts-512}
    - <<: *deepseek
      M: 512
      E: 4
      H: 7168
      I: 2048
      T: bfloat16
      W: float8_e4m3fn
      some: [bias, gate_up_scale, down_scale]
      label: ds-v3-fp8-4-experts-512
