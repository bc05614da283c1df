format: 1

_shared:
  op: &op {family: reduction, status: implemented, roofline: {flops: "0"}}
  from_x: &from_x {<<: *op, backward: {saves: [x]}}
  linear: &linear {<<: *op, backward: {saves: []}}
  floats: &floats {S: Shape, T: "DType[float16 | bfloat16 | float32]"}
  numbers: &numbers {S: Shape, T: "DType[float16 | bfloat16 | float32 | uint8 | int8 | int16 | int32 | int64]"}
  any: &any {S: Shape, T: "DType[float16 | bfloat16 | float32 | bool | uint8 | int8 | int16 | int32 | int64]"}
  dim: &dim {type: "int | tuple[int, ...] | None", default: null}
  keepdim: &keepdim {type: bool, default: false}
  dtype: &dtype {type: "dtype | None", default: null, kw_only: true}
  x: &x {dtype: T, shape: "[*S]"}
  # A product of standard normal values is soon 0.
  near_one: &near_one {x: {<<: *x, values: "uniform(0.97, 1.03) if is_float(T) else randint(1, 2)"}}
  y: &y {dtype: T, shape: "[*reduced(S, dim, keepdim)]"}
  let: &let
    D: &promoted dtype if present(dtype) else T if is_float(T) else int64
    # Whether no axis that is reduced is empty.
    filled: &filled all(S[d] > 0 or reduced(S, dim, true)[d] == 0 for d in range(len(S)))
  stored: &stored "D in (float16, bfloat16, float32, uint8, int8, int16, int32, int64)"
  plain: &plain {forall: *any, params: {dim: *dim, keepdim: *keepdim}, inputs: {x: *x}, outputs: {y: *y}, splits: [S]}
  total: &total
    <<: *plain
    params: {dim: *dim, keepdim: *keepdim, dtype: *dtype}
    let: *let
    outputs: {y: {<<: *y, dtype: D}}
    shape_rules: [*stored]
  extreme: &extreme
    <<: *plain
    let: {filled: *filled}
    shape_rules: [filled]
  position: &position
    <<: *extreme
    forall: *numbers
    params: {dim: {type: "int | None", default: null}, keepdim: *keepdim}
    outputs: {y: {<<: *y, dtype: int64}}
  truth: &truth
    <<: *plain
    outputs:
      y: {dtype: uint8 if T == uint8 else bool, shape: "[*(S if dim == () else reduced(S, dim, keepdim))]"}
  spread: &variance
    <<: *plain
    forall: *floats
    params:
      dim: *dim
      correction: {type: float, default: 1.0, kw_only: true}
      keepdim: {<<: *keepdim, kw_only: true}
  scan: &scan
    forall: *any
    params: {dim: {type: int}, dtype: *dtype}
    splits: [{along: S, when: (axis - dim) % len(S) != 0}]
    inputs: {x: *x}
    let: {D: *promoted}
    outputs: {y: {dtype: D, shape: "[*S]"}}
    shape_rules: [*stored, "-max(len(S), 1) <= dim < max(len(S), 1)"]
  hidden: &hidden {S: [4, 4096, 4096], dim: -1, T: bfloat16, label: hidden-16384}
  tokens: &tokens {S: [16384, 1, 4096], dim: 0, T: bfloat16, label: over-tokens}
  pooled: &pooled {S: [32, 512, 4096], dim: 1, T: float16, label: pooling}
  whole: &whole {S: [1, 16384, 4096], T: bfloat16, label: one-long-row}
  vocabulary: &vocabulary {S: [1, 1024, 151936], dim: -1, T: bfloat16, label: qwen3-vocabulary-1024}
  mask: &mask {S: [32, 1024, 4096], dim: -1, T: bool, label: mask}
  keys: &keys {<<: *mask, dim: 1, label: mask-columns}

SumFwdOp:
  <<: *linear
  ref_api: torch.sum
  signature: *total
  workloads:
    - *hidden
    - *tokens
    - *whole
    - {S: [4096, 8, 3584], dim: 1, T: bfloat16, label: over-experts}
    - {S: [32, 8, 3584], dim: 1, T: bfloat16, label: over-experts-32}
    - {S: [16384, 32, 128], dim: -1, T: bfloat16, label: heads}
    - {S: [128, 256, 3136], dim: [0, 2], T: bfloat16, label: channels}
    - {S: [1, 1, 8192], dim: -1, T: bfloat16, label: hidden-1}
MeanFwdOp:
  <<: *linear
  ref_api: torch.mean
  signature: {<<: *total, shape_rules: ["D in (float16, bfloat16, float32)"]}
  workloads:
    - {S: [1, 8192, 8192], dim: -1, T: float32, label: hidden-8192}
    - *pooled
ProdFwdOp:
  <<: *from_x
  ref_api: torch.prod
  signature: {<<: *total, inputs: *near_one}
  workloads:
    - {S: [8192, 32, 128], dim: -1, T: float32, label: heads}
    - {S: [8192, 32, 128], dim: 1, T: float32, label: over-heads}
AmaxFwdOp:
  <<: *from_x
  ref_api: torch.amax
  signature: *extreme
  workloads: [*hidden, *tokens, {S: [1, 32, 4096], dim: -1, T: bfloat16, label: hidden-32}]
AminFwdOp: {<<: *from_x, ref_api: torch.amin, signature: *extreme, workloads: [*whole, *pooled]}
ArgmaxFwdOp:
  <<: *op
  ref_api: torch.argmax
  signature: *position
  workloads:
    - *vocabulary
    - *tokens
    - {S: [1, 1, 151936], dim: -1, T: bfloat16, label: qwen3-vocabulary-1}
    - {S: [32, 1, 151936], dim: -1, T: float32, label: qwen3-vocabulary-32}
ArgminFwdOp: {<<: *op, ref_api: torch.argmin, signature: *position, workloads: [*hidden, *pooled]}
VarFwdOp: {<<: *from_x, ref_api: torch.var, signature: *variance, workloads: [*hidden, *tokens]}
StdFwdOp: {<<: *from_x, ref_api: torch.std, signature: *variance, workloads: [*whole, *pooled]}
VarMeanFwdOp:
  <<: *from_x
  ref_api: torch.var_mean
  signature: {<<: *variance, outputs: {var: *y, mean: *y}}
  workloads: [*hidden, {S: [128, 256, 3136], dim: [0, 2], correction: 0, T: bfloat16, label: channels}]
AllFwdOp: {<<: *op, ref_api: torch.all, signature: *truth, workloads: [*mask, *keys]}
AnyFwdOp: {<<: *op, ref_api: torch.any, signature: *truth, workloads: [*whole, *pooled]}
CountNonzeroFwdOp:
  <<: *op
  ref_api: torch.count_nonzero
  signature: {<<: *plain, params: {dim: *dim}, outputs: {y: {dtype: int64, shape: "[*reduced(S, dim)]"}}}
  workloads: [*mask, *keys]
VectorNormFwdOp:
  <<: *from_x
  ref_api: torch.linalg.vector_norm
  signature:
    <<: *total
    forall: *floats
    params: {ord: {type: float, default: 2.0}, dim: *dim, keepdim: *keepdim, dtype: *dtype}
    shape_rules: ["D in (T, float32)", 0 <= ord < 1e308 or filled]
  workloads: [*whole, {<<: *hidden, ord: 1}, *tokens]
ReduceBwdOp:
  <<: *op
  signature:
    forall: {<<: *floats, U: "DType[float16 | bfloat16 | float32]"}
    params:
      reduction: {type: "Literal['var', 'std', 'mean', 'prod', 'amax', 'amin', 'vector_norm']"}
      dim: *dim
      correction: {type: float, default: 1.0, kw_only: true}
      ord: {type: float, default: 2.0, kw_only: true}
    inputs:
      grad_y: &kept {dtype: U, shape: "[*reduced(S, dim, true)]"}
      x: {<<: *x, values: "uniform(0.97, 1.03) if reduction == 'prod' else uniform(-3, 3)"}
      grad_mean: {<<: *kept, optional: true}
    outputs: {grad_x: *x}
  workloads:
    - {<<: *hidden, reduction: var, U: bfloat16}
    - {<<: *pooled, reduction: mean, U: float16}
    - {S: [1, 4096, 4096], dim: -1, reduction: vector_norm, T: float32, U: float32, label: rows-4096}
    - {S: [4, 512, 4096], dim: 1, reduction: amax, T: bfloat16, U: bfloat16, label: max-pooling}

CumsumFwdOp:
  <<: *linear
  ref_api: torch.cumsum
  signature: *scan
  workloads:
    - {S: [1, 8192, 4096], dim: -1, T: float32, label: rows-8192}
    - {S: [1, 262144, 128], dim: -1, T: bfloat16, label: short-rows}
    - {S: [1, 1, 33554432], dim: -1, T: float32, label: one-long-row}
    - {S: [256, 1, 151936], dim: -1, T: float32, label: qwen3-vocabulary-256}
    - {S: [1, 1, 151936], dim: -1, T: float32, label: qwen3-vocabulary-1}
    - {S: [8192, 1, 4096], dim: 0, T: float32, label: over-tokens}
    - {S: [128, 64, 4096], dim: 1, T: float32, label: chunk-gates}
CumprodFwdOp:
  <<: *op
  ref_api: torch.cumprod
  backward: {op: CumprodBwdOp, saves: [x, y]}
  signature: {<<: *scan, inputs: *near_one}
  workloads:
    - {S: [1, 8192, 3584], dim: -1, T: float32, label: rows-8192}
    - {S: [128, 64, 4096], dim: 1, T: float32, label: chunk-gates}
CumprodBwdOp:
  <<: *op
  signature:
    forall: {<<: *floats, U: "DType[float16 | bfloat16 | float32]"}
    params: {dim: {type: int}}
    inputs:
      grad_y: {dtype: U, shape: "[*S]"}
      x: {<<: *x, values: "uniform(0.97, 1.03)"}
      y: {dtype: U, shape: "[*S]", values: "uniform(0.5, 2)"}
    outputs: {grad_x: *x}
    shape_rules: ["-max(len(S), 1) <= dim < max(len(S), 1)"]
  workloads:
    - {S: [1, 65536, 192], dim: -1, T: float32, U: float32, label: rays}
    - {S: [128, 64, 4096], dim: 1, T: float32, U: float32, label: chunk-gates}
