// The health check's matrix product: row-major, a block to a row and a thread to a column.
extern "C" __global__ void health_matmul(const float* left, const float* right, float* product, unsigned depth) {
    const unsigned row = blockIdx.x, column = threadIdx.x, columns = blockDim.x;
    float sum = 0.0f;
#pragma unroll 1
    for (unsigned k = 0; k < depth; ++k) {
        sum += left[row * depth + k] * right[k * columns + column];
    }
    product[row * columns + column] = sum;
}
