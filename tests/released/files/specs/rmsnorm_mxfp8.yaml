# RMSNorm and a cast to MXFP8 in one kernel.
op: quantize
prologue: rmsnorm
in_dtype: bf16
format: mxfp8
scale_layout: swizzled
