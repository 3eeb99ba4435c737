# MXFP4 by MXFP4: f4f4bf16 with no global scale.
format: mxfp4
scale_layout: swizzled
target: [sm_80, sm_89, sm_90, sm_100, sm_120]
