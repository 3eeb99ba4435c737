# Mixture of experts in row-wise FP8.
op: grouped_gemm
format: fp8_row
