# bf16 activations by MXFP8 weights.
a: bf16
b: mxfp8
