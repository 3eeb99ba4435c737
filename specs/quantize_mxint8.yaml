# bf16, fp16 or fp32 to mxint8.
op: quantize
format: mxint8
