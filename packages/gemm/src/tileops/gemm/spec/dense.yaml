format: 1

_shared:
  op: &op {family: gemm, status: implemented}
  half: &half "DType[float16 | bfloat16]"
  float: &float "DType[float16 | bfloat16 | float32]"
  both: &both [{T: float16}, {T: bfloat16}]
  gemm: &gemm
    types:
      Mat:
        params: {transposed: Bool, Rows: Dim, Columns: Dim}
        match: transposed
        cases:
          - {when: true, is: "[Columns, Rows]"}
          - {when: false, is: "[Rows, Columns]"}
    forall: {M: Dim, N: Dim, K: Dim, T: *float}
  bmm: &bmm
    forall: {B: Dim, M: Dim, N: Dim, K: Dim, T: *float}
  linear: &linear
    forall: {L: Shape, N: Dim, K: Dim, T: *float}
  activation: &activation {type: "Literal['relu', 'gelu', 'gelu_tanh', 'silu'] | None", default: null}
  wanted: &wanted {type: bool, default: true, kw_only: true}
  unwanted: &unwanted {type: bool, default: false, kw_only: true}

GemmFwdOp:
  <<: *op
  ref_api: torch.matmul
  signature:
    <<: *gemm
    splits: [M, N, {along: K, sums: true}]
    params:
      trans_a: {type: bool, default: false}
      trans_b: {type: bool, default: true}
    inputs:
      a: {dtype: T, shape: "Mat[trans_a, M, K]"}
      b: {dtype: T, shape: "Mat[trans_b, K, N]"}
    outputs:
      d: {dtype: T, shape: "[M, N]"}
  backward: {op: GemmBwdOp, saves: [a, b]}
  roofline: {flops: "2 * M * N * K"}
  workloads:
    - {M: 4096, N: 4096, K: 7168, dtype_cases: *both, label: ds-v3-prefill-mlp-up}
    - {M: 4096, N: 7168, K: 2048, dtype_cases: *both, label: ds-v3-prefill-expert-down}
    - {M: 4096, N: 2112, K: 7168, dtype_cases: *both, label: ds-v3-prefill-qkv-down}
    - {M: 128, N: 2112, K: 7168, dtype_cases: *both, label: ds-v3-decode-qkv-down}
    - {M: 128, N: 7168, K: 2048, dtype_cases: *both, label: ds-v3-decode-expert-down}
    - {M: 16, N: 4096, K: 7168, dtype_cases: *both, label: ds-v3-decode-mlp-up}
    - {M: 1, N: 24576, K: 4096, dtype_cases: *both, label: one-token-wide}
    - {M: 1024, N: 1024, K: 1024, dtype_cases: *both, label: square-1k}
    - {M: 777, N: 5120, K: 3072, dtype_cases: *both, label: ragged-prefill}
    - {M: 4096, N: 7168, K: 16384, T: bfloat16, label: ds-v3-prefill-attn-out}
    - {M: 4096, N: 24576, K: 1536, T: bfloat16, label: ds-v3-prefill-q-up}
    - {M: 256, N: 21843, K: 1024, T: bfloat16, label: vit-l-21k-head}
    - {M: 1, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-1}
    - {M: 8, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-8}
    - {M: 32, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-32}
    - {M: 200, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-200}
    - {M: 512, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-512}
    - {M: 1500, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-1500}
    - {M: 1, N: 4096, K: 4096, T: bfloat16, label: qwen3-8b-out-1}
    - {M: 8, N: 4096, K: 4096, T: bfloat16, label: qwen3-8b-out-8}
    - {M: 32, N: 4096, K: 4096, T: bfloat16, label: qwen3-8b-out-32}
    - {M: 200, N: 4096, K: 4096, T: bfloat16, label: qwen3-8b-out-200}
    - {M: 512, N: 4096, K: 4096, T: bfloat16, label: qwen3-8b-out-512}
    - {M: 1500, N: 4096, K: 4096, T: bfloat16, label: qwen3-8b-out-1500}
    - {M: 1, N: 24576, K: 4096, T: bfloat16, label: qwen3-8b-gate-up-1}
    - {M: 8, N: 24576, K: 4096, T: bfloat16, label: qwen3-8b-gate-up-8}
    - {M: 32, N: 24576, K: 4096, T: bfloat16, label: qwen3-8b-gate-up-32}
    - {M: 200, N: 24576, K: 4096, T: bfloat16, label: qwen3-8b-gate-up-200}
    - {M: 512, N: 24576, K: 4096, T: bfloat16, label: qwen3-8b-gate-up-512}
    - {M: 1500, N: 24576, K: 4096, T: bfloat16, label: qwen3-8b-gate-up-1500}
    - {M: 1, N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-1}
    - {M: 8, N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-8}
    - {M: 32, N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-32}
    - {M: 200, N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-200}
    - {M: 512, N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-512}
    - {M: 1500, N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-1500}
    - {M: 4096, N: 4096, K: 12288, trans_b: false, T: bfloat16, label: input-gradient-nn}
    - {M: 6144, N: 4096, K: 4096, trans_a: true, trans_b: false, T: bfloat16, label: weight-gradient-tn}
    - {M: 4096, N: 4096, K: 4096, trans_a: true, T: bfloat16, label: square-4k-tt}
    - {M: 1024, N: 16, K: 16384, trans_a: true, trans_b: false, T: bfloat16, label: lora-weight-gradient}
    - {M: 256, N: 256, K: 16384, T: bfloat16, label: small-result-long-k}
    - {M: 4096, N: 4096, K: 4096, T: float32, label: square-4k}
    - {M: 12288, N: 768, K: 3072, trans_b: false, T: float32, label: gpt2-input-gradient}
    - {M: 768, N: 768, K: 12288, trans_a: true, trans_b: false, T: float32, label: gpt2-weight-gradient}
    - {M: 1, N: 50257, K: 768, T: float32, label: gpt2-head-1}

GemmBwdOp:
  <<: *op
  signature:
    <<: *gemm
    params:
      trans_a: {type: bool, default: false}
      trans_b: {type: bool, default: true}
      needs_a: *wanted
      needs_b: *wanted
    inputs:
      grad_d: {dtype: T, shape: "[M, N]"}
      a: {dtype: T, shape: "Mat[trans_a, M, K]"}
      b: {dtype: T, shape: "Mat[trans_b, K, N]"}
    outputs:
      grad_a: {dtype: T, shape: "Mat[trans_a, M, K]", nullable: not needs_a}
      grad_b: {dtype: T, shape: "Mat[trans_b, K, N]", nullable: not needs_b}
  composition:
    - {name: grad_a, op: GemmFwdOp}
    - {name: grad_b, op: GemmFwdOp}
  roofline: {flops: "2 * M * N * K * (needs_a + needs_b)"}
  workloads:
    - {M: 4096, N: 6144, K: 4096, T: bfloat16, label: qwen3-8b-qkv-4096}

BmmFwdOp:
  <<: *op
  ref_api: torch.bmm
  signature:
    <<: *bmm
    splits: [B, M, N, {along: K, sums: true}]
    inputs:
      a: {dtype: T, shape: "[B, M, K]"}
      b: {dtype: T, shape: "[B, K, N]"}
    outputs:
      d: {dtype: T, shape: "[B, M, N]"}
  backward: {op: BmmBwdOp, saves: [a, b]}
  roofline: {flops: "2 * B * M * N * K"}
  workloads:
    - {B: 8, M: 512, N: 4096, K: 2048, dtype_cases: *both, label: equal-experts}
    - {B: 32, M: 1024, N: 128, K: 1024, T: bfloat16, label: attention-values}
    - {B: 128, M: 32, N: 512, K: 128, T: bfloat16, label: ds-v3-decode-absorb-keys}
    - {B: 2048, M: 72, N: 72, K: 64, T: bfloat16, label: many-small-matrices}
    - {B: 2, M: 128, N: 128, K: 16384, T: bfloat16, label: small-results-long-k}
    - {B: 48, M: 1024, N: 64, K: 1024, T: float32, label: gpt2-attention-values}

BmmBwdOp:
  <<: *op
  signature:
    <<: *bmm
    params: {needs_a: *wanted, needs_b: *wanted}
    inputs:
      grad_d: {dtype: T, shape: "[B, M, N]"}
      a: {dtype: T, shape: "[B, M, K]"}
      b: {dtype: T, shape: "[B, K, N]"}
    outputs:
      grad_a: {dtype: T, shape: "[B, M, K]", nullable: not needs_a}
      grad_b: {dtype: T, shape: "[B, K, N]", nullable: not needs_b}
  composition:
    - {name: grad_a, op: BmmFwdOp}
    - {name: grad_b, op: BmmFwdOp}
  roofline: {flops: "2 * B * M * N * K * (needs_a + needs_b)"}
  workloads:
    - {B: 8, M: 512, N: 4096, K: 2048, T: bfloat16, label: equal-experts}

LinearFwdOp:
  <<: *op
  ref_api: torch.nn.functional.linear
  signature:
    <<: *linear
    params: {activation: *activation}
    splits: [L, N, {along: K, sums: true, when: not (present(activation) or present(bias) or present(residual))}]
    inputs:
      x: {dtype: T, shape: "[*L, K]"}
      weight: {dtype: T, shape: "[N, K]"}
      bias: {dtype: T, shape: "[N]", optional: true}
      residual: {dtype: T, shape: "[*L, N]", optional: true}
    outputs:
      y: {dtype: T, shape: "[*L, N]"}
  backward: {op: LinearBwdOp, saves: [x, weight, bias]}
  roofline: {flops: "2 * prod(L) * N * K"}
  workloads:
    - {L: [4, 1024], N: 4096, K: 12288, some: [residual], T: bfloat16, label: qwen3-8b-down-prefill}
    - {L: [32, 1], N: 4096, K: 12288, some: [residual], T: bfloat16, label: qwen3-8b-down-decode}
    - {L: [1, 1], N: 4608, K: 3584, some: [bias], T: bfloat16, label: qwen2-7b-qkv-decode}
    - {L: [8, 1024], N: 6400, K: 1600, activation: gelu_tanh, some: [bias], T: float16, label: gpt2-xl-mlp-up}
    - {L: [32, 257], N: 4096, K: 1024, activation: gelu, some: [bias], T: bfloat16, label: vit-l-mlp-up}
    - {L: [12, 1024], N: 3072, K: 768, activation: gelu, some: [bias], T: float32, label: gpt2-mlp-up}
    - {L: [256], N: 256, K: 25088, activation: relu, some: [bias], T: bfloat16, label: flattened-features}

LinearBwdOp:
  <<: *op
  signature:
    <<: *linear
    params:
      activation: *activation
      needs_x: *wanted
      needs_weight: *wanted
      needs_bias: *unwanted
      needs_residual: *unwanted
    inputs:
      grad_y: {dtype: T, shape: "[*L, N]"}
      x: {dtype: T, shape: "[*L, K]"}
      weight: {dtype: T, shape: "[N, K]"}
      bias: {dtype: T, shape: "[N]", optional: true}
    outputs:
      grad_x: {dtype: T, shape: "[*L, K]", nullable: not needs_x}
      grad_weight: {dtype: T, shape: "[N, K]", nullable: not needs_weight}
      grad_bias: {dtype: T, shape: "[N]", nullable: not needs_bias}
      grad_residual: {dtype: T, shape: "[*L, N]", nullable: not needs_residual}
  composition:
    - {name: through_activation, op: LinearActBwdOp}
    - {name: grad_x, op: GemmFwdOp}
    - {name: grad_weight, op: GemmFwdOp}
    - {name: grad_bias, op: GemmFwdOp}
  roofline: {flops: "2 * prod(L) * N * K * (needs_x + needs_weight + present(activation))"}
  workloads:
    - {L: [4, 1024], N: 4096, K: 12288, T: bfloat16, label: qwen3-8b-down-prefill}
    - L: [8, 1024]
      N: 6400
      K: 1600
      activation: gelu_tanh
      needs_bias: true
      some: [bias]
      T: float16
      label: gpt2-xl-mlp-up

LinearActBwdOp:
  <<: *op
  signature:
    <<: *linear
    params:
      activation: {type: "Literal['relu', 'gelu', 'gelu_tanh', 'silu']"}
    inputs:
      grad_y: {dtype: T, shape: "[*L, N]"}
      x: {dtype: T, shape: "[*L, K]"}
      # As a layer is initialized. Where z is far from 0, a slope is 0 or 1 and tells nothing of z.
      weight: {dtype: T, shape: "[N, K]", values: "uniform(-(3 / (K + 1)) ** 0.5, (3 / (K + 1)) ** 0.5)"}
      bias: {dtype: T, shape: "[N]", optional: true}
    outputs:
      grad_z: {dtype: T, shape: "[*L, N]"}
  roofline: {flops: "2 * prod(L) * N * K"}
  workloads:
    - {L: [8, 1024], N: 6400, K: 1600, activation: gelu_tanh, some: [bias], T: float16, label: gpt2-xl-mlp-up}
    - {L: [256], N: 256, K: 25088, activation: relu, some: [bias], T: bfloat16, label: flattened-features}

GatedLinearFwdOp:
  <<: *op
  signature:
    forall: &gated {L: Shape, N: Dim, K: Dim, T: *half}
    params:
      activation: &gate {type: "Literal['silu', 'gelu', 'gelu_tanh', 'relu']", default: silu}
    splits: [L, N]
    inputs:
      x: {dtype: T, shape: "[*L, K]"}
      gate_weight: {dtype: T, shape: "[N, K]"}
      up_weight: {dtype: T, shape: "[N, K]"}
    outputs:
      y: {dtype: T, shape: "[*L, N]"}
  backward: {op: GatedLinearBwdOp, saves: [x, gate_weight, up_weight]}
  roofline: {flops: "4 * prod(L) * N * K"}
  workloads:
    - {L: [4096], N: 12288, K: 4096, T: bfloat16, label: qwen3-8b-4096}
    - {L: [1], N: 12288, K: 4096, T: bfloat16, label: qwen3-8b-1}
    - {L: [32], N: 12288, K: 4096, T: bfloat16, label: qwen3-8b-32}
    - {L: [300], N: 12288, K: 4096, T: bfloat16, label: qwen3-8b-300}

GateBwdOp:
  <<: *op
  signature:
    forall: {L: Shape, N: Dim, T: *half}
    params: {activation: *gate}
    splits: [L, N]
    inputs:
      grad_y: &outputs {dtype: T, shape: "[*L, N]"}
      gate: *outputs
      up: *outputs
    outputs: {grad_gate: *outputs, grad_up: *outputs}
  roofline: {flops: "0"}
  workloads:
    - {L: [4096], N: 12288, T: bfloat16, label: qwen3-8b-4096}

GateInPlaceBwdOp:
  <<: *op
  signature:
    forall: {L: Shape, N: Dim, T: *half}
    params: {activation: *gate}
    inputs:
      grad_y: &overwritten {<<: *outputs, mutated: true}
      gate: *overwritten
      up: *overwritten
    outputs: {}
  roofline: {flops: "0"}
  workloads:
    - {L: [8192], N: 6144, T: bfloat16, label: qwen3-1.7b-8192}

GatedLinearBwdOp:
  <<: *op
  signature:
    forall: *gated
    params: {activation: *gate, needs_x: *wanted, needs_gate_weight: *wanted, needs_up_weight: *wanted}
    inputs:
      grad_y: *outputs
      x: &x {dtype: T, shape: "[*L, K]"}
      gate_weight: &weight {dtype: T, shape: "[N, K]"}
      up_weight: *weight
    outputs:
      grad_x: {<<: *x, nullable: not needs_x}
      grad_gate_weight: {<<: *weight, nullable: not needs_gate_weight}
      grad_up_weight: {<<: *weight, nullable: not needs_up_weight}
  composition:
    - {name: gate, op: LinearFwdOp}
    - {name: up, op: LinearFwdOp}
    - {name: through_gate, op: GateBwdOp}
    - {name: grad_x, op: LinearFwdOp}
    - {name: grad_weights, op: GemmFwdOp}
  roofline: {flops: "2 * prod(L) * N * K * (2 + 2 * needs_x + needs_gate_weight + needs_up_weight)"}
  workloads:
    - {L: [2048], N: 6144, K: 2048, T: bfloat16, label: qwen3-1.7b-2048}

QKVLinearFwdOp:
  <<: *op
  signature:
    forall: {L: Shape, Q: Dim, N: Dim, K: Dim, T: *half}
    splits: [L, [Q, N]]
    shape_rules: [Q > 0 and N > 0, present(q_bias) == present(k_bias) == present(v_bias)]
    inputs:
      x: {dtype: T, shape: "[*L, K]"}
      q_weight: {dtype: T, shape: "[Q, K]"}
      k_weight: {dtype: T, shape: "[N, K]"}
      v_weight: {dtype: T, shape: "[N, K]"}
      q_bias: {dtype: T, shape: "[Q]", optional: true}
      k_bias: {dtype: T, shape: "[N]", optional: true}
      v_bias: {dtype: T, shape: "[N]", optional: true}
    outputs:
      q: {dtype: T, shape: "[*L, Q]"}
      k: {dtype: T, shape: "[*L, N]"}
      v: {dtype: T, shape: "[*L, N]"}
  backward: {op: QKVLinearBwdOp, saves: [x, q_weight, k_weight, v_weight]}
  roofline: {flops: "2 * prod(L) * (Q + 2 * N) * K"}
  workloads:
    - {L: [4096], Q: 4096, N: 1024, K: 4096, T: bfloat16, label: qwen3-8b-4096}
    - {L: [1], Q: 4096, N: 1024, K: 4096, T: bfloat16, label: qwen3-8b-1}
    - {L: [32], Q: 4096, N: 1024, K: 4096, T: bfloat16, label: qwen3-8b-32}
    - {L: [8], Q: 3584, N: 512, K: 3584, some: [q_bias, k_bias, v_bias], T: bfloat16, label: qwen2-7b-8}

QKVLinearBwdOp:
  <<: *op
  signature:
    forall: {L: Shape, Q: Dim, N: Dim, K: Dim, T: *half}
    params:
      needs_x: *wanted
      needs_q_weight: *wanted
      needs_k_weight: *wanted
      needs_v_weight: *wanted
      needs_q_bias: *unwanted
      needs_k_bias: *unwanted
      needs_v_bias: *unwanted
    inputs:
      grad_q: {dtype: T, shape: "[*L, Q]"}
      grad_k: *outputs
      grad_v: *outputs
      x: *x
      q_weight: &q_weight {dtype: T, shape: "[Q, K]"}
      k_weight: *weight
      v_weight: *weight
    outputs:
      grad_x: {<<: *x, nullable: not needs_x}
      grad_q_weight: {<<: *q_weight, nullable: not needs_q_weight}
      grad_k_weight: {<<: *weight, nullable: not needs_k_weight}
      grad_v_weight: {<<: *weight, nullable: not needs_v_weight}
      grad_q_bias: {dtype: T, shape: "[Q]", nullable: not needs_q_bias}
      grad_k_bias: {dtype: T, shape: "[N]", nullable: not needs_k_bias}
      grad_v_bias: {dtype: T, shape: "[N]", nullable: not needs_v_bias}
  composition:
    - {name: grad_x, op: LinearFwdOp}
    - {name: grad_weights, op: GemmFwdOp}
    - {name: grad_biases, op: GemmFwdOp}
  roofline:
    flops: 2 * prod(L) * K * (Q * (needs_x + needs_q_weight) + N * (2 * needs_x + needs_k_weight + needs_v_weight))
  workloads:
    - {L: [4096], Q: 4096, N: 1024, K: 4096, T: bfloat16, label: qwen3-8b-4096}
