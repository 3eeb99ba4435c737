# bf16, fp16 or fp32 to int8_row.
op: quantize
format: int8_row
