format: 1

_shared:
  op: &op {family: gemm, status: implemented, roofline: {flops: "2 * prod(L) * N * K"}}
  scaled: &scaled
    types:
      OfTokens:
        params: {per: Str, L: Shape, K: Dim}
        match: per
        cases:
          - {when: row, is: "[*L, 1]"}
          - {when: tensor, is: "[]"}
          - {when: group, is: "[*L, K // 128]"}
          - {when: block, is: "[*L, K // 128]"}
      OfWeight:
        params: {per: Str, N: Dim, K: Dim}
        match: per
        cases:
          - {when: row, is: "[N, 1]"}
          - {when: tensor, is: "[]"}
          - {when: group, is: "[N, K // 128]"}
          - {when: block, is: "[ceil_div(N, 128), K // 128]"}
    forall: {L: Shape, N: Dim, K: Dim}
    splits: [L, {along: N, when: per != 'block'}]
    outputs:
      y: {dtype: dtype, shape: "[*L, N]"}
  dtype: &dtype {type: dtype, default: bfloat16}
  half: &half "dtype in (bfloat16, float16)"
  whole: &whole 0 < K < 2**29 and K % 16 == 0 and N % 8 == 0
  scales: &scales {dtype: float32, values: "uniform(0.01, 0.1)", requires: [abs(entry) < 1e38]}
  prefill: &prefill {L: [4096], N: 4096, K: 7168}
  decode: &decode {L: [16], N: 4096, K: 7168}

GemmFP8FwdOp:
  <<: *op
  ref_api: torch._scaled_mm
  signature:
    <<: *scaled
    params:
      per: {type: "Literal['row', 'tensor', 'group', 'block']", default: row}
      dtype: *dtype
    shape_rules: [*half, *whole, "per in ('row', 'tensor') or K % 128 == 0"]
    inputs:
      x: {dtype: float8_e4m3fn, shape: "[*L, K]"}
      weight: {dtype: float8_e4m3fn, shape: "[N, K]"}
      x_scale: &x_scale {<<: *scales, shape: "OfTokens[per, L, K]"}
      weight_scale: &weight_scale {<<: *scales, shape: "OfWeight[per, N, K]"}
      bias: &bias {dtype: dtype, shape: "[N]", optional: true}
  workloads:
    - {<<: *prefill, per: row, label: row-prefill}
    - {<<: *prefill, per: tensor, label: tensor-prefill}
    - {<<: *prefill, per: group, label: group-prefill}
    - {<<: *prefill, per: block, label: block-prefill}
    - {<<: *decode, per: row, some: [bias], label: row-decode}
    - {<<: *decode, per: tensor, label: tensor-decode}
    - {<<: *decode, per: group, label: group-decode}
    - {<<: *decode, per: block, label: block-decode}
    - {<<: *decode, L: [64], per: block, label: block-decode-64}
    - {<<: *decode, L: [128], per: block, label: block-decode-128}

GemmINT8FwdOp:
  <<: *op
  signature:
    <<: *scaled
    params:
      per: {type: "Literal['row', 'tensor']", default: row}
      dtype: *dtype
    shape_rules: [*half, *whole, K < 131072]  # A larger K could overflow the int32 accumulator.
    inputs:
      x: {dtype: int8, shape: "[*L, K]"}
      weight: {dtype: int8, shape: "[N, K]"}
      x_scale: *x_scale
      weight_scale: *weight_scale
      bias: *bias
  workloads:
    - {<<: *prefill, per: row, label: row-prefill}
    - {<<: *decode, L: [32], per: row, some: [bias], label: row-decode}

BmmFP8FwdOp:
  <<: *op
  roofline: {flops: "2 * B * M * N * K"}
  signature:
    forall: {B: Dim, M: Dim, N: Dim, K: Dim}
    params: {dtype: *dtype}
    shape_rules: [*half, *whole]
    splits: [B, M, N]
    inputs:
      x: {dtype: float8_e4m3fn, shape: "[B, M, K]"}
      weight: {dtype: float8_e4m3fn, shape: "[B, N, K]"}
      x_scale: {<<: *scales, shape: "[]"}
      weight_scale: {<<: *scales, shape: "[]"}
    outputs:
      y: {dtype: dtype, shape: "[B, M, N]"}
  workloads:  # MLA's absorbed projections, with a matrix for each head.
    - {B: 128, M: 32, N: 512, K: 128, label: ds-v3-absorb-k-32}
    - {B: 128, M: 32, N: 128, K: 512, label: ds-v3-absorb-v-32}
    - {B: 16, M: 1024, N: 512, K: 128, label: ds-v3-tp8-absorb-k-1024}
