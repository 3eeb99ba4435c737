# bf16 activations by MXFP4 weights that hold gate above up.
a: bf16
b: mxfp4
epilogue: swiglu
