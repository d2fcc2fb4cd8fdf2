// Encodes rotated and exact tensors.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool RESIDUAL>
INLINE void run(const Table& table, const Element* values, Residuals residuals, u64 mixed_seed, u8* packed) {
    const Warp warp = this_warp();
    if (warp.index >= table.workers) return;
    Block block = block_of(table, table.find(warp.index), warp.index);
    const Keys keys(mixed_seed, block);
    // The next block is not prefetched: that gains 2% on an H200, and loses 10% on an H100.
    do {
        Wide v[HELD];
        load_block(block.in(values), block.len(), v);
        encode_block<RESIDUAL>(v, block, residuals, keys, packed, warp.tile);
    } while (block.next());
}

BLOCK_KERNEL(7) encode_blocks(Table table, const Element* values, Residuals residuals, u64 mixed_seed, u8* packed) {
    run<false>(table, values, residuals, mixed_seed, packed);
}

BLOCK_KERNEL(4) encode_blocks_residual(Table table, const Element* values, Residuals residuals, u64 mixed_seed, u8* packed) {
    run<true>(table, values, residuals, mixed_seed, packed);
}
