# bf16, fp16 or fp32 to mxfp6_e2m3, with swizzled scales.
op: quantize
format: mxfp6_e2m3
scale_layout: swizzled
