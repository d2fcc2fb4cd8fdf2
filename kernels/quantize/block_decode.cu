// Decodes rotated and exact tensors.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool SEVERAL> INLINE void run(const Table& table, const Inputs& inputs, Element* values) {
    const Warp warp = this_warp();
    if (warp.index >= table.workers) return;
    Block block = block_of(table, table.find(warp.index), warp.index);
    const Keys keys(inputs.mixed_seed, block);
    do {
        const u8* next = inputs.packed + block.packed_offset + block.bytes();
        if (block.left > int(BLOCK)) prefetch_packed(next, block);
        Wide v[HELD];
        const float bound = sum_inputs<SEVERAL>(inputs, keys, block, warp.tile, v);
        if (SEVERAL && inputs.accumulate) add_block(block.in(values), block.len(), v);
        store_block(block.in(values), block.len(), v, bound);
    } while (block.next());
}

// One input, which overwrites.
BLOCK_KERNEL(6) decode_blocks(Table table, Inputs inputs, Element* values) { run<false>(table, inputs, values); }

BLOCK_KERNEL(4) sum_blocks(Table table, Inputs inputs, Element* values) { run<true>(table, inputs, values); }

// Must match `team` in src/gpu/plan.rs.
constexpr u32 TEAM = 32 / sizeof(Wide), SHARE = HELD / TEAM;

// For few blocks of many inputs, where a warp for each block would leave the GPU idle. The warps of a
// thread block each decode an input, and its threads then add those up in their order.
extern "C" __global__ void __launch_bounds__(TEAM * WARP, 2) sum_blocks_in_teams(Table table, Inputs inputs, Element* values) {
    __shared__ union { Tile tile; Wide term[BLOCK]; } shared[TEAM];
    const u32 member = uniform(threadIdx.x / WARP), start = SHARE * threadIdx.x;
    const Block block = block_of(table, table.find(blockIdx.x), blockIdx.x);
    const Rows rows = block.rows();
    Wide sum[SHARE];
    UNROLL for (int i = 0; i < SHARE; i++) sum[i] = -0.0;
    _Pragma("unroll 1") for (u32 first = 0; first < inputs.count; first += TEAM) {
        const u32 input = first + member;
        if (in_all_lanes(input < inputs.count)) {
            const u8* packed = inputs.packed + input * inputs.stride;
            if (input + TEAM < inputs.count) prefetch_packed(packed + TEAM * inputs.stride + block.packed_offset, block);
            Wide term[HELD];
            decode_input(packed, key_of_input(inputs, input, block), block, rows, shared[member].tile, term);
            UNROLL for (int i = 0; i < HELD; i += 4) store_quad(shared[member].term + lane_start() + held(i), term + i);
        }
        __syncthreads();
        UNROLL for (int other = 0; other < TEAM; other++) {
            if (first + other >= inputs.count) break;
            UNROLL for (int i = 0; i < SHARE; i += 4) {
                Wide quad[4];
                load_quad(shared[other].term + start + i, quad);
                UNROLL for (int k = 0; k < 4; k++) sum[i + k] += quad[k];
            }
        }
        __syncthreads();
    }
    values = block.in(values) + start;
    UNROLL for (int i = 0; i < SHARE; i++) {
        if (inputs.factor != 1) sum[i] *= Wide(inputs.factor);
        if (inputs.accumulate && start + i < block.len()) sum[i] += widen(values[i]);
    }
    fit<Element>(sum);
    UNROLL for (int i = 0; i < SHARE; i++) {
        if (start + i < block.len()) round_to(values[i], sum[i]);
    }
}
