# MXFP4 as checkpoints store it, to bf16.
op: dequantize
format: mxfp4
out_dtype: bf16
