# bf16 activations by INT4 weights in groups of 128. For asymmetric ones, add `zero_point: true`.
a: bf16
b: int4_g128
