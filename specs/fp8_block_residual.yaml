# The second matmul of an MLP in DeepSeek's recipe, added to the residual stream. `skip` may be the output.
a: fp8_1x128
b: fp8_128x128
epilogue: y + skip
inputs: {skip: matrix}
