"""What the Numba kernels share: SIMD vectors, tiles of lanes, and threads."""
