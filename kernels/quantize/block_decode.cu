// Decodes rotated and exact tensors, a block to a warp.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant bf16_sm80: ELEMENT=bf16 ARCH=80
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool SEVERAL> INLINE void run(const Table& table, const Inputs& inputs, Element* values) {
    const Warp warp = this_warp();
    if (warp.index >= table.warps) return;
    const Block block = block_of(table, find_entry(table, warp.index), warp.index);
    Wide v[HELD];
    sum_inputs<SEVERAL>(inputs, block, warp.tile, v);
    if (SEVERAL && inputs.accumulate) add_block(block.in(values), block.len, v);
    store_block(block.in(values), block.len, v);
}

// One input, which overwrites.
BLOCK_KERNEL decode_blocks(Table table, Inputs inputs, Element* values) { run<false>(table, inputs, values); }

BLOCK_KERNEL sum_blocks(Table table, Inputs inputs, Element* values) { run<true>(table, inputs, values); }
