"""From kernels and a memory plan to TIR, Relax and a linked library."""
