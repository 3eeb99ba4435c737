# bf16 activations by INT8 weights with one scale a row.
a: bf16
b: int8_row
