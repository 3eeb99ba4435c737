# MXFP8 activations by MXFP4 weights.
a: mxfp8
b: mxfp4
scale_layout: swizzled
