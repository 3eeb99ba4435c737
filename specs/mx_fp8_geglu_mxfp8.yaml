# MXFP8 in and out, with swizzled scales, so that the result feeds mx_fp8_bf16.
format: mxfp8
scale_layout: swizzled
epilogue: geglu
out_format: mxfp8
out_scale_layout: swizzled
