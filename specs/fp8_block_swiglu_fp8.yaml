# The first matmul of a gated MLP in DeepSeek's recipe. W holds gate above up, and the result feeds the second.
a: fp8_1x128
b: fp8_128x128
epilogue: swiglu
out_format: fp8_1x128
