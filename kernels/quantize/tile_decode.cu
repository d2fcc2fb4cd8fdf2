// Decodes CNTK columns that fit in shared memory.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "tiles.cuh"

template <bool SEVERAL>
INLINE void run(const Matrix& matrix, const Tiling& tiling, const Inputs& inputs, Element* values) {
    const Tile tile = tile_of(matrix, tiling, values);
    const Window<Element> output(tile, values);
    decode_tile<SEVERAL>(matrix, tiling, tile, inputs);
    stream_quads(
        tile,
        [&](u32 at, Four& old, Four&) {
            if (inputs.accumulate) output.load(at, old);
        },
        [&](u32 at, Four& old, Four& v) {
            load_scaled(tile, at, inputs.factor, v);
            if (inputs.accumulate) add_quad(v, old);
            output.store(at, v);
        });
}

TILE_KERNEL decode_tiles(Matrix matrix, Tiling tiling, Inputs inputs, Element* values) {
    run<false>(matrix, tiling, inputs, values);
}

TILE_KERNEL sum_tiles(Matrix matrix, Tiling tiling, Inputs inputs, Element* values) {
    run<true>(matrix, tiling, inputs, values);
}
