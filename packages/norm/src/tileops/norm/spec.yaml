format: 1

_shared:
  op: &op {family: norm, status: implemented}
  float: &float "DType[float16 | bfloat16 | float32]"
  combos: &combos
    - {T: bfloat16, W: bfloat16}
    - {T: float16, W: float16}
    - {T: float32, W: float32}
    - {T: bfloat16, W: float32}
    - {T: float16, W: float32}
  bf16: &bf16 {T: bfloat16, W: bfloat16}
  rows: &rows
    forall: {L: Shape, T: *float, W: *float}
    splits: [{along: L, sums: true}]
    dtype_combos: *combos
    shape_rules: [normalized_shape != ()]
  like_x: &like_x {dtype: T, shape: "[*L, *normalized_shape]"}
  row: &row {dtype: W, shape: "[*normalized_shape]", optional: true}
  shape: &shape {type: "int | tuple[int, ...]"}
  rms_eps: &rms_eps {type: "float | None", default: null}
  eps: &eps {type: float, default: 1e-5}
  needed: &needed {type: bool, default: true, kw_only: true}
  off: &off {type: bool, default: false, kw_only: true}
  grad_weight: &grad_weight
    {dtype: W, shape: "[*normalized_shape]", nullable: not (needs_weight and present(weight))}
  grad_bias: &grad_bias {dtype: W, shape: "[*normalized_shape]", nullable: not (needs_bias and present(bias))}
  # All of these are memory-bound, so the arithmetic is left out.
  roofline: &roofline {flops: "0"}
  channels: &channels
    forall: {B: Dim, C: Dim, S: Shape, T: *float, W: *float}
    dtype_combos: *combos
  image: &image {dtype: T, shape: "[B, C, *S]"}
  channel: &channel {dtype: W, shape: "[C]", optional: true}
  statistic: &statistic {dtype: float32, shape: "[C]"}

RMSNormFwdOp:
  <<: *op
  ref_api: torch.nn.functional.rms_norm
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *rms_eps, unit_offset: *off}
    inputs: {x: *like_x, weight: *row}
    outputs: {y: *like_x}
  backward: {op: RMSNormBwdOp, saves: [x, weight]}
  roofline: *roofline
  workloads:
    - {<<: *bf16, L: [2048], normalized_shape: [4096], some: [weight], label: qwen3-8b-2048}
    - {<<: *bf16, L: [1], normalized_shape: [4096], some: [weight], label: qwen3-8b-1}
    - {<<: *bf16, L: [32], normalized_shape: [4096], some: [weight], label: qwen3-8b-32}
    - {<<: *bf16, L: [16384], normalized_shape: [8192], some: [weight], label: llama-70b-16384}
    - {<<: *bf16, L: [32, 32], normalized_shape: [128], some: [weight], label: qwen3-8b-heads-32}
    - {<<: *bf16, L: [8192, 32], normalized_shape: [128], some: [weight], label: qwen3-8b-heads-8192}
    - {L: [8192], normalized_shape: [3584], unit_offset: true, some: [weight], T: bfloat16, W: float32, label: gemma2-9b-8192}

RMSNormBwdOp:
  <<: *op
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *rms_eps, unit_offset: *off, needs_weight: *needed}
    inputs:
      grad_y: *like_x
      x: *like_x
      weight: *row
      grad_summed: {<<: *like_x, optional: true}
    outputs: {grad_x: *like_x, grad_weight: *grad_weight}
  roofline: *roofline
  workloads:
    - {<<: *bf16, L: [8192], normalized_shape: [4096], some: [weight], label: qwen3-8b-8192}
    - {<<: *bf16, L: [8192], normalized_shape: [8192], some: [weight], label: llama-70b-8192}
    - {<<: *bf16, L: [8192, 32], normalized_shape: [128], some: [weight], label: qwen3-8b-heads-8192}

LayerNormFwdOp:
  <<: *op
  ref_api: torch.nn.functional.layer_norm
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *eps}
    inputs: {x: *like_x, weight: *row, bias: *row}
    outputs: {y: *like_x}
  backward: {op: LayerNormBwdOp, saves: [x, weight, bias]}
  roofline: *roofline
  workloads:
    - {<<: *bf16, L: [16384], normalized_shape: [4096], some: [weight, bias], label: pythia-7b-16384}
    - {<<: *bf16, L: [32], normalized_shape: [4096], some: [weight, bias], label: pythia-7b-32}
    - {L: [64, 257], normalized_shape: [1024], some: [weight, bias], T: float32, W: float32, label: vit-l}

LayerNormBwdOp:
  <<: *op
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *eps, needs_weight: *needed, needs_bias: *needed}
    inputs:
      grad_y: *like_x
      x: *like_x
      weight: *row
      bias: *row
      grad_summed: {<<: *like_x, optional: true}
    outputs: {grad_x: *like_x, grad_weight: *grad_weight, grad_bias: *grad_bias}
  roofline: *roofline
  workloads:
    - {<<: *bf16, L: [8192], normalized_shape: [4096], some: [weight, bias], label: pythia-7b-8192}

FusedAddRMSNormFwdOp:
  <<: *op
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *rms_eps, unit_offset: *off}
    inputs: {x: *like_x, residual: *like_x, weight: *row}
    outputs: {y: *like_x, summed: *like_x}
  backward: {op: FusedAddRMSNormBwdOp, saves: [summed, weight]}
  roofline: *roofline
  workloads:
    - {<<: *bf16, L: [8192], normalized_shape: [4096], some: [weight], label: qwen3-8b-8192}
    - {<<: *bf16, L: [1], normalized_shape: [8192], some: [weight], label: llama-70b-1}
    - {<<: *bf16, L: [32], normalized_shape: [3584], some: [weight], label: qwen2-7b-32}

FusedAddRMSNormBwdOp:
  <<: *op
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *rms_eps, unit_offset: *off, needs_weight: *needed}
    inputs: {grad_y: *like_x, grad_summed: *like_x, summed: *like_x, weight: *row}
    outputs: {grad_x: *like_x, grad_residual: *like_x, grad_weight: *grad_weight}
  composition: [{name: gradient, op: RMSNormBwdOp}]
  # The two gradients are one tensor.
  roofline: &one_gradient {flops: "0", bytes: "4 * prod([*L, *normalized_shape]) * itemsize(T)"}
  workloads:
    - {<<: *bf16, L: [8192], normalized_shape: [4096], some: [weight], label: qwen3-8b-8192}

FusedAddLayerNormFwdOp:
  <<: *op
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *eps}
    inputs: {x: *like_x, residual: *like_x, weight: *row, bias: *row}
    outputs: {y: *like_x, summed: *like_x}
  backward: {op: FusedAddLayerNormBwdOp, saves: [summed, weight, bias]}
  roofline: *roofline
  workloads:
    - {L: [8192], normalized_shape: [4096], some: [weight, bias], T: float16, W: float16, label: pythia-7b-8192}

FusedAddLayerNormBwdOp:
  <<: *op
  signature:
    <<: *rows
    params: {normalized_shape: *shape, eps: *eps, needs_weight: *needed, needs_bias: *needed}
    inputs: {grad_y: *like_x, grad_summed: *like_x, summed: *like_x, weight: *row, bias: *row}
    outputs: {grad_x: *like_x, grad_residual: *like_x, grad_weight: *grad_weight, grad_bias: *grad_bias}
  composition: [{name: gradient, op: LayerNormBwdOp}]
  roofline: *one_gradient
  workloads:
    - {<<: *bf16, L: [8192], normalized_shape: [4096], some: [weight, bias], label: pythia-7b-8192}

_adaptive:
  signature: &adaptive
    forall: {B: Dim, L: Shape, N: Dim, T: *float, W: *float}
    splits: [B, {along: L, sums: true}]
    dtype_combos: *combos
    params:
      eps: {type: float, default: 1e-6}
  x: &samples {dtype: T, shape: "[B, *L, N]"}
  row: &of_sample {dtype: W, shape: "[B, N]"}
  workloads: &flux
    - {<<: *bf16, B: 4, L: [4096], N: 3072, label: flux-1024px}

AdaLayerNormFwdOp:
  <<: *op
  signature:
    <<: *adaptive
    inputs: {x: *samples, scale: *of_sample, shift: *of_sample}
    outputs: {y: *samples}
  backward: {op: AdaLayerNormBwdOp, saves: [x, scale]}
  roofline: *roofline
  workloads: *flux

AdaLayerNormBwdOp:
  <<: *op
  signature:
    <<: *adaptive
    inputs: {grad_y: *samples, x: *samples, scale: *of_sample}
    outputs: {grad_x: *samples, grad_scale: *of_sample, grad_shift: *of_sample}
  roofline: *roofline
  workloads: *flux

AdaLayerNormZeroFwdOp:
  <<: *op
  signature:
    <<: *adaptive
    inputs: {x: *samples, scale: *of_sample, shift: *of_sample, gate: *of_sample}
    outputs: {y: *samples}
  backward: {op: AdaLayerNormZeroBwdOp, saves: [x, scale, shift, gate]}
  roofline: *roofline
  workloads: *flux

AdaLayerNormZeroBwdOp:
  <<: *op
  signature:
    <<: *adaptive
    inputs: {grad_y: *samples, x: *samples, scale: *of_sample, shift: *of_sample, gate: *of_sample}
    outputs: {grad_x: *samples, grad_scale: *of_sample, grad_shift: *of_sample, grad_gate: *of_sample}
  roofline: *roofline
  workloads: *flux

_groups:
  signature: &groups
    <<: *channels
    types:
      Image:
        params: {last: Bool}
        match: last
        cases:
          - {when: false, is: "[B, C, *S]"}
          - {when: true, is: "[B, *S, C]"}
    params:
      num_groups: {type: int}
      eps: *eps
      activation: {type: "Literal['silu'] | None", default: null, kw_only: true}
      channels_last: *off
    splits: [{along: B, sums: true}]
    shape_rules: [num_groups > 0, C % num_groups == 0]
  x: &either_image {dtype: T, shape: "Image[channels_last]"}
  grad_weight: &grad_channel_weight {dtype: W, shape: "[C]", nullable: not present(weight)}
  grad_bias: &grad_channel_bias {dtype: W, shape: "[C]", nullable: not present(bias)}
  vae: &vae {<<: *bf16, B: 1, C: 512, S: [256, 256], num_groups: 32, some: [weight, bias]}
  unet: &unet {<<: *vae, B: 16, C: 320, S: [64, 64]}
  workloads: &diffusion
    - {<<: *unet, label: sd-unet}
    - {<<: *vae, label: sd-vae}
    - {<<: *unet, activation: silu, channels_last: true, label: sd-unet-channels-last-silu}
    - {<<: *vae, activation: silu, channels_last: true, label: sd-vae-channels-last-silu}

GroupNormFwdOp:
  <<: *op
  ref_api: torch.nn.functional.group_norm
  signature:
    <<: *groups
    inputs: {x: *either_image, weight: *channel, bias: *channel}
    outputs: {y: *either_image}
  backward: {op: GroupNormBwdOp, saves: [x, weight, bias]}
  roofline: *roofline
  workloads: *diffusion

GroupNormBwdOp:
  <<: *op
  signature:
    <<: *groups
    inputs: {grad_y: *either_image, x: *either_image, weight: *channel, bias: *channel}
    outputs: {grad_x: *either_image, grad_weight: *grad_channel_weight, grad_bias: *grad_channel_bias}
  roofline: *roofline
  workloads: *diffusion

InstanceNormFwdOp:
  <<: *op
  ref_api: torch.nn.functional.instance_norm
  signature: &instances
    <<: *channels
    params: {eps: *eps}
    inputs: {x: *image, weight: *channel, bias: *channel}
    outputs: {y: *image}
    splits: [{along: B, sums: true}, C]
    shape_rules: [prod(S) != 1]
  backward: {op: InstanceNormBwdOp, saves: [x, weight, bias]}
  roofline: *roofline
  workloads: &style_transfer
    - {<<: *bf16, B: 16, C: 128, S: [128, 128], some: [weight, bias], label: style-transfer}

InstanceNormBwdOp:
  <<: *op
  signature:
    <<: *instances
    inputs: {grad_y: *image, x: *image, weight: *channel, bias: *channel}
    outputs: {grad_x: *image, grad_weight: *grad_channel_weight, grad_bias: *grad_channel_bias}
  roofline: *roofline
  workloads: *style_transfer

BatchNormFwdOp:
  <<: *op
  ref_api: torch.nn.functional.batch_norm
  signature:
    <<: *channels
    params:
      training: {type: bool, default: false}
      momentum: {type: float, default: 0.1}
      eps: *eps
    inputs:
      x: *image
      running_mean: {dtype: W, shape: "[C]", optional: training, mutated: training}
      running_var: {dtype: W, shape: "[C]", optional: training, mutated: training, values: "uniform(0.5, 2)"}
      weight: *channel
      bias: *channel
    outputs: {y: *image, mean: *statistic, rstd: *statistic}
    splits: [C]
    shape_rules:
      - present(running_mean) == present(running_var)
      - not training or B * prod(S) != 1
  backward: {op: BatchNormBwdOp, saves: [x, mean, rstd, weight, bias]}
  roofline: *roofline
  workloads:
    - {B: 128, C: 256, S: [56, 56], training: true, some: &all [running_mean, running_var, weight, bias], T: bfloat16, W: float32, label: resnet50-train}
    - {B: 128, C: 1024, S: [14, 14], some: *all, T: bfloat16, W: float32, label: resnet50-infer}

BatchNormBwdOp:
  <<: *op
  signature:
    <<: *channels
    params:
      training: {type: bool, default: false}
    inputs:
      grad_y: *image
      x: *image
      mean: *statistic
      rstd: {<<: *statistic, values: "uniform(0.5, 2)"}
      weight: *channel
      bias: *channel
    outputs:
      grad_x: *image
      grad_weight: {dtype: W, shape: "[C]", nullable: not present(weight)}
      grad_bias: {dtype: W, shape: "[C]", nullable: not present(bias)}
  roofline: *roofline
  workloads:
    - {B: 128, C: 512, S: [28, 28], training: true, some: [weight, bias], T: bfloat16, W: float32, label: resnet50-train}

_gated:
  signature: &gated
    <<: *rows
    forall: {L: Shape, N: Dim, T: *float, W: *float}
    params:
      eps: {type: float, default: 1e-6}
      activation: {type: "Literal['silu', 'sigmoid']", default: silu, kw_only: true}
      norm_before_gate: {type: bool, default: true, kw_only: true}
      group_size: {type: "int | None", default: null, kw_only: true}
    shape_rules:
      - group_size is None or (group_size > 0 and N % group_size == 0)
      - (N if group_size is None else group_size) <= 8192
  x: &gated_x {dtype: T, shape: "[*L, N]"}
  weight: &gated_weight {dtype: W, shape: "[N]"}
  by_head: &by_head {<<: *bf16, N: 128}
  gate_first: &gate_first {<<: *bf16, eps: 1e-5, norm_before_gate: false}

GatedRMSNormFwdOp:
  <<: *op
  signature:
    <<: *gated
    inputs: {x: *gated_x, z: *gated_x, weight: *gated_weight}
    outputs: {y: *gated_x}
  backward: {op: GatedRMSNormBwdOp, saves: [x, z, weight]}
  roofline: *roofline
  workloads:
    - &qwen_gated {<<: *by_head, L: [8192, 32], label: qwen3.5-9b-8192}
    - {<<: *by_head, L: [1, 32], label: qwen3.5-9b-1}
    - &kimi_gated {<<: *by_head, L: [8192, 32], activation: sigmoid, eps: 1e-5, label: kimi-linear-8192}
    - &nemotron_gated {<<: *gate_first, L: [8192], N: 4096, group_size: 512, label: nemotron-3-nano-8192}
    - {<<: *gate_first, L: [32], N: 4096, group_size: 512, label: nemotron-3-nano-32}
    - &granite_gated {<<: *gate_first, L: [8192], N: 3072, label: granite-4-h-tiny-8192}

GatedRMSNormBwdOp:
  <<: *op
  signature:
    <<: *gated
    inputs: {grad_y: *gated_x, x: *gated_x, z: *gated_x, weight: *gated_weight}
    outputs: {grad_x: *gated_x, grad_z: *gated_x, grad_weight: *gated_weight}
  roofline: *roofline
  workloads: [*qwen_gated, *kimi_gated, *nemotron_gated, *granite_gated]
