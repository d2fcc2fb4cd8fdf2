// Encodes rotated and exact tensors.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool RESIDUAL>
INLINE void run(const Table& table, const Element* values, Residuals residuals, const Context& context, u8* packed) {
    const Warp warp = this_warp();
    if (warp.index >= table.workers) return;
    Block block = block_of(table, table.find(warp.index), warp.index, context);
    do {
        // Only 16-bit values gain from a prefetch. Wider values keep the memory busy without one.
        if (sizeof(Element) == 2 && !RESIDUAL && lane() < 16 && block.left > int(BLOCK)) prefetch(block.in(values) + BLOCK + 64 * lane());
        Wide v[HELD];
        load_block(block.in(values), block.len(), v);
        encode_block<RESIDUAL>(v, block, residuals, context, packed, warp.tile);
    } while (block.next());
}

BLOCK_KERNEL(7) encode_blocks(Table table, const Element* values, Residuals residuals, Context context, u8* packed) {
    run<false>(table, values, residuals, context, packed);
}

BLOCK_KERNEL(4) encode_blocks_residual(Table table, const Element* values, Residuals residuals, Context context, u8* packed) {
    run<true>(table, values, residuals, context, packed);
}
