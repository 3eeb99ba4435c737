#!/bin/sh
# Writes the sources in this folder, which are for reading. Run it after a change to a template or a planner.
# Between them they show every matmul family, and no kernel twice. `mxgen inspect` prints any other.
set -eu
cd "$(dirname "$0")"
# Plan for typical chips with the shipped choices, whatever this machine has.
export CUDA_VISIBLE_DEVICES= MXGEN_TUNING_FILE=/dev/null/none MXGEN_PORTABLE=0 MXGEN_DEPENDENT_LAUNCH=1
rm -f ./*.[0-9]*x*.cu
build() { mxgen build "$@" --out . --source-only; }

# Hopper's families
build fp8_block_bf16 --target sm_90 --shape 4096x4096x4096                       # wgmma
build weight_mxfp4 --target sm_90 --shape 16x8192x8192                           # wgmma_packed, with mma.sync
build weight_nvfp4 --target sm_90 --shape 256x8192x8192                          # wgmma_packed, with split-K
build weight_mxfp4 --target sm_90 --shape 8192x8192x8192                         # wgmma_decoded, with stream-K
build mx_fp4_bf16 --target sm_90 --shape 4096x4096x4096                          # wgmma_shifted
build grouped_weight_mxfp4_swiglu_oai --target sm_90 --shape 32x128x5760x2880    # wgmma_reordered, in groups
build weight_nf4 --target sm_90 --shape 16x8192x8192                             # wgmma_summed
build fp8_row_mxfp4 --target sm_90 --shape 64x8192x8192                          # wgmma_lookup

# The other families
build weight_mxfp4 --target sm_90 --shape 1x8192x8192                            # gemv
build weight_int4_g128 --target sm_90 --shape 1x4096x4096                        # gemv, on integers
build mx_fp8_bf16 --target sm_80 --shape 4096x4096x4096                          # mma
build mx_fp8_bf16 --target sm_100 --shape 4096x4096x4096                         # tcgen05
build mx_fp8_bf16 --target sm_120 --shape 4096x4096x4096                         # mma_scaled

# Epilogues
build fp8_block_swiglu_fp8 --target sm_90 --shape 4096x4096x4096                 # a gate, and a quantised result
build fp8_block_residual --target sm_90 --shape 4096x4096x4096                   # a matrix input

# A whole layer of experts
build moe_mxfp4 --target sm_90 --shape 256x128x8x2048x768

# Casts
build quantize_mxfp4 --target sm_90 --shape 4096x4096                            # by rows
build quantize_fp8_128x128 --target sm_90 --shape 4096x4096                      # by tiles
build quantize_nvfp4 --target sm_100 --shape 4096x4096                           # with a global scale
build rmsnorm_mxfp8 --target sm_90 --shape 4096x4096                             # with a prologue
build dequantize_mxfp4 --target sm_90 --shape 4096x4096
