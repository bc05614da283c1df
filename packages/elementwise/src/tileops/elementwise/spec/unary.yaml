format: 1

_shared:
  op: &op {family: elementwise, status: implemented, roofline: {flops: "0"}}
  like_x: &like_x {dtype: T, shape: "[*X]"}
  mask: &mask {y: {dtype: bool, shape: "[*X]"}}
  floats: &floats
    forall: {X: Shape, T: "DType[float16 | bfloat16 | float32]"}
    inputs: {x: *like_x}
    outputs: {y: *like_x}
    splits: [X]
  prefill: &prefill {X: [8192, 4096], T: bfloat16, label: prefill}
  decode: &decode {X: [32, 4096], T: bfloat16, label: decode-32}
  unary: &unary {<<: *op, signature: *floats, backward: {saves: [x]}, workloads: [*prefill]}
  # Its derivative is a constant.
  unsaved: &unsaved {backward: {saves: []}}
  positive: &positive
    <<: *unary
    signature: {<<: *floats, inputs: {x: {<<: *like_x, values: "uniform(0.01, 10)"}}}
  signed: &signed
    <<: *unary
    signature:
      <<: *floats
      forall: {X: Shape, T: "DType[float16 | bfloat16 | float32 | int8 | int16 | int32 | int64]"}
  predicate: &predicate {<<: *op, signature: {<<: *floats, outputs: *mask}, workloads: [*prefill]}

ReluFwdOp: {<<: *unary, ref_api: torch.relu}
GeluFwdOp:
  <<: *unary
  ref_api: torch.nn.functional.gelu
  signature: {<<: *floats, params: {approximate: {type: "Literal['none', 'tanh']", default: none}}}
  workloads:
    - *prefill
    - *decode
    - {X: [1, 8192], T: bfloat16, label: decode-1}
    - {X: [8192, 3584], approximate: tanh, T: float16, label: tanh}
    - {X: [8192, 4096], T: float32, label: prefill}
SiluFwdOp: {<<: *unary, ref_api: torch.nn.functional.silu, workloads: [*prefill, *decode]}
SigmoidFwdOp: {<<: *unary, ref_api: torch.sigmoid}
TanhFwdOp:
  <<: *unary
  ref_api: torch.tanh
  workloads: [*prefill, {X: [1, 151936], T: float32, label: logits-1}]
LeakyReluFwdOp:
  <<: *unary
  ref_api: torch.nn.functional.leaky_relu
  signature: {<<: *floats, params: {negative_slope: {type: float, default: 0.01}}}
EluFwdOp:
  <<: *unary
  ref_api: torch.nn.functional.elu
  signature: {<<: *floats, params: {alpha: {type: float, default: 1.0}}}
SeluFwdOp: {<<: *unary, ref_api: torch.nn.functional.selu}
SoftplusFwdOp:
  <<: *unary
  ref_api: torch.nn.functional.softplus
  signature:
    <<: *floats
    params: {beta: {type: float, default: 1.0}, threshold: {type: float, default: 20.0}}
MishFwdOp: {<<: *unary, ref_api: torch.nn.functional.mish}
HardswishFwdOp: {<<: *unary, ref_api: torch.nn.functional.hardswish}
HardsigmoidFwdOp: {<<: *unary, ref_api: torch.nn.functional.hardsigmoid}
HardtanhFwdOp:
  <<: *unary
  ref_api: torch.nn.functional.hardtanh
  signature:
    <<: *floats
    params: {min_val: {type: float, default: -1.0}, max_val: {type: float, default: 1.0}}
    shape_rules: [min_val <= max_val]

ExpFwdOp: {<<: *unary, ref_api: torch.exp}
Expm1FwdOp: {<<: *unary, ref_api: torch.expm1}
LogFwdOp: {<<: *positive, ref_api: torch.log}
Log1pFwdOp: {<<: *positive, ref_api: torch.log1p}
SqrtFwdOp: {<<: *positive, ref_api: torch.sqrt}
RsqrtFwdOp: {<<: *positive, ref_api: torch.rsqrt}
ReciprocalFwdOp: {<<: *positive, ref_api: torch.reciprocal}
AbsFwdOp: {<<: *signed, ref_api: torch.abs}
NegFwdOp: {<<: [*unsaved, *signed], ref_api: torch.neg}
SignFwdOp: {<<: [*unsaved, *signed], ref_api: torch.sign}
SinFwdOp: {<<: *unary, ref_api: torch.sin}
CosFwdOp: {<<: *unary, ref_api: torch.cos}
ErfFwdOp: {<<: *unary, ref_api: torch.erf}
FloorFwdOp: {<<: [*unsaved, *unary], ref_api: torch.floor}
CeilFwdOp: {<<: [*unsaved, *unary], ref_api: torch.ceil}
RoundFwdOp:
  <<: [*unsaved, *unary]
  ref_api: torch.round
  signature:
    <<: *floats
    params: {decimals: {type: int, default: 0, kw_only: true}}
    shape_rules: [abs(decimals) <= 38]
TruncFwdOp: {<<: [*unsaved, *unary], ref_api: torch.trunc}
IsnanFwdOp: {<<: *predicate, ref_api: torch.isnan}
IsinfFwdOp: {<<: *predicate, ref_api: torch.isinf}
IsfiniteFwdOp: {<<: *predicate, ref_api: torch.isfinite}
NanToNumFwdOp:
  <<: *unary
  ref_api: torch.nan_to_num
  signature:
    <<: *floats
    params:
      nan: {type: "float | None", default: 0.0}
      posinf: {type: "float | None", default: null}
      neginf: {type: "float | None", default: null}

LogicalNotFwdOp:
  <<: *op
  ref_api: torch.logical_not
  signature:
    <<: *floats
    forall: {X: Shape, T: "DType[bool | float16 | bfloat16 | float32 | uint8 | int8 | int16 | int32 | int64]"}
    outputs: *mask
  workloads: [{X: [8192, 8192], T: bool, label: mask}]
BitwiseNotFwdOp:
  <<: *op
  ref_api: torch.bitwise_not
  signature: {<<: *floats, forall: {X: Shape, T: "DType[int32 | bool | uint8 | int8 | int16 | int64]"}}
  workloads: [{X: [4096, 4096], T: int32, label: packed}]
