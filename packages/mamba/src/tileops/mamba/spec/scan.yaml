format: 1

# Batch rows have S tokens; with cu_seqlens, one row holds Q sequences. G groups, which share B and C, have E
# channels each, and a channel has N states.
_shared:
  op: &op {family: mamba, status: implemented}
  float: &float "DType[float16 | bfloat16 | float32]"
  signature: &signature
    forall: {Batch: Dim, S: Dim, Q: Dim, G: Dim, E: Dim, N: Dim, T: *float, I: "DType[int32 | int64]"}
    splits: [G]
    params: {delta_softplus: {type: bool, default: false}}
    let: {sequences: Q if present(cu_seqlens) else Batch}
    shape_rules:
      - 0 < G <= 64
      - 0 < N <= 32
      - not present(cu_seqlens) or (Batch == 1 and Q > 0)
  u: &u {dtype: T, shape: "[Batch, S, G * E]"}
  projection: &projection {dtype: T, shape: "[Batch, S, G, N]"}
  decay: &decay {dtype: float32, shape: "[G * E, N]"}
  channel: &channel {dtype: float32, shape: "[G * E]"}
  states: &states {dtype: float32, shape: "[sequences, G * E, N]"}
  inputs: &inputs
    u: *u
    delta: {<<: *u, values: "uniform(-4, 1) if delta_softplus else uniform(0, 1)"}
    A: {<<: *decay, values: "uniform(-2, -0.01)"}
    B: *projection
    C: *projection
    D: {<<: *channel, optional: true}
    z: {<<: *u, optional: true}
    delta_bias: {<<: *channel, optional: true, values: "uniform(0, 1)"}
    initial_states: {<<: *states, optional: true}
    cu_seqlens:
      dtype: I
      shape: "[Q + 1]"
      optional: true
      values: "[S * q * (q + 1) // (Q * (Q + 1)) for q in range(Q + 1)]"
      requires:
        - entry == 0 if at[0] == 0 else entry >= cu_seqlens[at[0] - 1]
        - at[0] < Q or entry == S
  jamba: &jamba {G: 1, E: 8192, N: 16, Q: 1, delta_softplus: true, T: bfloat16, I: int32, some: [D, z, delta_bias]}
  workloads: &workloads
    - {<<: *jamba, Batch: 1, S: 2048, label: jamba-1x2048}
    - {<<: *jamba, Batch: 8, S: 512, E: 5120, label: mamba-2.8b-8x512}
    - {<<: *jamba, Batch: 1, S: 2048, Q: 8, some: [D, z, delta_bias, initial_states, cu_seqlens], label: jamba-packed-2048}

SelectiveScanFwdOp:
  <<: *op
  signature:
    <<: *signature
    inputs: *inputs
    outputs: {y: *u, final_states: *states}
  backward: {op: SelectiveScanBwdOp, saves: [u, delta, A, B, C, D, z, delta_bias, initial_states, cu_seqlens]}
  roofline: {flops: "7 * Batch * S * G * E * N"}
  workloads: *workloads

SelectiveScanBwdOp:
  <<: *op
  signature:
    <<: *signature
    inputs: {grad_y: *u, <<: *inputs, grad_final_states: {<<: *states, optional: true}}
    outputs:
      grad_u: *u
      grad_delta: *u
      grad_A: *decay
      grad_B: *projection
      grad_C: *projection
      grad_D: {<<: *channel, nullable: not present(D)}
      grad_z: {<<: *u, nullable: not present(z)}
      grad_delta_bias: {<<: *channel, nullable: not present(delta_bias)}
      grad_initial_states: {<<: *states, nullable: not present(initial_states)}
  roofline: {flops: "20 * Batch * S * G * E * N"}
  workloads: *workloads
