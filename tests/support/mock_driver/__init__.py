"""A stand-in for libcuda.so.1, and checks of mxgen.runtime that run against it in a process of their own."""
