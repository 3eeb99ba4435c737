# NVFP4 by NVFP4. Global scales are run-time arguments, so this serves one level of scales or two.
format: nvfp4
scale_layout: swizzled
