# bf16, fp16 or fp32 to fp8_tensor.
op: quantize
format: fp8_tensor
