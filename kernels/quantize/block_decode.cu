// Decodes rotated and exact tensors.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant bf16_sm80: ELEMENT=bf16 ARCH=80
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool SEVERAL> INLINE void run(const Table& table, const Inputs& inputs, Element* values) {
    const Warp warp = this_warp();
    if (warp.index >= table.warps) return;
    Block block = block_of(table, find_entry(table, warp.index), warp.index);
    const Keys keys(inputs.mixed_seed, block);
    do {
        // A packed block of b bits lies in b + 1 cache lines.
        const u8* next = inputs.packed + block.packed_offset + block.bytes();
        if (block.left > int(BLOCK) && lane() <= block.bits % WORD_BITS) prefetch(next + lane() * 128);
        Wide v[HELD];
        sum_inputs<SEVERAL>(inputs, keys, block, warp.tile, v);
        if (SEVERAL && inputs.accumulate) add_block(block.in(values), block.len(), v);
        store_block(block.in(values), block.len(), v);
    } while (block.next());
}

// One input, which overwrites.
BLOCK_KERNEL(1) decode_blocks(Table table, Inputs inputs, Element* values) { run<false>(table, inputs, values); }

BLOCK_KERNEL(2) sum_blocks(Table table, Inputs inputs, Element* values) { run<true>(table, inputs, values); }
