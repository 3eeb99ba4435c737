# The first matmul of gpt-oss's experts, whose rows of gate and up alternate.
op: grouped_gemm
a: bf16
b: mxfp4
epilogue: swiglu_oai
interleaved: true
