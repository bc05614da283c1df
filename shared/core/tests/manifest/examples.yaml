# Between them, these specs use every key of the language.
format: 1

_shared:
  half: &half "DType[float16 | bfloat16]"
  cases: &cases [{T: float16}, {T: bfloat16}]
  op: &op {family: demo, status: spec-only}

NormFwdOp:
  <<: *op
  ref_api: torch.nn.functional.rms_norm
  signature:
    forall: {B: Shape, T: "DType[float16 | bfloat16 | float32]", W: "DType[float16 | bfloat16 | float32]"}
    params:
      normalized_shape: {type: "int | tuple[int, ...]"}
      eps: {type: float, default: 1e-6}
      keep_stats: {type: bool, default: no, kw_only: true}
    inputs:
      x: {dtype: T, shape: "[*B, *normalized_shape]"}
      weight: {dtype: W, shape: "[*normalized_shape]", optional: true}
    outputs:
      y: {dtype: T, shape: "[*B, *normalized_shape]"}
      rstd: {dtype: float32, shape: "[*B]", nullable: not keep_stats}
    dtype_combos:
      - {T: float16, W: float16}
      - {T: float16, W: float32}
      - {T: bfloat16, W: bfloat16}
      - {T: float32, W: float32}
  workloads:
    - {B: [2, 16], normalized_shape: [64], dtype_cases: *cases, label: plain}
    - B: [3]
      normalized_shape: [4, 8]
      eps: 1.5e-5
      some: [weight]
      dtype_cases: [{T: float16, W: float32}]
      label: 2.5b
  roofline: {flops: "4 * prod(B)"}
  backward: {op: NormBwdOp, saves: [x, weight, rstd]}

GateFwdOp:
  <<: *op
  signature:
    forall: {B: Shape, N: Dim, T: *half}
    params:
      activation: {type: "Literal['silu', 'gelu'] | None", default: silu}
      out_dtype: {type: dtype | None, default: null}
    inputs:
      x: {dtype: T, shape: "[*B, 2 * N]"}
    outputs:
      y: {dtype: "out_dtype if present(out_dtype) else T", shape: "[*B, N]"}
  workloads:
    - {B: [7], N: 4_096, out_dtype: float32, dtype_cases: *cases, label: wide}
  roofline: {flops: "5 * prod(B) * N"}
  composition:
    - {name: activate, op: SiluFwdOp}
    - {name: multiply, op: MulFwdOp}

AddFwdOp:
  <<: *op
  signature:
    forall: {A: Shape, B: Shape, T: "DType[float16 | float32]", U: "DType[float16 | int32]"}
    let: {S: "broadcast(A, B)"}
    inputs:
      a: {dtype: T, shape: "[*A]"}
      b: {dtype: U, shape: "[*B]"}
    outputs:
      y: {dtype: "promote(T, U)", shape: "[*S]"}
  roofline: {flops: prod(S)}

SumFwdOp:
  <<: *op
  signature:
    forall: {S: Shape}
    params:
      dim: {type: "int | tuple[int, ...] | None", default: ~}
      keepdim: {type: bool, default: false}
    inputs:
      x: {dtype: float32, shape: "[*S]"}
    outputs:
      y: {dtype: float32, shape: "[*reduced(S, dim, keepdim)]"}

PagedFwdOp:
  <<: *op
  signature:
    forall: {B: Dim, L: Dim, H: Dim, G: Dim, D: Dim, P: Dim, W: Dim, E: Dim, lens: "Seq[Int]", T: *half}
    params:
      append: {type: bool, default: false}
      capped: {type: bool, default: false}
    inputs:
      q: {dtype: T, shape: "[L, H, D]"}
      cache: {dtype: T, shape: "[P, G, D]", mutated: append}
      offsets:
        dtype: int32
        shape: "[B + 1]"
        values: prefix_sum(lens)
        requires:
          - "entry == 0 if at[0] == 0 else entry >= offsets[at[0] - 1]"
      table: {dtype: int32, shape: "[B, W]", values: "distinct(0, P)", requires: 0 <= entry < P}
      caps: {dtype: float32, shape: [E], optional: not capped, values: "uniform(1, 2)"}
    outputs:
      o: {dtype: T, shape: [L, H, D]}
      used: {dtype: float32, shape: "[E]", nullable: true}
    shape_rules:
      - H % G == 0
      - not present(caps) or E in (1, H)
      - sum(lens) == L
  workloads:
    - {lens: "[3] * 2 + [10]", B: len(lens), L: sum(lens), H: 8, G: 2, D: 16, P: 20, W: 4, T: float16, label: mixed}
  roofline:
    flops: "4 * H * D * sum(n * n for n in lens)"
    bytes: "2 * L * H * D * itemsize(T)"
