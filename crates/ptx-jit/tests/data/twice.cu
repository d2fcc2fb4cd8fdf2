// The function that caller.ptx needs, built into every binary format that the linker takes.

extern "C" __device__ unsigned twice(unsigned x) { return 2 * x; }
