format: 1

_shared:
  op: &op {family: pool, status: implemented}
  T: &T "DType[float16 | bfloat16 | float32]"
  ints: &ints {type: "int | tuple[int, ...]"}
  stride: &stride {type: "int | tuple[int, ...] | None", default: null}
  padding: &padding {<<: *ints, default: 0}
  ceil_mode: &ceil_mode {type: bool, default: false}
  count_include_pad: &count_include_pad {type: bool, default: true}
  divisor_override: &divisor_override {type: "int | None", default: null}
  channels_last: &channels_last {type: bool, default: false, kw_only: true}

  lines: &lines
    Line:
      params: {last: Bool, w: Dim}
      match: last
      cases: [{when: false, is: "[*B, C, w]"}, {when: true, is: "[*B, w, C]"}]
  planes: &planes
    Plane:
      params: {last: Bool, h: Dim, w: Dim}
      match: last
      cases: [{when: false, is: "[*B, C, h, w]"}, {when: true, is: "[*B, h, w, C]"}]
  volumes: &volumes
    Volume:
      params: {last: Bool, d: Dim, h: Dim, w: Dim}
      match: last
      cases: [{when: false, is: "[*B, C, d, h, w]"}, {when: true, is: "[*B, d, h, w, C]"}]
  x1: &x1 {dtype: T, shape: "Line[channels_last, W]"}
  x2: &x2 {dtype: T, shape: "Plane[channels_last, H, W]"}
  x3: &x3 {dtype: T, shape: "Volume[channels_last, D, H, W]"}
  y: &y {dtype: T, shape: "[*B, *(out + (C,) if channels_last else (C,) + out)]"}
  values: &values {y: *y}
  with_indices: &with_indices {y: *y, indices: {<<: *y, dtype: int64}}
  rank1: &rank1 {forall: {B: Shape, C: Dim, W: Dim, T: *T}, types: *lines, inputs: {x: *x1}, splits: [B, C]}
  rank2: &rank2 {<<: *rank1, forall: {B: Shape, C: Dim, H: Dim, W: Dim, T: *T}, types: *planes, inputs: {x: *x2}}
  rank3: &rank3
    {<<: *rank1, forall: {B: Shape, C: Dim, D: Dim, H: Dim, W: Dim, T: *T}, types: *volumes, inputs: {x: *x3}}

  # A param gives one int for all axes, or one for each. Of the two, only an int times 0 is 0.
  window: &window
    kernel: "(kernel_size,) * R if kernel_size * 0 == 0 else kernel_size"
    step: "kernel if stride is null else (stride,) * R if stride * 0 == 0 else stride"
    pad: "(padding,) * R if padding * 0 == 0 else padding"
    # Under ceil_mode, a last window must start before the padding at the end.
    out: >-
      [min((size[a] + 2 * pad[a] - gap[a] * (kernel[a] - 1) + step[a] - 2) // step[a] + 1,
      ceil_div(size[a] + pad[a], step[a])) if ceil_mode
      else (size[a] + 2 * pad[a] - gap[a] * (kernel[a] - 1) - 1) // step[a] + 1 for a in range(R)]
  dense: &dense {gap: "(1,) * R"}
  dilated: &dilated {gap: "(dilation,) * R if dilation * 0 == 0 else dilation"}
  rules:
    - &batch len(B) <= 1
    - &filled C > 0 and all(n > 0 for n in size)
    - &ranks len(kernel) == len(step) == len(pad) == len(gap) == R
    - &positive all(n > 0 for n in kernel + step + gap)
    - &bounded all(kernel[a] * gap[a] <= 2 ** 24 and step[a] <= 2 ** 24 for a in range(R))
    - &half all(0 <= 2 * pad[a] <= kernel[a] for a in range(R))
    - &fits all(n > 0 for n in out)
    - &divides divisor_override != 0
    # Else a window could lie wholly in the padding, and have no maximum.
    - &reaches all(pad[a] == 0 or gap[a] <= size[a] for a in range(R))
    - &inside all(kernel[a] <= size[a] for a in range(R))

  average: &average
    params:
      kernel_size: *ints
      stride: *stride
      padding: *padding
      ceil_mode: *ceil_mode
      count_include_pad: *count_include_pad
      divisor_override: *divisor_override
      channels_last: *channels_last
    outputs: *values
    shape_rules: [*batch, *filled, *ranks, *positive, *bounded, *half, *fits, *divides]
  maximum: &maximum
    params:
      kernel_size: *ints
      stride: *stride
      padding: *padding
      dilation: {<<: *ints, default: 1}
      ceil_mode: *ceil_mode
      channels_last: *channels_last
    outputs: *values
    shape_rules: [*batch, *filled, *ranks, *positive, *bounded, *half, *fits, *reaches]
  max1: &max1 {<<: [*rank1, *maximum], let: {R: 1, size: "(W,)", <<: [*dilated, *window]}}
  max2: &max2 {<<: [*rank2, *maximum], let: {R: 2, size: "(H, W)", <<: [*dilated, *window]}}
  max3: &max3 {<<: [*rank3, *maximum], let: {R: 3, size: "(D, H, W)", <<: [*dilated, *window]}}
  adaptive: &adaptive
    <<: *rank2
    params: {output_size: {type: "int | tuple[int, int]"}, channels_last: *channels_last}
    let: {size: "(H, W)", out: "(output_size,) * 2 if output_size * 0 == 0 else output_size"}
    outputs: *values
    shape_rules: [*batch, *filled, *fits]
  sliding: &sliding {<<: *op, roofline: {flops: "prod(B) * C * prod(out) * prod(kernel)"}}
  adapting: &adapting {<<: *op, roofline: {flops: "prod(B) * C * H * W"}}
  linear: &linear {backward: {saves: []}}
  from_x: &from_x {backward: {saves: [x]}}
  from_indices: &from_indices {backward: {saves: [indices]}}

  chunks: &chunks
    forall: {N: Dim, S: Dim, G: Dim, E: Dim, Q: Dim, T: *T, I: "DType[int32 | int64]"}
    params: {chunk_size: {type: int}}
    # However Q sequences share S tokens, they have no more chunks than this.
    let: {chunks: "(S + (Q if present(cu_seqlens) else 1) * (chunk_size - 1)) // chunk_size"}
    shape_rules: [0 < chunk_size <= 2 ** 24, not present(cu_seqlens) or N == 1]
    splits: [{along: N, when: not present(cu_seqlens)}, G, E]
  tokens: &tokens {dtype: T, shape: "[N, S, G, E]"}
  means: &means {dtype: T, shape: "[N, chunks, G, E]"}
  offsets: &offsets
    dtype: I
    shape: "[Q + 1]"
    optional: true
    values: "[S * i * i // max(Q * Q, 1) for i in range(Q + 1)]"
    requires: [entry <= S, "entry >= cu_seqlens[at[0] - 1] if at[0] else entry == 0"]

  last: &last {channels_last: true}
  resnet: &resnet
    {B: [128], C: 64, H: 112, W: 112, kernel_size: 3, stride: 2, padding: 1, T: bfloat16, label: resnet-stem}
  resnet_last: &resnet_last {<<: [*last, *resnet], label: resnet-stem-nhwc}
  vgg: &vgg {B: [32], C: 128, H: 112, W: 112, kernel_size: 2, T: float16, label: vgg}
  sincnet: &sincnet {B: [32], C: 80, W: 15975, kernel_size: 3, T: float32, label: sincnet}
  textcnn: &textcnn {B: [256], C: 512, W: 254, kernel_size: 254, T: float16, label: textcnn}
  c3d: &c3d {B: [8], C: 128, D: 16, H: 56, W: 56, kernel_size: 2, T: float16, label: c3d}
  medical: &medical
    {<<: *last, B: [2], C: 64, D: 64, H: 64, W: 64, kernel_size: 3, stride: 2, padding: 1, T: bfloat16, label: resnet3d}
  head: &head {B: [256], C: 2048, H: 7, W: 7, output_size: 1, T: bfloat16, label: resnet-head}
  pyramid: &pyramid {B: [8], C: 2048, H: 64, W: 64, output_size: 6, T: float16, label: pspnet}
  cbam: &cbam {<<: *last, B: [64], C: 256, H: 56, W: 56, output_size: 1, T: bfloat16, label: cbam-nhwc}
  nsa: &nsa {N: 4, S: 32768, G: 4, E: 128, chunk_size: 64, T: bfloat16, label: nsa}
  nsa_packed: &nsa_packed {<<: *nsa, N: 1, S: 65536, Q: 12, I: int32, some: [cu_seqlens], label: nsa-packed}
  nsa_short: &nsa_short {<<: *nsa, chunk_size: 32, label: nsa-32}

AvgPool1dFwdOp:
  <<: [*sliding, *linear]
  ref_api: torch.nn.functional.avg_pool1d
  signature:
    <<: [*rank1, *average]
    params:
      kernel_size: *ints
      stride: *stride
      padding: *padding
      ceil_mode: *ceil_mode
      count_include_pad: *count_include_pad
      channels_last: *channels_last
    let: {R: 1, size: "(W,)", <<: [*dense, *window]}
    shape_rules: [*batch, *filled, *ranks, *positive, *bounded, *half, *fits]
  workloads:
    - {B: [32], C: 256, W: 4096, kernel_size: 4, stride: 2, padding: 2, T: float16, label: hifigan}
    - {<<: *last, B: [16], C: 1280, W: 1500, kernel_size: 2, T: bfloat16, label: qwen2-audio}
AvgPool2dFwdOp:
  <<: [*sliding, *linear]
  ref_api: torch.nn.functional.avg_pool2d
  signature: {<<: [*rank2, *average], let: {R: 2, size: "(H, W)", <<: [*dense, *window]}}
  workloads:
    - {B: [64], C: 288, H: 35, W: 35, kernel_size: 3, stride: 1, padding: 1, T: float16, label: inception}
    - {B: [8], C: 1152, H: 64, W: 64, kernel_size: 4, T: bfloat16, label: gemma3}
    - {<<: *last, B: [8], C: 1152, H: 64, W: 64, kernel_size: 4, T: bfloat16, label: gemma3-nhwc}
    - {B: [128], C: 1024, H: 7, W: 7, kernel_size: 7, T: float32, label: googlenet-head}
AvgPool3dFwdOp:
  <<: [*sliding, *linear]
  ref_api: torch.nn.functional.avg_pool3d
  signature:
    <<: [*rank3, *average]
    let: {R: 3, size: "(D, H, W)", <<: [*dense, *window]}
    shape_rules: [*batch, *filled, *ranks, *positive, *bounded, *half, *fits, *divides, *inside]
  workloads: [*medical, *c3d]

MaxPool1dFwdOp:
  <<: [*sliding, *from_x]
  ref_api: torch.nn.functional.max_pool1d
  signature: *max1
  workloads: [*sincnet, *textcnn]
MaxPool2dFwdOp:
  <<: [*sliding, *from_x]
  ref_api: torch.nn.functional.max_pool2d
  signature: *max2
  workloads:
    - *resnet
    - *resnet_last
    - *vgg
    - {<<: *last, B: [32], C: 512, H: 20, W: 20, kernel_size: 5, stride: 1, padding: 2, T: float16, label: yolo-sppf}
MaxPool3dFwdOp:
  <<: [*sliding, *from_x]
  ref_api: torch.nn.functional.max_pool3d
  signature: *max3
  workloads: [*c3d, *medical]
MaxPool1dIndicesFwdOp:
  <<: [*sliding, *from_indices]
  ref_api: torch.nn.functional.max_pool1d_with_indices
  signature: {<<: *max1, outputs: *with_indices}
  workloads: [*sincnet, *textcnn]
MaxPool2dIndicesFwdOp:
  <<: [*sliding, *from_indices]
  ref_api: torch.nn.functional.max_pool2d_with_indices
  signature: {<<: *max2, outputs: *with_indices}
  workloads: [*resnet, *resnet_last, *vgg]
MaxPool3dIndicesFwdOp:
  <<: [*sliding, *from_indices]
  ref_api: torch.nn.functional.max_pool3d_with_indices
  signature: {<<: *max3, outputs: *with_indices}
  workloads: [*c3d, *medical]
PoolBwdOp:
  <<: *op
  signature:
    <<: *rank3
    params:
      kernel_size: &three {type: "tuple[int, ...]"}
      stride: *three
      padding: {<<: *three, default: [0, 0, 0]}
      dilation: {<<: *three, default: [1, 1, 1]}
      ceil_mode: *ceil_mode
      count_include_pad: *count_include_pad
      divisor_override: *divisor_override
      channels_last: *channels_last
    let:
      R: 3
      size: (D, H, W)
      <<: [*dilated, *window]
      firsts: >-
        [[max(o * step[a] - pad[a], (o * step[a] - pad[a]) % gap[a]) for o in range(out[a])] for a in range(3)]
    inputs:
      grad_y: &pooled {dtype: T, shape: "Volume[channels_last, out[0], out[1], out[2]]"}
      x: *x3
      indices:
        <<: *pooled
        dtype: int64
        optional: true
        values: >-
          [[[[[(d * H + h) * W + w] if channels_last else (d * H + h) * W + w for w in f[2]] for h in f[1]]
          for d in f[0]] for f in (firsts,)][0]
    outputs: {grad_x: *x3}
    shape_rules:
      - *batch
      - *filled
      - *ranks
      - *positive
      - *bounded
      - *half
      - *fits
      - *divides
      - *reaches
      - present(indices) or dilation == (1, 1, 1)
      - present(indices) or D == kernel[0] == 1 or all(kernel[a] <= size[a] for a in range(R))
  roofline:
    flops: prod(B) * C * prod(out) * prod(kernel)
    bytes: prod(B) * C * (prod(out) * (itemsize(T) + 8 * present(indices)) + D * H * W * itemsize(T))
  workloads:
    - &stem {<<: *resnet, D: 1, kernel_size: [1, 3, 3], stride: [1, 2, 2], padding: [0, 1, 1], some: [indices]}
    - {<<: [*last, *stem], label: resnet-stem-nhwc}
    - {<<: *stem, B: [32], dilation: [1, 2, 2], label: dilated}
    - {<<: *c3d, kernel_size: [2, 2, 2], stride: [2, 2, 2], some: [indices]}
    - {B: [8], C: 1152, D: 1, H: 64, W: 64, kernel_size: [1, 4, 4], stride: [1, 4, 4], T: bfloat16, label: gemma3}
    - {B: [128], C: 1024, D: 1, H: 7, W: 7, kernel_size: [1, 7, 7], stride: [1, 7, 7], T: float32, label: googlenet-head}

AdaptiveAvgPool2dFwdOp:
  <<: [*adapting, *linear]
  ref_api: torch.nn.functional.adaptive_avg_pool2d
  signature: *adaptive
  workloads: [*pyramid, *head, {<<: [*last, *head], label: resnet-head-nhwc}, *cbam]
AdaptiveMaxPool2dFwdOp:
  <<: [*adapting, *from_x]
  ref_api: torch.nn.functional.adaptive_max_pool2d
  signature: *adaptive
  workloads: [*pyramid, *cbam]
AdaptiveMaxPool2dIndicesFwdOp:
  <<: [*adapting, *from_indices]
  ref_api: torch.nn.functional.adaptive_max_pool2d_with_indices
  signature: {<<: *adaptive, outputs: *with_indices}
  workloads: [*pyramid, *cbam]
AdaptivePool2dBwdOp:
  <<: *op
  signature:
    <<: *rank2
    forall: {B: Shape, C: Dim, H: Dim, W: Dim, U: Dim, V: Dim, T: *T}
    params: {channels_last: *channels_last}
    let: {size: "(H, W, U, V)"}
    inputs:
      grad_y: &adapted {dtype: T, shape: "Plane[channels_last, U, V]"}
      x: *x2
      indices:
        <<: *adapted
        dtype: int64
        optional: true
        values: >-
          [[[u * H // U * W + v * W // V] if channels_last else u * H // U * W + v * W // V for v in range(V)]
          for u in range(U)]
    outputs: {grad_x: *x2}
    shape_rules: [*batch, *filled]
  roofline:
    flops: prod(B) * C * H * W
    bytes: prod(B) * C * (U * V * (itemsize(T) + 8 * present(indices)) + H * W * itemsize(T))
  workloads:
    - {B: [8], C: 2048, H: 64, W: 64, U: 6, V: 6, T: float16, label: pspnet}
    - {B: [256], C: 2048, H: 7, W: 7, U: 1, V: 1, T: bfloat16, label: resnet-head}
    - {<<: *last, B: [64], C: 256, H: 56, W: 56, U: 1, V: 1, T: bfloat16, some: [indices], label: cbam-nhwc}

MeanPoolingFwdOp:
  <<: *op
  backward: {saves: [cu_seqlens]}
  signature: {<<: *chunks, inputs: {x: *tokens, cu_seqlens: *offsets}, outputs: {y: *means}}
  roofline: {flops: N * S * G * E}
  workloads: [*nsa, *nsa_packed, *nsa_short]
MeanPoolingBwdOp:
  <<: *op
  signature: {<<: *chunks, inputs: {grad_y: *means, x: *tokens, cu_seqlens: *offsets}, outputs: {grad_x: *tokens}}
  roofline: {flops: N * S * G * E, bytes: N * (S + chunks) * G * E * itemsize(T)}
  workloads: [*nsa, *nsa_packed, *nsa_short]
