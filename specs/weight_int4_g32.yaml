# bf16 activations by INT4 weights in groups of 32.
a: bf16
b: int4_g32
