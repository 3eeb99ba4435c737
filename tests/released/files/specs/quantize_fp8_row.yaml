# bf16, fp16 or fp32 to fp8_row.
op: quantize
format: fp8_row
