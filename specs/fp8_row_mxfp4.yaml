# FP8 rows by MXFP4 weights, which become e4m3 in registers on Hopper.
a: fp8_row
b: mxfp4
precision: fast
