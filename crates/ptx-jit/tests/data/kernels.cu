// Kernels with every kind of declaration that the signature reader meets.

struct Affine {
    float scale, shift;
    unsigned count;
};

struct alignas(16) Table {
    unsigned values[1000];
};

__constant__ float weights[4] = {1, 2, 3, 4};
__device__ unsigned launches;

// Adds up one scalar of each width and kind.
extern "C" __global__ void scalars(double* sum, bool flag, signed char a, short b, int c,
                                   unsigned long long d, float e, double f) {
    *sum = double(flag) + a + b + c + d + e + f;
}

extern "C" __global__ void __launch_bounds__(128, 2) affine(float* out, const float* in, Affine by) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < by.count) out[i] = in[i] * by.scale + by.shift;
}

extern "C" __global__ void look_up(unsigned* out, unsigned index, Table table) {
    *out = table.values[index];
}

extern "C" __global__ void count() {
    asm volatile("{ // a stray } and a false .entry in a comment\n }");
    atomicAdd(&launches, 1);
}

extern "C" __global__ void weigh(float* x) { x[threadIdx.x] *= weights[threadIdx.x]; }

// Reverses `n` values through dynamic shared memory, in one block.
extern "C" __global__ void reverse(unsigned* data, unsigned n) {
    extern __shared__ unsigned staged[];
    __shared__ unsigned last[4];
    if (threadIdx.x < 4) last[threadIdx.x] = n - 1;
    for (unsigned i = threadIdx.x; i < n; i += blockDim.x) staged[i] = data[i];
    __syncthreads();
    for (unsigned i = threadIdx.x; i < n; i += blockDim.x) data[i] = staged[last[i % 4] - i];
}

namespace image {
template <class T> __device__ __noinline__ T times(T x, T y) { return x * y; }

template <class T> __global__ void scale(T* data, T factor, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) data[i] = times(data[i], factor);
}

template __global__ void scale<float>(float*, float, unsigned);
}  // namespace image
