# bf16 activations by MXFP4 weights as checkpoints store them.
a: bf16
b: mxfp4
