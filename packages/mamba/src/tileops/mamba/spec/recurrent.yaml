format: 1

# Each of Batch sequences has one token. G groups, which share B and C, have R heads each. A head has P channels, a
# channel has N states, and the pool has Z slots.
_shared:
  float: &float "DType[float16 | bfloat16 | float32]"
  x: &x {dtype: T, shape: "[Batch, G * R, P]"}
  projection: &projection {dtype: T, shape: "[Batch, G, N]"}
  mamba2: &mamba2
    {dt_softplus: true, T: bfloat16, F: float32, TA: float32, TD: bfloat16, TB: bfloat16, I: int32,
     some: [D, dt_bias, slots]}
  nemotron: &nemotron {<<: *mamba2, G: 8, R: 8, P: 64, N: 128}
  jamba: &jamba {<<: *mamba2, G: 1, R: 1, P: 8192, N: 16, per_channel: true, TB: float32, some: [D, z, dt_bias]}

SSDRecurrentFwdOp:
  family: mamba
  status: implemented
  signature:
    forall:
      {Batch: Dim, G: Dim, R: Dim, P: Dim, N: Dim, Z: Dim, T: *float, F: "DType[float32 | float16 | bfloat16]",
       TA: *float, TD: *float, TB: *float, I: "DType[int32 | int64]"}
    splits: [G]
    params:
      dt_softplus: {type: bool, default: false}
      dt_min: {type: "float | None", default: null, kw_only: true}
      dt_max: {type: "float | None", default: null, kw_only: true}
      A_is_log: {type: bool, default: false, kw_only: true}
      per_channel: {type: bool, default: false, kw_only: true}
    let:
      channels: (P,) if per_channel else ()
      states: (P, N) if per_channel else ()
    shape_rules:
      - G > 0 and G * R <= 4096
      - 0 < N <= 512 and N % 4 == 0
      - present(slots) or Z >= Batch
      - dt_min is None or dt_max is None or dt_min <= dt_max
    inputs:
      A: {dtype: TA, shape: "[G * R, *states]", values: "uniform(-2, -0.01)"}
      dt: {dtype: T, shape: "[Batch, G * R, *channels]", values: "uniform(-4, 1) if dt_softplus else uniform(0, 1)"}
      x: *x
      B: *projection
      C: *projection
      state: {dtype: F, shape: "[Z, G * R, P, N]", mutated: true}
      D: {dtype: TD, shape: "[G * R, *channels]", optional: true}
      z: {<<: *x, optional: true}
      dt_bias: {dtype: TB, shape: "[G * R, *channels]", optional: true, values: "uniform(0, 1)"}
      slots: {dtype: I, shape: "[Batch]", optional: true, values: "distinct(-1, max(Z, Batch))"}
    outputs: {y: *x}
  roofline:
    flops: "0"  # It is memory-bound.
    bytes: "2 * Batch * G * (R * P * (N * itemsize(F) + itemsize(T)) + N * itemsize(T))"
  workloads:
    - {<<: *nemotron, Batch: 32, Z: 64, dt_min: 0.05, dt_max: 1.0, label: nemotron-3-nano-32}
    - {<<: *nemotron, Batch: 1, Z: 1, A_is_log: true, some: [D, dt_bias], label: nemotron-3-nano-1}
    - {<<: *nemotron, Batch: 256, Z: 256, label: nemotron-3-nano-256}
    - {<<: *mamba2, Batch: 32, Z: 64, G: 1, R: 48, P: 64, N: 128, label: granite-4-h-tiny-32}
    - {<<: *mamba2, Batch: 32, Z: 64, G: 1, R: 24, P: 128, N: 256, label: falcon-h1-7b-32}
    - {<<: *jamba, Batch: 64, Z: 64, label: jamba-64}
