# bf16, fp16 or fp32 to int4_g128.
op: quantize
format: int4_g128
