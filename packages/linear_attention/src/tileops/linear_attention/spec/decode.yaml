format: 1

# Each of B sequences has one token. H key heads of size K serve R value heads of size V each. The pool has P slots.
_decode:
  op: &op {family: linear_attention, status: implemented}
  real: &real "DType[float32 | float16 | bfloat16]"
  signature: &signature
    forall:
      {B: Dim, H: Dim, R: Dim, K: Dim, V: Dim, P: Dim, T: "DType[bfloat16 | float16 | float32]",
       TG: *real, TB: *real, TA: *real, TD: *real, I: "DType[int32 | int64]"}
    let: {head: "(V, K) if state_v_first else (K, V)"}
    splits: [H]
    outputs: {o: &v {dtype: T, shape: "[B, H * R, V]"}}
  params: &params
    scale: {type: float | None, default: null}
    use_qk_l2norm_in_kernel: &off {type: bool, default: false}
    use_beta_sigmoid_in_kernel: *off
    allow_neg_eigval: *off
    state_v_first: *off
    use_gate_in_kernel: *off
  rules:
    - &heads H > 0 and R > 0
    - &key_size K % 8 == 0 and 0 < K <= 256
    - &value_size V % 8 == 0 and 0 < V <= 512
    - &pool present(slots) or P >= B
    - &doubled use_beta_sigmoid_in_kernel or not allow_neg_eigval
    - &fused_gate use_gate_in_kernel or not (present(A_log) or present(dt_bias))
  q: &q {dtype: T, shape: "[B, H, K]"}
  k: &k {<<: *q, values: "uniform(-0.1, 0.1)"}  # The delta rule diverges on long keys.
  gate: &gate {dtype: TG, values: "uniform(-3, 3) if use_gate_in_kernel else uniform(-1, 0)"}
  beta: &beta {dtype: TB, shape: "[B, H * R]", values: "uniform(0, 1)"}
  state: &state {dtype: float32, shape: "[P, H * R, *head]", mutated: true}
  slots: &slots {dtype: I, shape: "[B]", optional: true, values: "distinct(-1, max(P, B))"}
  rate: &rate {dtype: TA, shape: "[H * R]", optional: true, values: "uniform(-4, 0)"}
  roofline: &roofline
    flops: "0"  # They are memory-bound.
    bytes: "2 * B * H * (4 * R * K * V + (K + R * V) * itemsize(T))"
  qwen: &qwen {H: 16, R: 2, K: 128, V: 128, T: bfloat16, TG: float32, TB: bfloat16, use_qk_l2norm_in_kernel: true}
  served: &served
    {<<: *qwen, TG: bfloat16, TA: float32, TD: float32, I: int32, use_gate_in_kernel: true,
     use_beta_sigmoid_in_kernel: true, some: [slots, A_log, dt_bias]}

GDNDecodeFwdOp:
  <<: *op
  signature:
    <<: *signature
    params: *params
    shape_rules: [*heads, *key_size, *value_size, *pool, *doubled, *fused_gate]
    inputs:
      q: *q
      k: *k
      v: *v
      g: {<<: *gate, shape: "[B, H * R]"}
      beta: *beta
      state: *state
      slots: *slots
      A_log: *rate
      dt_bias: {dtype: TD, shape: "[H * R]", optional: true}
  roofline: *roofline
  workloads:
    - {<<: *served, B: 32, P: 64, label: qwen3.5-9b-32}
    - {<<: *served, B: 1, P: 4, label: qwen3.5-9b-1}
    - {<<: *served, B: 256, P: 256, label: qwen3.5-9b-256}
    - {<<: *qwen, B: 32, P: 32, label: qwen3.5-9b-unfused-32}
    - {<<: *served, R: 3, B: 64, P: 64, state_v_first: true, label: qwen3.5-27b-v-first-64}
    - {<<: *served, H: 30, R: 1, K: 96, V: 192, B: 64, P: 64, allow_neg_eigval: true, label: olmo-hybrid-64}

KDADecodeFwdOp:
  <<: *op
  signature:
    <<: *signature
    params: {<<: *params, lower_bound: {type: float | None, default: null}}
    shape_rules:
      - *heads
      - *key_size
      - *value_size
      - *pool
      - *doubled
      - *fused_gate
      - lower_bound is None or (use_gate_in_kernel and -1e30 < lower_bound < 0)
    inputs:
      q: *q
      k: *k
      v: *v
      g: {<<: *gate, shape: "[B, H * R, K]"}
      beta: *beta
      state: *state
      slots: *slots
      A_log: *rate
      dt_bias: {dtype: TD, shape: "[H * R * K]", optional: true}
  roofline: *roofline
  workloads:
    - {<<: *served, H: 32, R: 1, B: 32, P: 64, label: kimi-linear-32}
    - {<<: *served, H: 32, R: 1, B: 1, P: 4, label: kimi-linear-1}
    - {<<: *qwen, H: 32, R: 1, B: 256, P: 256, label: kimi-linear-unfused-256}
    - {<<: *served, H: 64, R: 1, B: 64, P: 64, state_v_first: true, lower_bound: -5.0, label: glm-5.3-flash-64}
