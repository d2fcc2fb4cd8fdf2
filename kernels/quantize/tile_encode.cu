// Encodes CNTK columns that fit in shared memory, in one pass.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "tiles.cuh"

TILE_KERNEL(2) encode_tiles(Table table, const Element* values, Residuals residuals, u8* packed) {
    const u32 found = table.find(blockIdx.x);
    const Entry<Format> entry = table.entry(found);
    values = displaced(values, entry.address);
    const Tile tile = tile_over(entry, values);
    const Window<const Element> input(tile, values);
    const Window<const Wide> old(tile, residuals.old + entry.offset);
    stream_quads(
        input.end,
        [&](u32 at, Four& v, Four& residual) {
            input.load(at, v);
            if (residuals.old) old.load(at, residual);
        },
        [&](u32 at, Four& v, Four& residual) {
            if (residuals.old) add_quad(v, residual);
            store_quad(tile.padded + at, v);
        });
    encode_tile(table, found, tile.shift, residuals.next, packed);
}
