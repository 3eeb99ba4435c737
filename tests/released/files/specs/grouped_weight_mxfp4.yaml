# Mixture of experts: bf16 tokens by a stack of MXFP4 weights.
op: grouped_gemm
a: bf16
b: mxfp4
