# FP8 with one fp32 scale for each row.
format: fp8_row
