"""The kernels in Triton. Activations are fp32 between kernels, as on the CPU.

Triton compiles a kernel again for each alignment of its arguments, and may then reduce in another order. So
widths are compile-time constants, row counts are never specialised, and `aligned` prepares what is reduced.
"""
