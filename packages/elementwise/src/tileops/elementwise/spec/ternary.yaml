format: 1

# An optional input and the param beside it are the tensor and the scalar form of one operand.
_shared:
  op: &op {family: elementwise, status: implemented, roofline: {flops: "0"}}
  floats: &floats "DType[float16 | bfloat16 | float32]"
  numbers: &numbers "DType[float16 | bfloat16 | float32 | uint8 | int8 | int16 | int32 | int64]"
  any: &any "DType[float16 | bfloat16 | float32 | bool | uint8 | int8 | int16 | int32 | int64]"
  scalar: &scalar {type: "bool | int | float | None", default: null, kw_only: true}
  bound: &bound {type: "int | float | None", default: null}
  x: &x {dtype: T, shape: "[*X]"}
  rows: &rows [8192, 4096]

WhereFwdOp:
  <<: *op
  ref_api: torch.where
  backward: {saves: [condition]}
  signature:
    forall: {X: Shape, Y: Shape, Z: Shape, T: *any, U: *any}
    splits: &together [[X, Y, Z]]
    params: {if_true: *scalar, if_false: *scalar}
    inputs:
      condition: {dtype: bool, shape: "[*Z]"}
      x: {<<: *x, optional: present(if_true)}
      other: {dtype: U, shape: "[*Y]", optional: present(if_false)}
    outputs:
      y:
        dtype: result_type((T, X) if present(x) else if_true, (U, Y) if present(other) else if_false)
        shape: "[*broadcast(Z, X if present(x) else (), Y if present(other) else ())]"
    shape_rules: [present(x) != present(if_true), present(other) != present(if_false)]
  workloads:
    - {X: *rows, Y: *rows, Z: *rows, T: bfloat16, U: bfloat16, some: [x, other], label: prefill}
    - {X: [32, 151936], Z: [32, 151936], if_false: -1e9, T: float32, some: [x], label: logits-32}

ClampFwdOp:
  <<: *op
  ref_api: torch.clamp
  backward: {saves: [x, low, high]}
  signature:
    forall: {X: Shape, Y: Shape, Z: Shape, T: *numbers, U: *numbers, V: *numbers}
    splits: *together
    params: {min: *bound, max: *bound}
    inputs:
      x: *x
      low: {dtype: U, shape: "[*Y]", optional: true}
      high: {dtype: V, shape: "[*Z]", optional: true}
    outputs:
      y:
        dtype: result_type((T, X), (U, Y) if present(low) else min, (V, Z) if present(high) else max)
        shape: "[*broadcast(X, Y if present(low) else (), Z if present(high) else ())]"
    shape_rules:
      - (present(low) or present(high)) != (present(min) or present(max))
  workloads:
    - {X: *rows, min: -1.5, max: 1.5, T: bfloat16, label: prefill}

LerpFwdOp:
  <<: *op
  ref_api: torch.lerp
  backward: {saves: [x, end, weight]}
  signature:
    forall: {X: Shape, Y: Shape, Z: Shape, T: *floats}
    splits: *together
    params: {scalar: {type: "float | None", default: null, kw_only: true}}
    inputs:
      x: *x
      end: {dtype: T, shape: "[*Y]"}
      weight: {dtype: T, shape: "[*Z]", optional: present(scalar)}
    outputs: {y: {dtype: T, shape: "[*broadcast(X, Y, Z if present(weight) else ())]"}}
    shape_rules: [present(weight) != present(scalar)]
  workloads:
    - {X: [4096, 4096], Y: [4096, 4096], scalar: 0.001, T: float32, label: moving-average}

MaskedFillFwdOp:
  <<: *op
  ref_api: torch.masked_fill
  backward: {saves: [mask]}
  signature:
    forall: {X: Shape, Z: Shape, T: *any}
    splits: [[X, Z]]
    params: {value: {type: "bool | int | float"}}
    inputs: {x: *x, mask: {dtype: bool, shape: "[*Z]"}}
    outputs: {y: {dtype: T, shape: "[*broadcast(X, Z)]"}}
  workloads:
    - {X: [2, 32, 1024, 1024], Z: [1024, 1024], value: -100, T: bfloat16, label: causal-scores}

MaskedFillTensorFwdOp:
  <<: *op
  ref_api: torch.masked_fill
  backward: {saves: [mask]}
  signature:
    forall: {X: Shape, Z: Shape, T: *any}
    splits: [[X, Z]]
    inputs: {x: *x, mask: {dtype: bool, shape: "[*Z]"}, value: {dtype: T, shape: "[]"}}
    outputs: {y: {dtype: T, shape: "[*broadcast(X, Z)]"}}
  workloads:
    - {X: [2, 32, 1024, 1024], Z: [1024, 1024], T: bfloat16, label: causal-scores}
