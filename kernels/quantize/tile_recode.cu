// Decodes several inputs of CNTK columns and encodes their sum, which stays in shared memory.
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "tiles.cuh"

// `from` and `to` cut a tensor into the same tiles. Only the number of words in a column may differ.
TILE_KERNEL(2) recode_tiles(Table from, Inputs inputs, Table to, Residuals residuals, u8* packed) {
    const u32 found = from.find(blockIdx.x);
    const Entry<Format> source = from.entry(found);
    const Tile tile = tile_over(source, residuals.old + source.offset);
    decode_tile<true>(source, tile, inputs);
    const Window<const Wide> old(tile, residuals.old + source.offset);
    stream_quads(
        old.end,
        [&](u32 at, Four& residual, Four&) {
            if (residuals.old) old.load(at, residual);
        },
        [&](u32 at, Four& residual, Four& v) {
            load_scaled(tile, at, inputs.factor, v);
            if (residuals.old) add_quad(v, residual);
            store_quad(tile.padded + at, v);
        });
    encode_tile(to, found, tile.shift, residuals.next, packed);
}
