_matrix: &matrix {dtype: T, shape: "[M, N]"}
_forall: &forall {M: Dim, N: Dim, T: "DType[float32 | bfloat16]"}

ScaleFwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    params:
      factor: {type: float, default: 2.0}
    inputs:
      x: *matrix
      bias: {dtype: T, shape: "[N]", optional: true}
    outputs:
      y: *matrix
  backward: {op: ScaleBwdOp, saves: []}
  workloads:
    - {M: 64, N: 512, some: [bias], dtype_cases: [{T: float32}, {T: bfloat16}], label: wide}
    - {M: 1, N: 16, factor: 3.0, dtype_cases: [{T: float32}], label: row}
  roofline: {flops: "2 * M * N"}

ScaleBwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    params:
      factor: {type: float, default: 2.0}
      needs_bias: {type: bool, default: false}
    inputs:
      grad_y: *matrix
    outputs:
      grad_x: *matrix
      grad_bias: {dtype: T, shape: "[N]", nullable: not needs_bias}
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "2 * M * N"}

AccumulateFwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    inputs:
      total: {dtype: T, shape: "[M, N]", mutated: true}
      x: *matrix
    outputs: {}
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "M * N"}

SquareFwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    inputs:
      x: *matrix
      calls: {dtype: float32, shape: "[1]", mutated: true, optional: true}
    outputs:
      y: *matrix
      peak: {dtype: T, shape: "[M]"}
  backward: {op: SquareBwdOp, saves: [x]}
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "M * N"}

SquareBwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    inputs:
      grad_y: *matrix
      x: *matrix
    outputs:
      grad_x: *matrix
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "2 * M * N"}

TwiceFwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    params:
      factor: {type: float, default: 2.0}
    inputs:
      x: *matrix
    outputs:
      y: *matrix
  composition:
    - {name: first, op: ScaleFwdOp}
    - {name: second, op: ScaleFwdOp}
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "2 * M * N"}

ViewFwdOp:
  family: toy
  status: implemented
  signature:
    forall: *forall
    params:
      axes: {type: "tuple[int, ...]", default: [1, 0]}
      dtype: {type: "dtype | None", default: null}
    inputs:
      x: *matrix
    outputs:
      y: {dtype: T, shape: "[N, M]"}
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "0"}

PlannedFwdOp:
  family: toy
  status: spec-only
  signature:
    forall: *forall
    inputs:
      x: *matrix
    outputs:
      y: *matrix
  workloads:
    - {M: 4, N: 8, dtype_cases: [{T: float32}], label: small}
  roofline: {flops: "0"}
