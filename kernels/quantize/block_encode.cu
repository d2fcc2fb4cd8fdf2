// Encodes rotated and exact tensors, a block to a warp.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool RESIDUAL>
INLINE void run(const Table& table, const Element* values, Residuals residuals, u64 mixed_seed, u8* packed) {
    const Warp warp = this_warp();
    if (warp.index >= table.warps) return;
    const Block block = block_of(table, find_entry(table, warp.index), warp.index);
    Wide v[HELD];
    load_block(block.in(values), block.len, v);
    encode_block<RESIDUAL>(v, block, residuals, mixed_seed, packed, warp.tile);
}

BLOCK_KERNEL encode_blocks(Table table, const Element* values, Residuals residuals, u64 mixed_seed, u8* packed) {
    run<false>(table, values, residuals, mixed_seed, packed);
}

WIDE_BLOCK_KERNEL encode_blocks_residual(Table table, const Element* values, Residuals residuals, u64 mixed_seed, u8* packed) {
    run<true>(table, values, residuals, mixed_seed, packed);
}
