# bf16, fp16 or fp32 to mxfp4, with swizzled scales.
op: quantize
format: mxfp4
scale_layout: swizzled
target: [sm_80, sm_89, sm_90, sm_100, sm_120]
