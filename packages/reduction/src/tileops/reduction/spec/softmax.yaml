format: 1

_shared:
  op: &op {family: reduction, status: implemented, roofline: {flops: "0"}}
  floats: &floats "DType[float16 | bfloat16 | float32]"
  forall: &forall {S: Shape, T: *floats}
  like_x: &like_x {dtype: T, shape: "[*S]"}
  dim: &dim {type: int, default: -1}
  has_dim: &has_dim "-max(len(S), 1) <= dim < max(len(S), 1)"
  others: &others [{along: S, when: (axis - dim) % len(S) != 0}]
  forward: &forward
    splits: *others
    forall: *forall
    params: {dim: *dim, dtype: {type: "dtype | None", default: null, kw_only: true}}
    inputs: {x: *like_x}
    outputs: {y: {dtype: dtype if present(dtype) else T, shape: "[*S]"}}
    shape_rules: [*has_dim, "dtype in (null, float16, bfloat16, float32)"]
  backward: &backward
    splits: *others
    forall: *forall
    params: {dim: *dim}
    outputs: {grad_x: *like_x}
    shape_rules: [*has_dim]
  axes: &axes
    dim: {type: "int | tuple[int, ...]", default: -1}
    keepdim: {type: bool, default: false}
  reduced: &reduced {dtype: T, shape: "[*reduced(S, dim, keepdim)]"}
  scores: &scores {S: [32, 256, 4096], T: bfloat16, label: scores-4096}
  vocabulary: &vocabulary {S: [1, 1024, 151936], T: bfloat16, label: qwen3-vocabulary-1024}
  middle: &middle {S: [256, 64, 4096], dim: 1, T: bfloat16, label: middle-axis}
  loss: &loss
    forall: {L: Shape, V: Dim, T: *floats, I: "DType[int64 | int32]"}
    params:
      ignore_index: {type: int, default: -100}
      reduction: {type: "Literal['mean', 'sum', 'none']", default: mean}
      label_smoothing: {type: float, default: 0.0}
      dtype: {type: "dtype | None", default: null, kw_only: true}
    shape_rules:
      - &classes V > 0
      - &smoothing 0 <= label_smoothing <= 1
      - &ignored abs(ignore_index) < 2**63
      - &loss_dtype dtype in (null, T, float32)
  logits: &logits {dtype: T, shape: "[*L, V]"}
  labels: &labels {dtype: I, shape: "[*L]", values: "randint(0, V)"}
  like_loss: &like_loss {dtype: dtype if present(dtype) else T, shape: "[*(L if reduction == 'none' else ())]"}
  per_row: &per_row {dtype: float32, shape: "[*L]"}
  bf16: &bf16 {T: bfloat16, I: int64}
  training: &training
    - {<<: *bf16, L: [2048], V: 151936, label: qwen3-2048}
    - {<<: *bf16, L: [1024], V: 262144, label_smoothing: 0.1, ignore_index: 0, dtype: float32, label: gemma3-1024}
    - {L: [2, 1024], V: 50257, reduction: none, T: float32, I: int64, label: gpt2-2048}
    - {<<: *bf16, L: [32], V: 151936, label: qwen3-32}

SoftmaxFwdOp:
  <<: *op
  ref_api: torch.softmax
  signature: *forward
  backward: {op: SoftmaxBwdOp, saves: [y]}
  workloads:
    - *scores
    - *vocabulary
    - *middle
    - {S: [1, 1, 151936], T: bfloat16, label: qwen3-vocabulary-1}
    - {S: [32, 1, 151936], dtype: float32, T: bfloat16, label: qwen3-vocabulary-32}
    - {S: [1, 32, 128], T: float32, label: router-32}
    - {S: [1, 262144, 128], T: bfloat16, label: router-262144}
    - {S: [32, 1, 8192], T: bfloat16, label: scores-decode}
    - {S: [32, 256, 3584], T: float16, label: scores-3584}
    - {S: [32, 128, 8192], T: bfloat16, label: scores-8192}
    - {S: [32, 32, 32768], T: bfloat16, label: scores-32768}

SoftmaxBwdOp:
  <<: *op
  signature: {<<: *backward, inputs: {grad_y: *like_x, y: {<<: *like_x, values: "uniform(0, 0.01)"}}}
  workloads: [*scores, *vocabulary, *middle]

LogSoftmaxFwdOp:
  <<: *op
  ref_api: torch.log_softmax
  signature: *forward
  backward: {op: LogSoftmaxBwdOp, saves: [y]}
  workloads: [*vocabulary, *middle, {S: [32, 1, 151936], T: float32, label: qwen3-vocabulary-32}]

LogSoftmaxBwdOp:
  <<: *op
  signature: {<<: *backward, inputs: {grad_y: *like_x, y: {<<: *like_x, values: "uniform(-12, -4)"}}}
  workloads: [*vocabulary, *middle]

LogSumExpFwdOp:
  <<: *op
  ref_api: torch.logsumexp
  signature: {forall: *forall, params: *axes, inputs: {x: *like_x}, outputs: {y: *reduced}, splits: [S]}
  backward: {op: LogSumExpBwdOp, saves: [x, y]}
  workloads: [*vocabulary, *middle, {S: [1, 1, 151936], T: bfloat16, label: qwen3-vocabulary-1}]

LogSumExpBwdOp:
  <<: *op
  signature:
    forall: *forall
    params: *axes
    inputs: {grad_y: *reduced, x: *like_x, y: *reduced}
    outputs: {grad_x: *like_x}
  workloads: [*vocabulary]

CrossEntropyFwdOp:
  <<: *op
  ref_api: torch.nn.functional.cross_entropy
  signature:
    <<: *loss
    inputs: {logits: *logits, labels: *labels}
    outputs: {loss: *like_loss}
    splits: [{along: L, sums: true, when: reduction != 'mean'}]
  composition: [{name: loss, op: CrossEntropyTotalsFwdOp}]
  workloads: *training

CrossEntropyTotalsFwdOp:
  <<: *op
  signature:
    <<: *loss
    inputs: {logits: *logits, labels: *labels}
    outputs:
      loss: *like_loss
      peak: *per_row
      log_total: *per_row
      counted: {dtype: float32, shape: "[]", nullable: reduction != 'mean'}
  backward: {op: CrossEntropyBwdOp, saves: [logits, labels, peak, log_total, counted]}
  workloads: [{<<: *bf16, L: [512], V: 128256, label: llama3-512}]

CrossEntropyBwdOp:
  <<: *op
  signature:
    <<: *loss
    inputs:
      grad_loss: *like_loss
      logits: *logits
      labels: *labels
      peak: {<<: *per_row, values: "uniform(3, 5)"}
      log_total: {<<: *per_row, values: "uniform(6, 8)"}
      counted: {dtype: float32, shape: "[]", optional: reduction != 'mean', values: prod(L)}
    outputs: {grad_logits: *logits}
    shape_rules: [*classes, *smoothing, *ignored, *loss_dtype, not present(counted) or reduction == 'mean']
  workloads: *training

NLLLossFwdOp:
  <<: *op
  ref_api: torch.nn.functional.nll_loss
  signature:
    <<: &nll
      <<: *loss
      params:
        ignore_index: {type: int, default: -100}
        reduction: {type: "Literal['mean', 'sum', 'none']", default: mean}
        label_smoothing: {type: float, default: 0.0}
    inputs:
      log_probs: &log_probs {<<: *logits, values: "uniform(-12, 0)"}
      labels: *labels
      weight: &weight {dtype: T, shape: "[V]", optional: true, values: "uniform(0.1, 2)"}
    outputs:
      loss: &nll_loss {<<: *like_loss, dtype: T}
      counted: {dtype: float32, shape: "[]", nullable: reduction != 'mean'}
    shape_rules: [*classes, *smoothing, *ignored]
  backward: {op: NLLLossBwdOp, saves: [log_probs, labels, weight, counted]}
  workloads: &classifying
    - {L: [4096], V: 1000, label_smoothing: 0.1, T: float32, I: int64, some: [weight], label: imagenet-4096}
    - {<<: *bf16, L: [8, 4096], V: 150, ignore_index: 0, reduction: none, some: [weight], label: pixels}

NLLLossBwdOp:
  <<: *op
  signature:
    <<: *nll
    inputs:
      grad_loss: *nll_loss
      log_probs: *log_probs
      labels: *labels
      weight: *weight
      counted: {dtype: float32, shape: "[]", optional: reduction != 'mean', values: prod(L)}
    outputs: {grad_log_probs: *logits}
    shape_rules: [*classes, *smoothing, *ignored, not present(counted) or reduction == 'mean']
  roofline: {flops: "0", bytes: prod(L) * (V * itemsize(T) + itemsize(I))}
  workloads: *classifying
