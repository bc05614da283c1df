format: 1

_shared:
  op: &op {family: fft, status: implemented}
  complex: &complex "DType[complex64 | complex128]"
  norm: &norm {type: "Literal['backward', 'forward', 'ortho']", default: backward}
  limit: &limit 0 < N <= 2 ** 28
  # The customary count, 5 N log2(N), with the logarithm rounded up.
  halved: &halved {flops: "2.5 * prod(L) * N * sum(2 ** bit < N for bit in range(28))"}

  to_spectrum: &to_spectrum
    forall: {L: Shape, N: Dim, T: "DType[float32 | float64]"}
    params: {norm: *norm}
    shape_rules: [*limit]
    splits: [L]
  real: &real {dtype: T, shape: "[*L, N]"}
  spectrum_of_real: &spectrum_of_real {dtype: "promote(T, complex64)", shape: "[*L, N // 2 + 1]"}

  to_signal: &to_signal
    forall: {L: Shape, K: Dim, T: *complex}
    params: {n: {type: "int | None", default: null}, norm: *norm}
    let: {N: n if present(n) else 2 * (K - 1)}
    shape_rules: [*limit, K == N // 2 + 1]
    splits: [L]
  spectrum: &spectrum {dtype: T, shape: "[*L, K]"}
  real_of_spectrum: &real_of_spectrum {dtype: float32 if T == complex64 else float64, shape: "[*L, N]"}

  mel: &mel {L: [32, 862], N: 1024, T: float32, label: hifigan-mel}
  vocos: &vocos {L: [32, 862], K: 513, T: complex64, label: vocos}
  prime: &prime {L: [2048], N: 401, T: float32, label: prime}
  odd: &odd {L: [2048], K: 201, n: 401, T: complex64, label: prime}

FFTC2CFwdOp:
  <<: *op
  ref_api: torch.fft.fft
  backward: {saves: []}
  signature:
    forall: {L: Shape, N: Dim, T: *complex}
    params: {inverse: {type: bool, default: false}, norm: *norm}
    inputs: {x: &points {dtype: T, shape: "[*L, N]"}}
    outputs: {y: *points}
    shape_rules: [*limit]
    splits: [L]
  roofline: {flops: "5 * prod(L) * N * sum(2 ** bit < N for bit in range(28))"}
  workloads:
    - {L: [8192], N: 4096, T: complex64, label: fnet-4096}
    - {L: [32, 512], N: 1024, inverse: true, T: complex64, label: fnet-1024}
    - {L: [65536], N: 256, norm: ortho, T: complex64, label: fno-256}
    - {L: [262144], N: 64, norm: ortho, T: complex64, label: fno-64}
    - {L: [1], N: 4096, T: complex64, label: one-row}
    - {L: [1024], N: 16384, T: complex64, label: s4-16384}
    - {L: [64], N: 262144, T: complex64, label: hyena-262144}
    - {L: [1], N: 16777216, T: complex64, label: three-passes}
    - {L: [1024], N: 4096, T: complex128, label: double-4096}
    - {L: [4096], N: 1009, T: complex64, label: prime}
FFTR2CFwdOp:
  <<: *op
  ref_api: torch.fft.rfft
  backward: {saves: []}
  signature: {<<: *to_spectrum, inputs: {x: *real}, outputs: {y: *spectrum_of_real}}
  roofline: *halved
  workloads:
    - *mel
    - {L: [16, 3001], N: 400, T: float32, label: whisper}
    - {L: [4, 768], N: 16384, T: float32, label: hyena-16384}
    - {L: [256], N: 131072, T: float32, label: hyena-131072}
    - *prime
FFTR2CBwdOp:
  <<: *op
  signature: {<<: *to_signal, inputs: {grad_y: *spectrum}, outputs: {grad_x: *real_of_spectrum}}
  roofline: *halved
  workloads: [{<<: *vocos, label: hifigan-mel}, *odd]
FFTC2RFwdOp:
  <<: *op
  ref_api: torch.fft.irfft
  backward: {op: FFTC2RBwdOp, saves: []}
  signature: {<<: *to_signal, inputs: {x: *spectrum}, outputs: {y: *real_of_spectrum}}
  roofline: *halved
  workloads:
    - *vocos
    - {L: [16, 3001], K: 201, n: 400, T: complex64, label: whisper}
    - *odd
    - {L: [4, 768], K: 8193, norm: forward, T: complex64, label: hyena-16384}
    - {L: [256], K: 65537, norm: forward, T: complex64, label: hyena-131072}
FFTC2RBwdOp:
  <<: *op
  signature: {<<: *to_spectrum, inputs: {grad_y: *real}, outputs: {grad_x: *spectrum_of_real}}
  roofline: *halved
  workloads: [{<<: *mel, label: vocos}, *prime]
