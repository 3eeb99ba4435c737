# MXFP8 by MXFP8, with scales as torch and cuBLASLt lay them out.
name: mx_fp8_bf16
op: gemm
dtype: e4m3
scale_format: e8m0
group_size: 32
scale_layout: swizzled
out_dtype: bf16
tile: auto
target: [sm_80, sm_89, sm_90, sm_100, sm_120]
