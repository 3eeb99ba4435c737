# bf16 activations by NVFP4 weights as checkpoints store them.
a: bf16
b: nvfp4
