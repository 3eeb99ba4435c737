# DeepSeek's recipe: 1x128 activations by 128x128 weights.
a: fp8_1x128
b: fp8_128x128
