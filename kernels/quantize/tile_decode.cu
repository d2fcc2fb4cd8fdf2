// Decodes CNTK columns that fit in shared memory.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "tiles.cuh"

template <bool SEVERAL>
INLINE void run(const Table& table, const Inputs& inputs, Element* values) {
    const Entry<Format> entry = table.entry(table.find(blockIdx.x));
    values = displaced(values, entry.address);
    const Tile tile = tile_over(entry, values);
    // No registers are free for the window, so it waits in the shared memory that an encode uses for partial sums.
    auto& waiting = *reinterpret_cast<Window<Element>*>(tile.partial);
    if (threadIdx.x == 0) waiting = {tile, values};
    decode_tile<SEVERAL>(entry, tile, inputs);
    const Window<Element> output = waiting;
    // After that copy the compiler no longer knows that the pointer is global, and would use generic accesses.
    __builtin_assume(__isGlobal(output.origin));
    stream_quads(
        output.end,
        [&](u32 at, Four& old, Four&) {
            if (inputs.accumulate) output.load(at, old);
        },
        [&](u32 at, Four& old, Four& v) {
            load_scaled(tile, at, inputs.factor, v);
            if (inputs.accumulate) add_quad(v, old);
            output.store(at, v);
        });
}

// Six tiles of 256 threads fit in a multiprocessor's shared memory. Left alone, the assembler takes so
// many registers that only four can run.
TILE_KERNEL(3) decode_tiles(Table table, Inputs inputs, Element* values) {
    run<false>(table, inputs, values);
}

TILE_KERNEL(3) sum_tiles(Table table, Inputs inputs, Element* values) {
    run<true>(table, inputs, values);
}
