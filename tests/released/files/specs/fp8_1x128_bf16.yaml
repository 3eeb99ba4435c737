# FP8 with a scale for each 128 of K in both operands, as a weight gradient needs.
format: fp8_1x128
