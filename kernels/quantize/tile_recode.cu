// Decodes several inputs of CNTK columns and encodes their sum, which stays in shared memory.
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "tiles.cuh"

// The two tilings differ only in their words.
TILE_KERNEL recode_tiles(Matrix from, Tiling from_tiling, Inputs inputs, Matrix to, Tiling to_tiling,
                         Residuals residuals, u8* packed) {
    Tile tile = tile_of(from, from_tiling, residuals.old);
    const Window<const Wide> old(tile, residuals.old);
    decode_tile<true>(from, from_tiling, tile, inputs);
    stream_quads(
        tile,
        [&](u32 at, Four& residual, Four&) {
            if (residuals.old) old.load(at, residual);
        },
        [&](u32 at, Four& residual, Four& v) {
            load_scaled(tile, at, inputs.factor, v);
            if (residuals.old) add_quad(v, residual);
            store_quad(tile.padded + at, v);
        });
    tile.words = to.words;
    encode_tile(to, to_tiling, tile, residuals.next, packed);
}
