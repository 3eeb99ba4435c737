# The first matmul of an ungated MLP, in FP8 with one scale for each row.
format: fp8_row
epilogue: gelu
