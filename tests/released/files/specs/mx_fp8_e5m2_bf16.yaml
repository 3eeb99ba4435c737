# MXFP8 gradients (e5m2) by MXFP8 weights (e4m3).
a: mxfp8_e5m2
b: mxfp8
scale_layout: swizzled
