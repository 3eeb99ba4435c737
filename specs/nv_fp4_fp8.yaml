# NVFP4 rounded to e4m3 under one scale a row, so that Hopper's FP8 tensor cores can take it.
format: nvfp4
scale_layout: swizzled
precision: fp8
