# bf16, fp16 or fp32 to nf4.
op: quantize
format: nf4
