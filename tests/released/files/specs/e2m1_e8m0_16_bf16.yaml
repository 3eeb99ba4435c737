# A format with no name: MXFP4's types in NVFP4's groups. These three keys are all that it needs.
dtype: e2m1
scale_format: e8m0
group_size: 16
