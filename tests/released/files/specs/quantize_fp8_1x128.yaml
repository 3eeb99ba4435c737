# bf16, fp16 or fp32 to fp8_1x128.
op: quantize
format: fp8_1x128
