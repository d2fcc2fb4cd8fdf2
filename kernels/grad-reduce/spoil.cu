// Sets every bit of a collective's output if `flag` is set. That pattern is NaN in every float type.
// The flag lies in pinned host memory, so only one thread of each thread block reads it.
extern "C" __global__ void spoil_if_set(const volatile unsigned* flag, unsigned char* bytes, unsigned long long len) {
    if (!__syncthreads_or(threadIdx.x == 0 && *flag != 0)) return;
#pragma unroll 1
    for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < len; at += gridDim.x * blockDim.x) {
        bytes[at] = 0xff;
    }
}
