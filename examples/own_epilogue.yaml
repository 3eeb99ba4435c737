# A product that is capped softly, scaled for each column, and added to a residual.
a: bf16
b: mxfp4
epilogue: cap * tanh(y / cap) * gain + skip
inputs: {cap: scalar, gain: column, skip: matrix}
