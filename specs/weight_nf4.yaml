# bf16 activations by QLoRA's NF4 weights.
a: bf16
b: nf4
