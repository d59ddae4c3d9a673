"""The math, behind one small interface: Numba on the CPU, Triton on a GPU."""
