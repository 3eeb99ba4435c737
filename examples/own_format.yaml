# FP6 elements with NVFP4's kind of scale: an e4m3 for every 16 values, under one fp32 for the tensor.
dtype: e2m3
scale_format: e4m3
group_size: 16
out_dtype: bf16
