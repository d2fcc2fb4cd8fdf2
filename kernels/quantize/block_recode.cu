// Decodes several inputs and encodes their sum, which stays in registers.
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "blocks.cuh"

template <bool RESIDUAL>
INLINE void run(const Table& from, const Inputs& inputs, const Table& to, Residuals residuals, const Context& context, u8* packed) {
    const Warp warp = this_warp();
    if (warp.index >= from.workers) return;
    const u32 found = from.find(warp.index);
    Block source = block_of(from, found, warp.index, inputs.context), target = block_of(to, found, warp.index, context);
    do {
        Wide v[HELD];
        sum_inputs<true>(inputs, source, warp.tile, v);
        // The padding past a tensor's end decodes to noise, which must not be encoded with the sum.
        if (source.len() < BLOCK) {
            UNROLL for (int i = 0; i < HELD; i++) v[i] = is_among(source.len(), i) ? v[i] : 0;
        }
        encode_block<RESIDUAL>(v, target, residuals, context, packed, warp.tile);
    } while (source.next() && target.next());
}

BLOCK_KERNEL(4) recode_blocks(Table from, Inputs inputs, Table to, Residuals residuals, Context context, u8* packed) {
    run<false>(from, inputs, to, residuals, context, packed);
}

BLOCK_KERNEL(3) recode_blocks_residual(Table from, Inputs inputs, Table to, Residuals residuals, Context context, u8* packed) {
    run<true>(from, inputs, to, residuals, context, packed);
}
