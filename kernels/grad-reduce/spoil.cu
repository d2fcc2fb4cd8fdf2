// Fills a collective's output with ones, which are NaN in every float type, if the flag is set.
// The flag lies in pinned host memory, so one thread of each block reads it for all.
extern "C" __global__ void spoil_if_set(const volatile unsigned* flag, unsigned char* bytes, unsigned long long len) {
    if (!__syncthreads_or(threadIdx.x == 0 && *flag != 0)) return;
#pragma unroll 1
    for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < len; at += gridDim.x * blockDim.x) {
        bytes[at] = 0xff;
    }
}
