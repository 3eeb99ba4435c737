# MXFP8 moved onto a coarser scale, so that Hopper's FP8 tensor cores can take it.
format: mxfp8
scale_layout: swizzled
precision: fast
