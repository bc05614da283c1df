format: 1

# The second operand is the tensor `other`, or else the param `scalar`.
_shared:
  op: &op {family: elementwise, status: implemented, roofline: {flops: "0"}}
  numbers: &numbers "DType[float16 | bfloat16 | float32 | uint8 | int8 | int16 | int32 | int64]"
  any: &any "DType[float16 | bfloat16 | float32 | bool | uint8 | int8 | int16 | int32 | int64]"
  bits: &bits "DType[int32 | bool | uint8 | int8 | int16 | int64]"
  of_numbers: &of_numbers {X: Shape, Y: Shape, T: *numbers, U: *numbers}
  scalar: &scalar {type: "bool | int | float | None", default: null, kw_only: true}
  x: &x {dtype: T, shape: "[*X]"}
  other: &other {dtype: U, shape: "[*Y]", optional: present(scalar)}
  divided: &divided
    x: *x
    other: {<<: *other, values: "uniform(0.5, 2) if is_float(U) else randint(1, 9)"}
  one_of: &one_of present(other) != present(scalar)
  binary: &binary
    forall: {X: Shape, Y: Shape, T: *any, U: *any}
    params: {scalar: *scalar}
    inputs: {x: *x, other: *other}
    let:
      S: broadcast(X, Y) if present(other) else X
      D: result_type((T, X), (U, Y) if present(other) else scalar)
    outputs: {y: {dtype: D, shape: "[*S]"}}
    shape_rules: [*one_of]
    splits: [[X, Y]]
  scaled: &scaled
    <<: *binary
    params: {alpha: {type: "int | float", default: 1}, scalar: *scalar}
    shape_rules: [*one_of, is_float(D) or alpha % 1 == 0]
  bf16: &bf16 {T: bfloat16, U: bfloat16, some: [other]}
  prefill: &prefill {<<: *bf16, X: [8192, 4096], Y: [8192, 4096], label: prefill}
  decode: &decode {<<: *bf16, X: [32, 4096], Y: [32, 4096], label: decode-32}
  plain: &plain {<<: *op, signature: *binary, backward: {saves: [x, other]}, workloads: [*prefill]}
  dividing: &dividing {<<: *plain, signature: {<<: *binary, forall: *of_numbers, inputs: *divided}}
  comparison: &comparison
    <<: *op
    signature: {<<: *binary, outputs: {y: {dtype: bool, shape: "[*S]"}}}
    workloads: [*prefill]
  logical: &logical
    <<: *comparison
    workloads: [{X: [8192, 8192], Y: [8192, 8192], T: bool, U: bool, some: [other], label: masks}]
  bitwise: &bitwise
    <<: *op
    signature:
      <<: *binary
      forall: {X: Shape, Y: Shape, T: *bits, U: *bits}
      shape_rules: [*one_of, not is_float(D)]
    workloads: [{X: [4096, 4096], Y: [4096, 4096], T: int32, U: int32, some: [other], label: packed}]

AddFwdOp:
  <<: *op
  ref_api: torch.add
  signature: *scaled
  backward: {saves: []}
  workloads:
    - *prefill
    - *decode
    - {<<: *bf16, X: [1, 8192], Y: [1, 8192], label: decode-1}
    - {<<: *bf16, X: [8192, 3584], Y: [3584], label: bias}
    - {<<: *bf16, X: [1024, 50257], Y: [50257], label: odd-bias}
    - {<<: *bf16, X: [4, 16, 1024, 1024], Y: [4, 1, 1024, 1024], label: attention-mask}
    - {X: [8192, 4096], Y: [8192, 4096], T: float32, U: bfloat16, some: [other], label: prefill}
SubFwdOp: {<<: *plain, ref_api: torch.sub, signature: {<<: *scaled, forall: *of_numbers}, backward: {saves: []}}
MulFwdOp:
  <<: *plain
  ref_api: torch.mul
  workloads:
    - *prefill
    - {<<: *bf16, X: [8192, 32, 128], Y: [8192, 32, 1], label: head-gates}
    - {X: [32, 151936], scalar: 1.25, T: float32, label: logits-32}
DivFwdOp:
  <<: *plain
  ref_api: torch.div
  signature:
    <<: *binary
    forall: *of_numbers
    params: {rounding_mode: {type: "Literal['trunc', 'floor'] | None", default: null}, scalar: *scalar}
    inputs: *divided
    outputs: {y: {dtype: D if is_float(D) or present(rounding_mode) else float32, shape: "[*S]"}}
PowFwdOp:
  <<: *plain
  ref_api: torch.pow
  signature:
    <<: *binary
    forall: *of_numbers
    inputs: {x: {<<: *x, values: "uniform(0.5, 2) if is_float(T) else randint(1, 9)"}, other: *other}
    shape_rules: [*one_of, is_float(D)]
  workloads: [*prefill, {X: [8192, 4096], scalar: 2, T: bfloat16, label: square}]
RemainderFwdOp: {<<: *dividing, ref_api: torch.remainder}
FloorDivideFwdOp: {<<: *dividing, ref_api: torch.floor_divide, backward: {saves: []}}
MaximumFwdOp: {<<: *plain, ref_api: torch.maximum}
MinimumFwdOp: {<<: *plain, ref_api: torch.minimum}

EqFwdOp: {<<: *comparison, ref_api: torch.eq}
NeFwdOp: {<<: *comparison, ref_api: torch.ne}
LtFwdOp: {<<: *comparison, ref_api: torch.lt}
LeFwdOp: {<<: *comparison, ref_api: torch.le}
GtFwdOp: {<<: *comparison, ref_api: torch.gt}
GeFwdOp: {<<: *comparison, ref_api: torch.ge}
LogicalAndFwdOp: {<<: *logical, ref_api: torch.logical_and}
LogicalOrFwdOp: {<<: *logical, ref_api: torch.logical_or}
LogicalXorFwdOp: {<<: *logical, ref_api: torch.logical_xor}
BitwiseAndFwdOp: {<<: *bitwise, ref_api: torch.bitwise_and}
BitwiseOrFwdOp: {<<: *bitwise, ref_api: torch.bitwise_or}
BitwiseXorFwdOp: {<<: *bitwise, ref_api: torch.bitwise_xor}

PReLUFwdOp:
  <<: *op
  ref_api: torch.nn.functional.prelu
  backward: {saves: [x, weight]}
  signature:
    forall: {X: Shape, C: Dim, T: "DType[float16 | bfloat16 | float32]"}
    inputs: {x: *x, weight: {dtype: T, shape: "[C]"}}
    outputs: {y: *x}
    shape_rules: ["C == 1 or len(X) > 1 and C == X[1]"]
  workloads:
    - {X: [128, 64, 56, 56], C: 64, T: float16, label: arcface-128}
    - {X: [16, 512, 3999], C: 1, T: float32, label: conv-tasnet-16}
