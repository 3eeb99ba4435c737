# bf16, fp16 or fp32 to mxfp6_e3m2, with swizzled scales.
op: quantize
format: mxfp6_e3m2
scale_layout: swizzled
