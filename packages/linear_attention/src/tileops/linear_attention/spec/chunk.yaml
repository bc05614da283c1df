format: 1

# L rows of S tokens, or one row that packs Q sequences. H key heads of size K serve R value heads of size V each.
_shared:
  op: &op {family: linear_attention, status: implemented}
  real: &real "DType[float32 | float16 | bfloat16]"
  sizes: &sizes {L: Dim, S: Dim, Q: Dim, H: Dim, R: Dim, K: Dim, V: Dim, T: "DType[float16 | bfloat16]"}
  types: &types
    State:
      params: {v_first: Bool}
      match: v_first
      cases:
        - {when: false, is: "[N, H * R, K, V]"}
        - {when: true, is: "[N, H * R, V, K]"}
  signature: &signature
    types: *types
    let: {N: Q if present(cu_seqlens) else L}
    splits: [H]
  params:
    - &scale {type: float | None, default: null}
    - &off {type: bool, default: false}
    - &output_final_state {type: bool, default: true}
  rules:
    - &heads H > 0 and R > 0
    - &key_size K % 8 == 0 and 0 < K <= 256
    - &value_size V % 8 == 0 and 0 < V <= 512
    - &packed not present(cu_seqlens) or L == 1
    - &doubled use_beta_sigmoid_in_kernel or not allow_neg_eigval
    - &fused_gate use_gate_in_kernel or not (present(A_log) or present(dt_bias))
  q: &q {dtype: T, shape: "[L, S, H, K]"}
  # The delta rule diverges on long keys.
  k: &k {<<: *q, values: "uniform(-0.1, 0.1)"}
  v: &v {dtype: T, shape: "[L, S, H * R, V]"}
  head_gate: &head_gate {dtype: TG, shape: "[L, S, H * R]"}
  key_gate: &key_gate {dtype: TG, shape: "[L, S, H * R, K]"}
  gates: &gates {values: "uniform(-0.1, 0)"}
  beta: &beta {dtype: TB, shape: "[L, S, H * R]"}
  betas: &betas {<<: *beta, values: "uniform(0, 1)"}
  state: &state {dtype: float32, shape: "State[state_v_first]"}
  given_state: &given_state {<<: *state, optional: true}
  grad_state: &grad_state {<<: *state, nullable: not present(initial_state)}
  offsets: &offsets
    dtype: I
    shape: "[Q + 1]"
    optional: true
    values: "[S * i * (i + 1) // max(Q * (Q + 1), 1) for i in range(Q + 1)]"
    requires:
      - entry == 0 if at[0] == 0 else entry >= cu_seqlens[at[0] - 1]
      - entry <= S
  index: &index "DType[int32 | int64]"
  rate: &rate {dtype: TA, shape: "[H * R]"}
  rates: &rates {<<: *rate, optional: true, values: "uniform(-4, 0)"}
  grad_rate: &grad_rate {<<: *rate, nullable: not present(A_log)}
  outputs: &outputs {o: *v, final_state: {<<: *state, nullable: not output_final_state}}
  # What the token-by-token recurrence takes. Chunks take more.
  delta_flops: &delta_flops {flops: "6 * L * S * H * R * K * V"}
  delta_grad_flops: &delta_grad_flops {flops: "16 * L * S * H * R * K * V"}
  ragged: &ragged {L: 1, S: 16384, Q: 12, I: int32, some: [cu_seqlens]}

_gdn:
  signature: &gdn
    <<: *signature
    forall: &gated {<<: *sizes, TG: *real, TB: *real, TA: *real, TD: *real, I: *index}
    shape_rules: [*heads, *key_size, *value_size, *packed, *doubled, *fused_gate]
  params: &gdn_params
    scale: *scale
    use_qk_l2norm_in_kernel: *off
    use_beta_sigmoid_in_kernel: *off
    allow_neg_eigval: *off
    state_v_first: *off
    use_gate_in_kernel: *off
  bias: &head_bias {dtype: TD, shape: "[H * R]"}
  qwen: &qwen {H: 16, R: 2, K: 128, V: 128, T: bfloat16, TG: float32, TB: bfloat16, use_qk_l2norm_in_kernel: true}
  fused: &fused {TG: bfloat16, TA: float32, TD: float32, use_gate_in_kernel: true, use_beta_sigmoid_in_kernel: true}
  rows: &gdn_rows
    - {<<: [*fused, *qwen], L: 1, S: 2048, some: [initial_state, A_log, dt_bias], label: qwen3.5-9b-fused-1x2048}
    - {<<: *qwen, L: 1, S: 2048, label: qwen3.5-9b-1x2048}
    - {<<: *qwen, L: 1, S: 8192, label: qwen3.5-9b-1x8192}
    - {<<: *qwen, L: 1, S: 32768, label: qwen3.5-9b-1x32768}
    - {<<: *qwen, L: 8, S: 1024, label: qwen3.5-9b-8x1024}
    - {<<: [*ragged, *qwen], label: qwen3.5-9b-12-of-16384}
    - {<<: *qwen, R: 3, L: 1, S: 8192, label: qwen3.5-27b-1x8192}
    - {<<: *qwen, H: 2, R: 4, L: 1, S: 8192, label: qwen3.5-397b-tp8-1x8192}
    - {<<: *qwen, H: 30, R: 1, K: 96, V: 192, L: 1, S: 4096, label: olmo-hybrid-1x4096}

GDNFwdOp:
  <<: *op
  signature:
    <<: *gdn
    params: {<<: *gdn_params, output_final_state: *output_final_state}
    inputs:
      q: *q
      k: *k
      v: *v
      g: {<<: [*head_gate, *gates]}
      beta: *betas
      initial_state: *given_state
      cu_seqlens: *offsets
      A_log: *rates
      dt_bias: {<<: *head_bias, optional: true}
    outputs: *outputs
  backward: {op: GDNBwdOp, saves: [q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias]}
  roofline: *delta_flops
  workloads: *gdn_rows

GDNBwdOp:
  <<: *op
  signature:
    <<: *gdn
    params: *gdn_params
    inputs:
      grad_o: *v
      q: *q
      k: *k
      v: *v
      g: {<<: [*head_gate, *gates]}
      beta: *betas
      initial_state: *given_state
      cu_seqlens: *offsets
      A_log: *rates
      dt_bias: {<<: *head_bias, optional: true}
      grad_final_state: *given_state
    outputs:
      grad_q: *q
      grad_k: *q
      grad_v: *v
      grad_g: *head_gate
      grad_beta: *beta
      grad_initial_state: *grad_state
      grad_A_log: *grad_rate
      grad_dt_bias: {<<: *head_bias, nullable: not present(dt_bias)}
  roofline: *delta_grad_flops
  workloads: *gdn_rows

_kda:
  signature: &kda
    <<: *signature
    forall: *gated
    shape_rules:
      - *heads
      - K % 8 == 0 and 0 < K <= 128
      - *value_size
      - *packed
      - *doubled
      - *fused_gate
      - lower_bound is None or (use_gate_in_kernel and -1e30 < lower_bound < 0)
  params: &kda_params {<<: *gdn_params, lower_bound: {type: float | None, default: null}}
  bias: &key_bias {dtype: TD, shape: "[H * R * K]"}
  kimi: &kimi {<<: *qwen, H: 32, R: 1}
  bounded: &bounded {<<: [*fused, *kimi], lower_bound: -5.0, some: [initial_state, A_log, dt_bias]}
  rows: &kda_rows
    - {<<: *bounded, H: 64, L: 1, S: 2048, label: glm-5.3-flash-1x2048}
    - {<<: *kimi, L: 1, S: 2048, label: kimi-linear-1x2048}
    - {<<: *kimi, L: 1, S: 8192, label: kimi-linear-1x8192}
    - {<<: *kimi, L: 1, S: 32768, label: kimi-linear-1x32768}
    - {<<: *kimi, L: 8, S: 1024, label: kimi-linear-8x1024}
    - {<<: [*ragged, *kimi], label: kimi-linear-12-of-16384}

KDAFwdOp:
  <<: *op
  signature:
    <<: *kda
    params: {<<: *kda_params, output_final_state: *output_final_state}
    inputs:
      q: *q
      k: *k
      v: *v
      g: {<<: [*key_gate, *gates]}
      beta: *betas
      initial_state: *given_state
      cu_seqlens: *offsets
      A_log: *rates
      dt_bias: {<<: *key_bias, optional: true}
    outputs: *outputs
  backward: {op: KDABwdOp, saves: [q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias]}
  roofline: *delta_flops
  workloads: *kda_rows

KDABwdOp:
  <<: *op
  signature:
    <<: *kda
    params: *kda_params
    inputs:
      grad_o: *v
      q: *q
      k: *k
      v: *v
      g: {<<: [*key_gate, *gates]}
      beta: *betas
      initial_state: *given_state
      cu_seqlens: *offsets
      A_log: *rates
      dt_bias: {<<: *key_bias, optional: true}
      grad_final_state: *given_state
    outputs:
      grad_q: *q
      grad_k: *q
      grad_v: *v
      grad_g: *key_gate
      grad_beta: *beta
      grad_initial_state: *grad_state
      grad_A_log: *grad_rate
      grad_dt_bias: {<<: *key_bias, nullable: not present(dt_bias)}
  roofline: *delta_grad_flops
  workloads: *kda_rows

_gla:
  signature: &gla
    <<: *signature
    forall: {<<: *sizes, TG: *real, I: *index}
    shape_rules: &plain_rules [*heads, *key_size, *value_size, *packed]
  params: &gla_params {scale: *scale, state_v_first: *off}
  heads: &gla_heads {H: 32, R: 1, K: 128, V: 128, T: bfloat16, TG: bfloat16}
  rows: &gla_rows
    - {<<: *gla_heads, L: 1, S: 2048, some: [initial_state], label: 32-heads-1x2048}
    - {<<: *gla_heads, L: 1, S: 8192, label: 32-heads-1x8192}
    - {<<: *gla_heads, L: 1, S: 32768, label: 32-heads-1x32768}
    - {<<: *gla_heads, L: 8, S: 1024, label: 32-heads-8x1024}
    - {<<: [*ragged, *gla_heads], label: 32-heads-12-of-16384}

GLAFwdOp:
  <<: *op
  signature:
    <<: *gla
    params: {<<: *gla_params, output_final_state: *output_final_state}
    inputs: {q: *q, k: *q, v: *v, g: {<<: [*key_gate, *gates]}, initial_state: *given_state, cu_seqlens: *offsets}
    outputs: *outputs
  backward: {op: GLABwdOp, saves: [q, k, v, g, initial_state, cu_seqlens]}
  roofline: {flops: "4 * L * S * H * R * K * V"}
  workloads: *gla_rows

GLABwdOp:
  <<: *op
  signature:
    <<: *gla
    params: *gla_params
    inputs:
      grad_o: *v
      q: *q
      k: *q
      v: *v
      g: {<<: [*key_gate, *gates]}
      initial_state: *given_state
      cu_seqlens: *offsets
      grad_final_state: *given_state
    outputs: {grad_q: *q, grad_k: *q, grad_v: *v, grad_g: *key_gate, grad_initial_state: *grad_state}
  roofline: {flops: "10 * L * S * H * R * K * V"}
  workloads: *gla_rows

_delta_net:
  signature: &delta_net
    <<: *signature
    forall: {<<: *sizes, TB: *real, I: *index}
    shape_rules: [*heads, *key_size, *value_size, *packed, *doubled]
  params: &delta_net_params
    scale: *scale
    use_qk_l2norm_in_kernel: *off
    use_beta_sigmoid_in_kernel: *off
    allow_neg_eigval: *off
    state_v_first: *off
  heads: &delta_net_heads {H: 16, R: 1, K: 128, V: 128, T: bfloat16, TB: bfloat16, use_qk_l2norm_in_kernel: true}
  rows: &delta_net_rows
    - {<<: *delta_net_heads, L: 1, S: 2048, use_beta_sigmoid_in_kernel: true, some: [initial_state], label: 1.3b-1x2048}
    - {<<: *delta_net_heads, L: 1, S: 8192, label: 1.3b-1x8192}
    - {<<: *delta_net_heads, L: 1, S: 32768, label: 1.3b-1x32768}
    - {<<: *delta_net_heads, L: 8, S: 1024, label: 1.3b-8x1024}
    - {<<: [*ragged, *delta_net_heads], label: 1.3b-12-of-16384}

DeltaNetFwdOp:
  <<: *op
  signature:
    <<: *delta_net
    params: {<<: *delta_net_params, output_final_state: *output_final_state}
    inputs: {q: *q, k: *k, v: *v, beta: *betas, initial_state: *given_state, cu_seqlens: *offsets}
    outputs: *outputs
  backward: {op: DeltaNetBwdOp, saves: [q, k, v, beta, initial_state, cu_seqlens]}
  roofline: *delta_flops
  workloads: *delta_net_rows

DeltaNetBwdOp:
  <<: *op
  signature:
    <<: *delta_net
    params: *delta_net_params
    inputs:
      grad_o: *v
      q: *q
      k: *k
      v: *v
      beta: *betas
      initial_state: *given_state
      cu_seqlens: *offsets
      grad_final_state: *given_state
    outputs: {grad_q: *q, grad_k: *q, grad_v: *v, grad_beta: *beta, grad_initial_state: *grad_state}
  roofline: *delta_grad_flops
  workloads: *delta_net_rows
