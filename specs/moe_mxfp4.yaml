# A whole mixture-of-experts layer: bf16 tokens through SwiGLU experts with MXFP4 weights.
op: moe
a: bf16
b: mxfp4
