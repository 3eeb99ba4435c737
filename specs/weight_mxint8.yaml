# bf16 activations by MXINT8 weights.
a: bf16
b: mxint8
