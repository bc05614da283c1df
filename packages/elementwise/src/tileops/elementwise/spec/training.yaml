format: 1

_shared:
  op: &op {family: elementwise, status: implemented, roofline: {flops: "0"}}
  floats: &floats "DType[float16 | bfloat16 | float32]"
  any: &any "DType[float16 | bfloat16 | float32 | bool | uint8 | int8 | int16 | int32 | int64]"
  scalar: &scalar {type: float, default: 0.0, kw_only: true}
  like_x: &like_x {dtype: T, shape: "[*X]"}
  rows: &rows [8192, 4096]

PointwiseBwdOp:
  <<: *op
  signature:
    forall: {S: Shape, X: Shape, Y: Shape, Z: Shape, D: *floats, T: *any, U: *any, V: *any}
    params:
      formula:
        type: >-
          Literal['gelu', 'gelu_tanh', 'relu', 'silu', 'sigmoid', 'tanh', 'leaky_relu', 'elu', 'selu', 'softplus',
          'mish', 'hardsigmoid', 'hardswish', 'hardtanh', 'exp', 'expm1', 'log', 'log1p', 'sqrt', 'rsqrt',
          'reciprocal', 'square', 'cube', 'abs', 'neg', 'sign', 'sin', 'cos', 'erf', 'nan_to_num', 'floor', 'ceil',
          'trunc', 'round', 'round_to_fraction', 'round_to_multiple', 'add', 'sub', 'mul', 'div', 'trunc_divide',
          'floor_divide', 'pow', 'remainder', 'maximum', 'minimum', 'where', 'clamp', 'lerp']
      argument: {type: int, default: 0}
      scalar_a: *scalar
      scalar_b: *scalar
      scalar_c: *scalar
    inputs:
      grad_y: {dtype: D, shape: "[*S]"}
      a: {<<: *like_x, optional: true}
      b: {dtype: U, shape: "[*Y]", optional: true}
      c: {dtype: V, shape: "[*Z]", optional: true}
    let:
      arguments: >-
        3 if formula in ('where', 'clamp', 'lerp') else
        2 if formula in ('add', 'sub', 'mul', 'div', 'trunc_divide', 'floor_divide', 'pow', 'remainder',
        'maximum', 'minimum', 'leaky_relu') else 1
    outputs:
      grad:
        dtype: D
        shape: "[*broadcast(S, X if present(a) else (), Y if present(b) else (), Z if present(c) else ())]"
    shape_rules: [0 <= argument < arguments]
  workloads:
    - {formula: gelu, S: *rows, X: *rows, D: bfloat16, T: bfloat16, some: [a], label: gelu}
    - {formula: mul, S: [8192, 32, 128], Y: [8192, 32, 1], D: bfloat16, U: bfloat16, some: [b], label: head-gates}
    - {formula: clamp, S: *rows, X: *rows, scalar_b: -1.5, scalar_c: 1.5, D: float32, T: float32, some: [a], label: clamp}
    - {formula: div, argument: 1, S: *rows, Y: *rows, scalar_a: 2.0, D: float32, U: float32, some: [b], label: divisor}

DropoutFwdOp:
  <<: *op
  ref_api: torch.nn.functional.dropout
  signature:
    forall: {X: Shape, T: *floats}
    params: {p: {type: float, default: 0.5}}
    inputs:
      x: *like_x
      seed: {dtype: int64, shape: "[]", values: "randint(0, 4611686018427387904)"}
    outputs: {y: *like_x}
    shape_rules: [0 <= p <= 1]
  backward: {saves: [seed]}
  workloads:
    - {X: *rows, p: 0.1, T: bfloat16, label: prefill}
    - {X: *rows, p: 0.5, T: float32, label: prefill}
