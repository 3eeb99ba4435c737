# bf16, fp16 or fp32 to mxfp8, with swizzled scales.
op: quantize
format: mxfp8
scale_layout: swizzled
