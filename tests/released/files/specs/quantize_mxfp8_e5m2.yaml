# bf16, fp16 or fp32 to mxfp8_e5m2, with swizzled scales.
op: quantize
format: mxfp8_e5m2
scale_layout: swizzled
