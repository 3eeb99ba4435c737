# bf16, fp16 or fp32 to nvfp4, with swizzled scales.
op: quantize
format: nvfp4
scale_layout: swizzled
