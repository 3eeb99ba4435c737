# Tensor-wise e5m2 by e4m3, with sums left in the tensor core and an FP8 result.
scale_format: fp32
group_size: tensor
a: {dtype: e5m2}
b: {dtype: e4m3}
precision: fast_accum
out_dtype: e4m3
