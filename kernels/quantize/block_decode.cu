// Decodes rotated and exact tensors.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool SEVERAL, bool OWN_TABLES = false> INLINE void run(const Table& table, const Inputs& inputs, Element* values) {
    const Warp warp = this_warp();
    if (warp.index >= table.workers) return;
    Block block = block_of(table, table.find(warp.index), warp.index, inputs.context);
    do {
        const u8* next = inputs.packed + block.packed_offset + block.bytes();
        if (block.left > int(BLOCK)) prefetch_packed(next, block);
        Wide v[HELD];
        float bound = sum_inputs<SEVERAL, OWN_TABLES>(inputs, block, warp.tile, v);
        if (SEVERAL && inputs.accumulate) add_block(block.in(values), block.len(), v), bound = UNBOUNDED;
        store_block(block.in(values), block.len(), v, bound);
    } while (block.next());
}

// Decodes a single input, and overwrites `values`.
BLOCK_KERNEL(6) decode_blocks(Table table, Inputs inputs, Element* values) { run<false>(table, inputs, values); }

BLOCK_KERNEL(4) sum_blocks(Table table, Inputs inputs, Element* values) { run<true>(table, inputs, values); }

BLOCK_KERNEL(3) sum_blocks_with_own_tables(Table table, Inputs inputs, Element* values) { run<true, true>(table, inputs, values); }

// Must match `Team` in src/gpu/plan.rs. A team is the warps of one thread block. It has at least one thread
// for each four values of a block.
constexpr u32 LARGEST_TEAM = 64 / sizeof(Wide);
union Slot { Tile tile; Wide term[BLOCK]; };

// For few blocks with many inputs, where one warp for each block would leave most of the GPU idle. Each warp
// of a team decodes one input, and the team's threads then add the results in the order of the inputs.
extern "C" __global__ void __launch_bounds__(LARGEST_TEAM * WARP, 1) sum_blocks_in_teams(Table table, Inputs inputs, Element* values) {
    extern __shared__ Slot slots[];
    const u32 team = blockDim.x / WARP, member = uniform(threadIdx.x / WARP), start = 4 * threadIdx.x;
    const Block block = block_of(table, table.find(blockIdx.x), blockIdx.x, inputs.context);
    Wide sum[4] = {-0.0, -0.0, -0.0, -0.0};
    u64 keys;
    _Pragma("unroll 1") for (u32 first = 0, round = 0; first < inputs.count; first += team, round++) {
        const u32 input = first + member;
        // Once in 32 rounds, lane i computes the key of the input that this warp will decode i rounds later.
        if (round % WARP == 0) keys = key_of_input(inputs, input + lane() * team, block);
        if (in_all_lanes(input < inputs.count)) {
            const u8* packed = inputs.packed + input * inputs.stride;
            if (input + team < inputs.count) prefetch_packed(packed + team * inputs.stride + block.packed_offset, block);
            Wide term[HELD];
            const float bound = decode_input(packed, __shfl_sync(ALL_LANES, keys, round), block, slots[member].tile, term);
            if (inputs.table_stride > 0) restore_columns(term, bound, table_of(inputs, input), block);
            UNROLL for (int i = 0; i < HELD; i += 4) store_quad(slots[member].term + lane_start() + held(i), term + i);
        }
        __syncthreads();
        const u32 terms = start < BLOCK ? min(team, inputs.count - first) : 0;
        _Pragma("unroll 8") for (u32 other = 0; other < terms; other++) {
            Wide quad[4];
            load_quad(slots[other].term + start, quad);
            UNROLL for (int k = 0; k < 4; k++) sum[k] += quad[k];
        }
        __syncthreads();
    }
    values = block.in(values) + start;
    const u32 first_factor = inputs.table_stride > 0 ? NO_COLUMNS : block.first_factor();
    UNROLL for (int k = 0; k < 4; k++) {
        if (inputs.factor != 1) sum[k] *= Wide(inputs.factor);
        if (first_factor != NO_COLUMNS && start < BLOCK && finite(sum[k])) {
            sum[k] *= __ldg(inputs.context.columns + first_factor + start + k);
            if constexpr (sizeof(Wide) == 4) sum[k] = clamped(sum[k]);
        }
        if (inputs.accumulate && start + k < block.len()) sum[k] += widen(values[k]);
    }
    fit<Element>(sum);
    UNROLL for (int k = 0; k < 4; k++) {
        if (start + k < block.len()) round_to(values[k], sum[k]);
    }
}
