# The same layer as moe_mxfp4, with both matmuls' inputs cast to FP8 rows.
op: moe
a: fp8_row
b: mxfp4
