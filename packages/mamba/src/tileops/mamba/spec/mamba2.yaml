format: 1

# Rows of S tokens, or one row that packs Q sequences. G groups of B and C, of size N, serve R heads of size P each.
_mamba2:
  op: &op {family: mamba, status: implemented}
  real: &real "DType[float32 | float16 | bfloat16]"
  signature: &signature
    forall:
      {Rows: Dim, S: Dim, Q: Dim, G: Dim, R: Dim, P: Dim, N: Dim, T: "DType[float16 | bfloat16]",
       TS: *real, TA: *real, TB: *real, TD: *real, I: &index "DType[int32 | int64]", J: *index}
    let: {M: Q if present(cu_seqlens) else Rows}
    splits: [G]
    shape_rules:
      - G > 0 and R > 0
      - N % 8 == 0 and 0 < N <= 256
      - P % 8 == 0 and 0 < P <= 512
      - not present(cu_seqlens) or Rows == 1
      - dt_max is None or dt_min <= dt_max
  params: &params
    dt_softplus: {type: bool, default: true}
    dt_min: {type: float, default: 0.0}
    dt_max: {type: float | None, default: null}
  x: &x {dtype: T, shape: "[Rows, S, G * R, P]"}
  dt: &dt {dtype: TS, shape: "[Rows, S, G * R]"}
  rate: &rate {dtype: TA, shape: "[G * R]"}
  projection: &projection {dtype: T, shape: "[Rows, S, G, N]"}
  bias: &bias {dtype: TB, shape: "[G * R]"}
  skip: &skip {dtype: TD, shape: "[G * R]"}
  state: &state {dtype: float32, shape: "[M, G * R, P, N]"}
  steps: &steps {<<: *dt, values: "uniform(-2, 1)"}
  rates: &rates {<<: *rate, values: "uniform(-0.3, 0)"}
  offsets: &offsets
    dtype: I
    shape: "[Q + 1]"
    optional: true
    values: "[S * q * (q + 1) // max(Q * (Q + 1), 1) for q in range(Q + 1)]"
    requires:
      - entry == 0 if at[0] == 0 else entry >= cu_seqlens[at[0] - 1]
      - entry <= S
  documents: &documents {dtype: J, shape: "[Rows, S]", optional: true, values: "[s // 50 for s in range(S)]"}
  model: &model {T: bfloat16, TS: bfloat16, TA: float32, TB: bfloat16, TD: bfloat16, some: [dt_bias, D]}
  nemotron: &nemotron {<<: *model, G: 8, R: 8, P: 64, N: 128}
  rows: &rows
    - {<<: *nemotron, Rows: 1, S: 2048, dt_min: 0.001, some: [dt_bias, initial_states, D], label: nemotron-3-nano-1x2048}
    - {<<: *nemotron, Rows: 1, S: 8192, label: nemotron-3-nano-1x8192}
    - {<<: *nemotron, Rows: 1, S: 32768, label: nemotron-3-nano-1x32768}
    - {<<: *nemotron, Rows: 8, S: 1024, label: nemotron-3-nano-8x1024}
    - {<<: *nemotron, Rows: 1, S: 16384, Q: 12, I: int32, some: [dt_bias, D, cu_seqlens], label: nemotron-3-nano-12-of-16384}
    - {<<: *model, G: 1, R: 48, P: 64, N: 128, Rows: 1, S: 8192, label: granite-4.0-h-tiny-1x8192}
    - {<<: *model, G: 1, R: 48, P: 32, N: 128, Rows: 1, S: 8192, label: granite-4.0-h-350m-1x8192}
    - {<<: *model, G: 1, R: 24, P: 128, N: 256, Rows: 1, S: 8192, label: falcon-h1-7b-1x8192}

Mamba2FwdOp:
  <<: *op
  signature:
    <<: *signature
    params: {<<: *params, output_final_states: {type: bool, default: true}}
    inputs:
      x: *x
      dt: *steps
      A: *rates
      B: *projection
      C: *projection
      dt_bias: {<<: *bias, optional: true}
      initial_states: {<<: *state, optional: true}
      D: {<<: *skip, optional: true}
      cu_seqlens: *offsets
      seq_idx: *documents
    outputs: {y: *x, final_states: {<<: *state, nullable: not output_final_states}}
  backward: {op: Mamba2BwdOp, saves: [x, dt, A, B, C, dt_bias, initial_states, D, cu_seqlens, seq_idx]}
  # What the token-by-token recurrence takes. Chunks take more.
  roofline: {flops: "4 * Rows * S * G * R * P * N"}
  workloads: *rows

Mamba2BwdOp:
  <<: *op
  signature:
    <<: *signature
    params: *params
    inputs:
      grad_y: *x
      x: *x
      dt: *steps
      A: *rates
      B: *projection
      C: *projection
      dt_bias: {<<: *bias, optional: true}
      initial_states: {<<: *state, optional: true}
      D: {<<: *skip, optional: true}
      cu_seqlens: *offsets
      seq_idx: *documents
      grad_final_states: {<<: *state, optional: true}
    outputs:
      grad_x: *x
      grad_dt: *dt
      grad_A: *rate
      grad_B: *projection
      grad_C: *projection
      grad_dt_bias: {<<: *bias, nullable: not present(dt_bias)}
      grad_initial_states: {<<: *state, nullable: not present(initial_states)}
      grad_D: {<<: *skip, nullable: not present(D)}
  roofline: {flops: "10 * Rows * S * G * R * P * N"}
  workloads: *rows
