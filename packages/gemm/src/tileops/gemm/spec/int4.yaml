format: 1

_shared:
  op: &op {family: gemm, status: implemented}
  half: &half "DType[float16 | bfloat16]"
  bits: &bits "randint(-2147483648, 2147483647)"
  wide: &wide {N: 24576, S: 64, G: 32, T: bfloat16}

RepackInt4FwdOp:
  <<: *op
  signature:
    types:
      Words:
        params: {layout: Str, S: Dim, W: Dim}
        match: layout
        cases: [{when: gptq, is: "[8 * S, 8 * W]"}, {when: awq, is: "[64 * S, W]"}]
    forall: {W: Dim, S: Dim, G: Dim, T: *half}
    params:
      layout: {type: "Literal['gptq', 'awq']"}
      dtype: {type: dtype, default: float16}
    shape_rules: ["dtype in (float16, bfloat16)", &groups "S > 0 and G > 0 and (G == 1 or S % (4 * G) == 0 or 2 * S in (G, 2 * G, 4 * G))"]
    inputs:
      qweight: {dtype: int32, shape: "Words[layout, S, W]", values: *bits}
      scales: {dtype: T, shape: "[G, 8 * W]"}
      qzeros: {dtype: int32, shape: "[G, W]", values: *bits}
    outputs:
      packed: {dtype: int32, shape: "[ceil_div(W, 8), S, 512]"}
      factors: {dtype: dtype, shape: "[G, 8 * W, 2]"}
  roofline: {flops: "0"}
  workloads:
    - {W: 512, S: 64, G: 32, T: float16, layout: gptq, label: gptq-4096x4096}
    - {W: 512, S: 64, G: 32, T: float16, layout: awq, dtype: bfloat16, label: awq-4096x4096}

GemmW4A16FwdOp:
  <<: *op
  signature:
    forall: {L: Shape, N: Dim, S: Dim, G: Dim, T: *half}
    shape_rules: [N % 8 == 0, *groups]
    splits: [L]
    inputs:
      x: {dtype: T, shape: "[*L, 64 * S]"}
      packed: &packed {dtype: int32, shape: "[ceil_div(N, 64), S, 512]", values: *bits}
      factors: &factors
        dtype: T
        shape: "[G, N, 2]"
        values: "randint(0, 17)"
        requires: ["at[2] == 0 or entry % 1 == 0 and 0 <= entry <= 16"]
      bias: &bias {dtype: T, shape: "[N]", optional: true}
    outputs:
      y: {dtype: T, shape: "[*L, N]"}
  roofline: {flops: "128 * prod(L) * N * S"}
  workloads:
    - {<<: *wide, L: [1], label: qwen3-8b-gate-up-1}
    - {<<: *wide, L: [16], label: qwen3-8b-gate-up-16}
    - {<<: *wide, L: [1], N: 4096, S: 192, G: 96, label: qwen3-8b-down-1}
    - {<<: *wide, L: [8], N: 6144, label: qwen3-8b-qkv-8}
    - {<<: *wide, L: [2048], N: 6144, label: qwen3-8b-qkv-2048}
    - {<<: *wide, L: [128], N: 4096, S: 192, G: 96, label: qwen3-8b-down-128}

GemmW4A8FwdOp:
  <<: *op
  signature:
    forall: {L: Shape, N: Dim, S: Dim, G: Dim, T: *half}
    shape_rules: [N % 8 == 0, *groups]
    splits: [L]
    inputs:
      x: {dtype: float8_e4m3fn, shape: "[*L, 64 * S]"}
      packed: *packed
      factors: *factors
      x_scale: &scales {dtype: float32, shape: "[*L, 1]", values: "uniform(0.01, 0.1)", requires: [abs(entry) < 1e38]}
      weight_scale: {<<: *scales, shape: "[N, 1]"}
      bias: *bias
    outputs:
      y: {dtype: T, shape: "[*L, N]"}
  roofline: {flops: "128 * prod(L) * N * S"}
  workloads:
    - {<<: *wide, L: [16], label: qwen3-8b-gate-up-16}
    - {<<: *wide, L: [2048], N: 6144, label: qwen3-8b-qkv-2048}
