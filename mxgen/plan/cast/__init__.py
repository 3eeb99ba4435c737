"""Plans for the casts: quantising, dequantising and rearranging scales."""
