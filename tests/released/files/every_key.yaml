version: 1
name: keys_gemm
op: gemm
dtype: torch.float8_e4m3fn
scale_format: fp32
a: &rows {group_size: 128}
b: {<<: *rows, group_size: [128, 128]}
out_dtype: FP32
tile: {sm90: 128x128x128, sm_80: auto}
precision: fast-accum
batch_invariant: true
target: [sm_80, 9.0]
---
name: keys_grouped_n
op: grouped_gemm
grouping: n
a: fp16
b: {format: nvfp4, scale_layout: swizzled}
target: sm_90a
---
name: keys_grouped_k
op: grouped_gemm
grouping: k
format: mxfp8
tile: [128, 128, 64]
target: sm_89
---
name: keys_quantize
op: quantize
dtype: e2m1
scale_format: ue8m0
group_size: 64
scale_layout: swizzled
in_dtype: [bfloat16, fp32]
scale_rounding: even
prologue: rmsnorm
---
name: keys_dequantize
op: dequantize
format: mxfp6_e3m2
out_dtype: fp16
target: [sm_86, sm_100, sm_103, sm_120, sm_121]
