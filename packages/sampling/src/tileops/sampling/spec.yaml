format: 1

_shared:
  op: &op {family: sampling, status: implemented, roofline: {flops: "0"}}
  float: &float "DType[float16 | bfloat16 | float32]"
  int: &int "DType[int64 | int32]"
  plain: &plain {forall: {L: Shape, V: Dim, T: *float}, shape_rules: [V > 0], splits: [L]}
  counted: &counted {<<: *plain, forall: {L: Shape, V: Dim, T: *float, I: *int}}
  logits: &logits {dtype: T, shape: "[*L, V]"}
  top_k: &top_k {dtype: I, shape: "[*L]", values: "randint(1, 101)"}
  top_p: &top_p {dtype: float32, shape: "[*L]", values: "uniform(0.5, 0.99)"}
  min_p: &min_p {dtype: float32, shape: "[*L]", values: "uniform(0.01, 0.2)"}
  seeds: &seeds {dtype: int64, shape: "[*L]", values: "randint(0, 4611686018427387904)"}
  tokens: &tokens {dtype: int64, shape: "[*L]"}
  qwen: &qwen {V: 151936, T: bfloat16}
  rows: &rows
    - {<<: *qwen, L: [1], label: qwen3-1}
    - {<<: *qwen, L: [64], label: qwen3-64}
    - {L: [8], V: 262144, T: float32, label: gemma3-8}
  counted_rows: &counted_rows
    - {<<: *qwen, L: [1], I: int32, label: qwen3-1}
    - {<<: *qwen, L: [64], I: int32, label: qwen3-64}
    - {L: [8], V: 262144, T: float32, I: int32, label: gemma3-8}

TopKMaskFwdOp:
  <<: *op
  signature:
    <<: *counted
    inputs: {logits: *logits, top_k: *top_k}
    outputs: {masked: *logits}
  workloads: *counted_rows

TopPMaskFwdOp:
  <<: *op
  signature:
    <<: *plain
    inputs: {logits: *logits, top_p: *top_p}
    outputs: {masked: *logits}
  workloads: *rows

MinPMaskFwdOp:
  <<: *op
  signature:
    <<: *plain
    inputs: {logits: *logits, min_p: *min_p}
    outputs: {masked: *logits}
  workloads: *rows

TopKTopPMaskFwdOp:
  <<: *op
  signature:
    <<: *counted
    inputs: {logits: *logits, top_k: *top_k, top_p: *top_p}
    outputs: {masked: *logits}
  workloads: *counted_rows

SamplingFromLogitsFwdOp:
  <<: *op
  signature:
    <<: *counted
    inputs:
      logits: *logits
      seeds: *seeds
      temperature: {dtype: float32, shape: "[*L]", optional: true, values: "uniform(0.5, 1.5)"}
      top_k: {<<: *top_k, optional: true}
      top_p: {<<: *top_p, optional: true}
      min_p: {<<: *min_p, optional: true}
    outputs: {tokens: *tokens}
  workloads:
    - {<<: *qwen, L: [1], I: int32, some: [temperature, top_k, top_p], label: qwen3-1}
    - {<<: *qwen, L: [64], I: int32, some: [temperature, top_k, top_p], label: qwen3-64}
    - {L: [1], V: 128256, T: bfloat16, I: int32, some: [temperature, top_p], label: llama3-top-p-1}
    - {L: [64], V: 128256, T: bfloat16, I: int32, some: [temperature, top_p], label: llama3-top-p-64}
    - {L: [24], V: 50257, T: float32, I: int32, some: [top_k, min_p], label: gpt2-24}

SamplingFromProbsFwdOp:
  <<: *op
  signature:
    <<: *plain
    inputs:
      probs: {<<: *logits, values: "uniform(0, 1)"}
      seeds: *seeds
    outputs: {tokens: *tokens}
  workloads:
    - {L: [1], V: 151936, T: float32, label: qwen3-1}
    - {L: [64], V: 151936, T: float32, label: qwen3-64}

ChainSpeculativeSamplingFwdOp:
  <<: *op
  roofline: {flops: "0", bytes: "2 * B * V * itemsize(T)"}
  signature:
    forall: {B: Dim, N: Dim, V: Dim, T: *float, I: *int}
    shape_rules: [V > 0]
    splits: [B]
    inputs:
      draft_probs: {dtype: T, shape: "[B, N, V]", values: "uniform(0, 1)"}
      draft_tokens: {dtype: I, shape: "[B, N]", values: "randint(0, V)"}
      target_probs: {dtype: T, shape: "[B, N + 1, V]", values: "uniform(0, 1)"}
      seeds: {<<: *seeds, shape: "[B]"}
    outputs:
      tokens: {dtype: int64, shape: "[B, N + 1]"}
      accepted: {dtype: int64, shape: "[B]"}
  workloads:
    - {B: 1, N: 4, V: 151936, T: float32, I: int64, label: qwen3-1x4}
    - {B: 64, N: 4, V: 151936, T: float32, I: int64, label: qwen3-64x4}

ApplyPenaltiesFwdOp:
  <<: *op
  roofline: {flops: "0", bytes: "B * V * (itemsize(T) + 9)"}
  signature:
    forall: {B: Dim, R: Dim, V: Dim, T: *float, I: *int}
    shape_rules: [present(rows) or R == B]
    inputs:
      logits: {dtype: T, shape: "[B, V]"}
      counts: {dtype: int32, shape: "[R, V]", values: "randint(0, 3)"}
      in_prompt: {dtype: bool, shape: "[R, V]"}
      rows: {dtype: I, shape: "[B]", optional: true, values: "randint(-1, R)"}
      repetition_penalty: {dtype: float32, shape: "[B]", optional: true, values: "uniform(0.5, 2)"}
      presence_penalty: &penalty {dtype: float32, shape: "[B]", optional: true, values: "uniform(-2, 2)"}
      frequency_penalty: *penalty
    outputs:
      penalized: {dtype: float32, shape: "[B, V]"}
  workloads:
    - {<<: *qwen, B: 1, R: 1, I: int32, some: [repetition_penalty], label: qwen3-1}
    - <<: *qwen
      B: 64
      R: 256
      I: int32
      some: [rows, repetition_penalty, presence_penalty, frequency_penalty]
      label: qwen3-64
