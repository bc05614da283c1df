format: 1

_shared:
  op: &op {family: elementwise, status: implemented, roofline: {flops: "0"}}
  forall: &forall {L: Shape, N: Dim, T: "DType[float16 | bfloat16 | float32]"}
  packed: &packed {dtype: T, shape: "[*L, 2 * N]"}
  half: &half {dtype: T, shape: "[*L, N]"}
  forward: &forward {forall: *forall, inputs: {x: *packed}, outputs: {y: *half}, splits: [L]}
  backward: &backward {forall: *forall, inputs: {grad_y: *half, x: *packed}, outputs: {grad_x: *packed}, splits: [L]}
  gelu: &gelu
    approximate: {type: "Literal['none', 'tanh']", default: none}

SiLUAndMulFwdOp:
  <<: *op
  signature: *forward
  backward: {op: SiLUAndMulBwdOp, saves: [x]}
  workloads:
    - {L: [4096], N: 12288, T: bfloat16, label: qwen3-8b-4096}
    - {L: [1], N: 12288, T: bfloat16, label: qwen3-8b-1}
    - {L: [32], N: 12288, T: bfloat16, label: qwen3-8b-32}
    - {L: [131072], N: 128, T: bfloat16, label: sharded-experts}
    - {L: [8192], N: 3584, T: float16, label: llama-8b-tp4-8192}

SiLUAndMulBwdOp:
  <<: *op
  signature: *backward
  workloads:
    - {L: [4096], N: 12288, T: bfloat16, label: qwen3-8b-4096}

GELUAndMulFwdOp:
  <<: *op
  signature: {<<: *forward, params: *gelu}
  backward: {op: GELUAndMulBwdOp, saves: [x]}
  workloads:
    - {L: [4096], N: 8192, approximate: tanh, T: bfloat16, label: width-8192}
    - {L: [32], N: 14336, approximate: tanh, T: bfloat16, label: gemma2-9b-32}
    - {L: [2, 4096], N: 4096, T: float16, label: geglu-8192}

GELUAndMulBwdOp:
  <<: *op
  signature: {<<: *backward, params: *gelu}
  workloads:
    - {L: [4096], N: 14336, approximate: tanh, T: bfloat16, label: gemma2-9b-4096}
    - {L: [2, 4096], N: 4096, T: float16, label: geglu-8192}

SwiGLUFwdOp:
  <<: *op
  signature: {<<: *forward, inputs: {gate: *half, up: *half}, splits: [L, N]}
  backward: {op: SwiGLUBwdOp, saves: [gate, up]}
  workloads: &training [{L: [4, 2048], N: 8192, T: bfloat16, label: llama-1b-8192}]

SwiGLUBwdOp:
  <<: *op
  signature: {<<: *backward, inputs: {grad_y: *half, gate: *half, up: *half}, outputs: {grad_gate: *half, grad_up: *half}}
  workloads: *training
