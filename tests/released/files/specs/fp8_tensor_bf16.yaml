# FP8 with one fp32 scale for each operand.
format: fp8_tensor
