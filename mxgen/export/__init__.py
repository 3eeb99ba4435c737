"""A spec's op as a C header and a CUDA source file, whose launcher is rendered from the programs that Python runs."""
