format: 1

_shared:
  op: &op {family: convolution, status: implemented}
  float: &float "DType[float16 | bfloat16 | float32]"
  groups: &groups {type: int, default: 1}
  activation: &activation
    {type: "Literal['relu', 'gelu', 'gelu_tanh', 'silu'] | None", default: null, kw_only: true}
  # `sizes` and `kernel` are the spatial axes of the input and of the weight.
  # A number stands for every axis. Times 0 it is 0, where a tuple is empty.
  window: &window
    strides: (stride,) * 3 if stride * 0 == 0 else stride
    dilations: (dilation,) * 3 if dilation * 0 == 0 else dilation
    pads: (0, 0, 0) if padding in ('same', 'valid') else (padding,) * 3 if padding * 0 == 0 else padding
    out: >-
      sizes if padding == 'same' else
      [(sizes[i] + 2 * pads[i] - dilations[i] * (kernel[i] - 1) - 1) // max(strides[i], 1) + 1
      for i in range(len(sizes))]
    fan_in: Cin // max(groups, 1) * prod(kernel)
  rules: &rules
    - &positive min(strides) > 0 and min(dilations) > 0 and min(pads) >= 0
    - &same padding != 'same' or max(strides) == 1
    - &divisible groups > 0 and Cin % groups == 0 and Cout % groups == 0
    - &filled Cin > 0 and Cout > 0 and all(size > 0 for size in (*kernel, *sizes))
    - &fits all(size > 0 for size in out)
    # The kernels count coordinates, pixels and the weight's elements in 32 bits.
    - &steps prod(strides[:len(kernel)]) <= 32768 and max(pads) <= 2 ** 24
    - &reach all(dilations[i] * kernel[i] <= 2 ** 24 for i in range(len(kernel)))
    - &pixels B * prod(sizes) <= 2000000000 and B * prod(out) <= 2000000000
    - &weights Cout * prod(kernel) * ceil_div(Cin // groups, 64) * 64 <= 2000000000
  inputs: &inputs
    bias: &bias {dtype: T, shape: "[Cout]", optional: true}
    residual: &residual {dtype: T, shape: "[B, Cout, *out]", optional: true}
  # As a layer is initialized, so that an activation sees values at which it bends.
  weight: &weight {dtype: T, values: "uniform(-(3 / fan_in) ** 0.5, (3 / fan_in) ** 0.5)"}
  outputs: &outputs
    y: {dtype: T, shape: "[B, Cout, *out]"}
  ranked: &ranked
    <<: *op
    composition: [{name: conv, op: ConvFwdOp}]
    backward: {saves: [x, weight, bias, residual]}
    roofline: &roofline {flops: "2 * B * Cout * prod(out) * fan_in"}

Conv1dFwdOp:
  <<: *ranked
  ref_api: torch.nn.functional.conv1d
  signature:
    forall: {B: Dim, Cin: Dim, Cout: Dim, W: Dim, KW: Dim, T: *float}
    params:
      stride: {type: "int | tuple[int]", default: 1}
      padding: {type: "int | tuple[int] | Literal['same', 'valid']", default: 0}
      dilation: {type: "int | tuple[int]", default: 1}
      groups: *groups
      activation: *activation
    let: {sizes: "(W,)", kernel: "(KW,)", <<: *window}
    shape_rules: *rules
    splits: [B]
    inputs:
      x: {dtype: T, shape: "[B, Cin, W]"}
      weight: {<<: *weight, shape: "[Cout, Cin // groups, KW]"}
      bias: *bias
      residual: *residual
    outputs: *outputs
  workloads:
    - {B: 8, Cin: 1, Cout: 512, W: 160000, KW: 10, stride: 5, T: float16, label: wav2vec2-waveform}
    - {B: 16, Cin: 128, Cout: 1280, W: 3000, KW: 3, padding: 1, activation: gelu, some: [bias], T: float16,
       label: whisper-large-conv1}
    - {B: 16, Cin: 1280, Cout: 1280, W: 3000, KW: 3, stride: 2, padding: 1, activation: gelu, some: [bias],
       T: float16, label: whisper-large-conv2}
    - {B: 1, Cin: 80, Cout: 384, W: 3000, KW: 3, padding: 1, activation: gelu, some: [bias], T: float16,
       label: whisper-tiny-conv1}
    - {B: 4, Cin: 128, Cout: 128, W: 32768, KW: 7, padding: same, dilation: 3, some: [bias, residual],
       T: bfloat16, label: hifigan-residual}
    - {B: 32, Cin: 512, Cout: 512, W: 1000, KW: 31, padding: same, groups: 512, some: [bias], T: bfloat16,
       label: conformer-depthwise}

Conv2dFwdOp:
  <<: *ranked
  ref_api: torch.nn.functional.conv2d
  signature:
    forall: {B: Dim, Cin: Dim, Cout: Dim, H: Dim, W: Dim, KH: Dim, KW: Dim, T: *float}
    params:
      stride: {type: "int | tuple[int, int]", default: 1}
      padding: {type: "int | tuple[int, int] | Literal['same', 'valid']", default: 0}
      dilation: {type: "int | tuple[int, int]", default: 1}
      groups: *groups
      activation: *activation
    let: {sizes: "(H, W)", kernel: "(KH, KW)", <<: *window}
    shape_rules: *rules
    splits: [B]
    inputs:
      x: {dtype: T, shape: "[B, Cin, H, W]"}
      weight: {<<: *weight, shape: "[Cout, Cin // groups, KH, KW]"}
      bias: *bias
      residual: *residual
    outputs: *outputs
  workloads:
    - {B: 64, Cin: 3, Cout: 64, H: 224, W: 224, KH: 7, KW: 7, stride: 2, padding: 3, activation: relu,
       some: [bias], T: float16, label: resnet50-stem}
    - {B: 64, Cin: 64, Cout: 64, H: 56, W: 56, KH: 3, KW: 3, padding: 1, activation: relu, some: [bias],
       T: float16, label: resnet50-stage1-3x3}
    - {B: 64, Cin: 64, Cout: 256, H: 56, W: 56, KH: 1, KW: 1, activation: relu, some: [bias, residual],
       T: float16, label: resnet50-stage1-expand}
    - {B: 64, Cin: 256, Cout: 256, H: 28, W: 28, KH: 3, KW: 3, stride: 2, padding: 1, activation: relu,
       some: [bias], T: float16, label: resnet50-stage3-down}
    - {B: 64, Cin: 512, Cout: 512, H: 7, W: 7, KH: 3, KW: 3, padding: 1, activation: relu, some: [bias],
       T: float16, label: resnet50-stage4-3x3}
    - {B: 1, Cin: 512, Cout: 512, H: 128, W: 128, KH: 3, KW: 3, padding: 1, some: [bias],
       dtype_cases: [{T: bfloat16}, {T: float32}], label: sd-vae-512}
    - {B: 1, Cin: 256, Cout: 256, H: 512, W: 512, KH: 3, KW: 3, padding: 1, some: [bias], T: bfloat16,
       label: sd-vae-256}
    - {B: 1, Cin: 128, Cout: 128, H: 1024, W: 1024, KH: 3, KW: 3, padding: 1, some: [bias, residual],
       T: bfloat16, label: sd-vae-128}
    - {B: 1, Cin: 128, Cout: 3, H: 1024, W: 1024, KH: 3, KW: 3, padding: 1, some: [bias], T: bfloat16,
       label: sd-vae-out}
    - {B: 32, Cin: 3, Cout: 1024, H: 336, W: 336, KH: 14, KW: 14, stride: 14, T: bfloat16,
       label: clip-vit-l-patches}
    - {B: 64, Cin: 128, Cout: 128, H: 56, W: 56, KH: 7, KW: 7, padding: 3, groups: 128, some: [bias],
       T: bfloat16, label: convnext-b-depthwise}

Conv3dFwdOp:
  <<: *ranked
  ref_api: torch.nn.functional.conv3d
  signature:
    forall: &volume {B: Dim, Cin: Dim, Cout: Dim, D: Dim, H: Dim, W: Dim, KD: Dim, KH: Dim, KW: Dim, T: *float}
    params:
      stride: {type: "int | tuple[int, int, int]", default: 1}
      padding: {type: "int | tuple[int, int, int] | Literal['same', 'valid']", default: 0}
      dilation: {type: "int | tuple[int, int, int]", default: 1}
      groups: *groups
      activation: *activation
    let: &three_axes {sizes: "(D, H, W)", kernel: "(KD, KH, KW)", <<: *window}
    shape_rules: *rules
    splits: [B]
    inputs:
      x: {dtype: T, shape: "[B, Cin, D, H, W]"}
      weight: &weight3d {<<: *weight, shape: "[Cout, Cin // groups, KD, KH, KW]"}
      bias: *bias
      residual: *residual
    outputs: *outputs
  workloads:
    # Wan's convolutions are causal: the model puts two earlier frames in front, and pads only the other axes.
    - {B: 1, Cin: 3, Cout: 96, D: 6, H: 482, W: 834, KD: 3, KH: 3, KW: 3, some: [bias], T: bfloat16,
       label: wan-vae-in}
    - {B: 1, Cin: 96, Cout: 96, D: 6, H: 480, W: 832, KD: 3, KH: 3, KW: 3, padding: [0, 1, 1],
       some: [bias, residual], T: bfloat16, label: wan-vae-96}
    - {B: 1, Cin: 192, Cout: 192, D: 6, H: 240, W: 416, KD: 3, KH: 3, KW: 3, padding: [0, 1, 1], some: [bias],
       T: bfloat16, label: wan-vae-192}
    - {B: 1, Cin: 384, Cout: 384, D: 4, H: 120, W: 208, KD: 3, KH: 3, KW: 3, padding: [0, 1, 1], some: [bias],
       T: bfloat16, label: wan-vae-384}
    - {B: 4096, Cin: 3, Cout: 1152, D: 2, H: 16, W: 16, KD: 2, KH: 16, KW: 16, stride: [2, 16, 16],
       some: [bias], T: bfloat16, label: qwen3-vl-patches}

# The ops that run the kernels. They have three spatial axes, and their shapes are the order in memory.

_in_memory:
  signature: &in_memory
    forall: *volume
    types:
      Image:
        params: {last: Bool, Batch: Dim, Channels: Dim, Z: Int, Y: Int, X: Int}
        match: last
        cases:
          - {when: true, is: "[Batch, Z, Y, X, Channels]"}
          - {when: false, is: "[Batch, Channels, Z, Y, X]"}
    let: *three_axes
    shape_rules:
      - len(stride) == 3 and len(dilation) == 3 and (padding == 'same' or len(padding) == 3)
      - *positive
      - *same
      - *divisible
      - *filled
      - *fits
      - *steps
      - *reach
      - *pixels
      - *weights
  params: &params
    stride: {type: "tuple[int, ...]", default: [1, 1, 1]}
    padding: {type: "tuple[int, ...] | Literal['same']", default: [0, 0, 0]}
    dilation: {type: "tuple[int, ...]", default: [1, 1, 1]}
    groups: *groups
    activation: *activation
    channels_last: {type: bool, default: true, kw_only: true}
  x: &x {dtype: T, shape: "Image[channels_last, B, Cin, D, H, W]"}
  y: &y {dtype: T, shape: "Image[channels_last, B, Cout, out[0], out[1], out[2]]"}
  rows:
    - &image {B: 1, Cin: 3, Cout: 128, D: 1, H: 256, W: 256, KD: 1, KH: 3, KW: 3, padding: [0, 1, 1],
              T: bfloat16, label: sd-vae-in}
    - &stem {B: 64, Cin: 3, Cout: 64, D: 1, H: 224, W: 224, KD: 1, KH: 7, KW: 7, stride: [1, 2, 2],
             padding: [0, 3, 3], T: float16, label: resnet50-stem}
    - &down {B: 64, Cin: 256, Cout: 256, D: 1, H: 28, W: 28, KD: 1, KH: 3, KW: 3, stride: [1, 2, 2],
             padding: [0, 1, 1], T: float16, label: resnet50-stage3-down}
    - &vae {B: 4, Cin: 256, Cout: 256, D: 1, H: 128, W: 128, KD: 1, KH: 3, KW: 3, padding: [0, 1, 1],
            T: bfloat16, label: sd-vae-256}
    - &video {B: 1, Cin: 192, Cout: 192, D: 6, H: 120, W: 208, KD: 3, KH: 3, KW: 3, padding: [0, 1, 1],
              T: bfloat16, label: wan-vae-192}
    - &dilated {B: 4, Cin: 128, Cout: 128, D: 1, H: 1, W: 32768, KD: 1, KH: 1, KW: 7, padding: same,
                dilation: [1, 1, 3], T: bfloat16, label: hifigan-residual}
    - &depthwise {B: 64, Cin: 128, Cout: 128, D: 1, H: 56, W: 56, KD: 1, KH: 7, KW: 7, padding: [0, 3, 3],
                  groups: 128, T: bfloat16, label: convnext-b-depthwise}

ConvFwdOp:
  <<: *op
  signature:
    <<: *in_memory
    params: *params
    splits: [B]
    inputs:
      x: *x
      weight: *weight3d
      bias: *bias
      residual: {<<: *y, optional: true}
    outputs: {y: *y}
  roofline: *roofline
  workloads: [*image, *stem, *down, *vae, *video, *dilated, *depthwise]

ConvBwdOp:
  <<: *op
  signature:
    <<: *in_memory
    params:
      <<: *params
      needs_x: {type: bool, default: true, kw_only: true}
      needs_weight: {type: bool, default: true, kw_only: true}
      needs_bias: {type: bool, default: false, kw_only: true}
    inputs:
      grad_y: *y
      x: *x
      weight: *weight3d
      bias: *bias
      residual: {<<: *y, optional: true}
    outputs:
      grad_x: {<<: *x, nullable: not needs_x}
      grad_weight: {dtype: T, shape: "[Cout, Cin // groups, KD, KH, KW]", nullable: not needs_weight}
      grad_bias: {dtype: T, shape: "[Cout]", nullable: not needs_bias}
      grad_z: {<<: *y, nullable: not present(activation)}
  roofline: {flops: "2 * B * Cout * prod(out) * fan_in * (needs_x + needs_weight + present(activation))"}
  workloads:
    - {<<: *image, needs_bias: true}
    - {<<: *stem, needs_x: false}
    - *down
    - {<<: *vae, needs_bias: true}
    - {<<: *video, needs_bias: true}
    - {<<: *dilated, needs_bias: true}
    - {<<: *depthwise, needs_bias: true}
