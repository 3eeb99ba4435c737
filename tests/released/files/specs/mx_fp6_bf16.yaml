# MXFP6 by MXFP6, one operand in each of its element types.
a: mxfp6_e3m2
b: mxfp6_e2m3
scale_layout: swizzled
