# The distance from each point to each cluster's mean, as k-means needs it.
DistanceFwdOp:
  family: kmeans
  status: spec-only
  ref_api: torch.cdist
  signature:
    forall: {P: Dim, C: Dim, D: Dim, T: "DType[float16 | bfloat16]"}
    params:
      x_by_column: {type: bool, default: false}
      means_by_row: {type: bool, default: true}
    types:
      Vectors:
        params: {planar: Bool, Count: Dim, Width: Dim}
        match: planar
        cases:
          - {when: true, is: "[Width, Count]"}
          - {when: false, is: "[Count, Width]"}
    inputs:
      x: {dtype: T, shape: "Vectors[x_by_column, P, D]"}
      means: {dtype: T, shape: "Vectors[not means_by_row, C, D]"}
    outputs:
      dist: {dtype: T, shape: "[P, C]"}
  roofline:
    flops: "3 * P * C * D"
  workloads:
    - {P: 2048, C: 2048, D: 384, x_by_column: false, means_by_row: true,
       label: sentence-codebook, dtype_cases: [{T: float16}, {T: bfloat16}]}
