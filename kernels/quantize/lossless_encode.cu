// Packs values without loss. One kernel finds each block's mode and size, and a second writes each block
// straight to its final place. The kernels make the same choices as src/cpu/lossless, so the bytes are equal.
#include "lossless_writer.cuh"

constexpr u32 EXPONENTS = 256, MOST_USUAL = 15, STEP_WIDTHS = 32;

// A few hundred of a block's values. An odd stride meets every column of the usual matrices.
struct Sample {
    u32 count, value;

    INLINE Sample(const Values& values) {
        const u32 stride = values.len / 256 | 1;
        count = (values.len + stride - 1) / stride;
        value = is_own() ? values.get(threadIdx.x * stride) : 0;
    }

    INLINE bool is_own() const { return threadIdx.x < count; }

    // How often each exponent occurs.
    INLINE const u32* histogram(Kind kind) const {
        __shared__ u32 counts[EXPONENTS];
        if (threadIdx.x < EXPONENTS) counts[threadIdx.x] = 0;
        __syncthreads();
        if (is_own()) atomicAdd(counts + kind.exponent(value), 1);
        __syncthreads();
        return counts;
    }
};

// The exponent at which the classes start: just above those of most values.
INLINE u32 top_of(Kind kind, const Values& old) {
    const Sample sample(old);
    const u32* counts = sample.histogram(kind);
    const u32 exponent = EXPONENTS - 1 - threadIdx.x, own = threadIdx.x < EXPONENTS ? counts[exponent] : 0;
    const u32 above = sums(own).before, most = sample.count / 8;
    return sums(above <= most && most < above + own ? exponent : 0).total;
}

struct Step {
    u32 size_less_one, is_down;

    INLINE Step(Kind kind, u32 old, u32 value) {
        const u32 unused = 32 - 8 * kind.size;
        const int step = int(value - old << unused) >> unused;
        is_down = step < 0;
        size_less_one = is_down ? ~step : step - 1;
    }
};

// Chooses a class's code, where `counts[b]` steps have a size of b bits. Returns 0 if all steps are single
// units, or else one more than the order of the shortest Exp-Golomb code. Each lane tries one order.
INLINE u32 order_for(const u32 (&counts)[STEP_WIDTHS]) {
    const u32 widest = log2_of(__ballot_sync(ALL_LANES, counts[lane()] > 0) | 1), order = lane();
    u32 sixteenths = 0;
    ROLLED for (u32 bits = 0; bits <= widest; bits++) {
        const u32 more = bits - order - 1;
        sixteenths += counts[bits] * (16 * (order + 1) + (bits > order ? 32 * more + (32 >> more) : 0));
    }
    u64 best = order < widest ? u64(sixteenths) << 32 | order + 1 : ~0ull << 32;
    UNROLL for (int distance = WARP / 2; distance > 0; distance /= 2) best = min(best, __shfl_xor_sync(ALL_LANES, best, distance));
    return best;
}

// How a block's changes are coded. The plan keeps this, so that it is worked out only once.
struct alignas(8) Choices { u8 orders[CLASSES]; };
__shared__ Choices choices;
__shared__ u32 chosen_top;

// Leaves the order of each class in `choices`.
INLINE void choose_orders(Kind kind, const Values& old, const Values& values, u64 changed, u32 top) {
    __shared__ u32 widths[CLASSES][STEP_WIDTHS];
    if (threadIdx.x < CLASSES * STEP_WIDTHS) widths[threadIdx.x / STEP_WIDTHS][threadIdx.x % STEP_WIDTHS] = 0;
    __syncthreads();
    for_each(changed, [&](u32 at) {
        const u32 before = old.get(at);
        atomicAdd(&widths[kind.class_of(before, top)][32 - __clz(Step(kind, before, values.get(at)).size_less_one)], 1);
    });
    __syncthreads();
    if (const u32 warp = threadIdx.x / WARP; warp < CLASSES) {
        const u32 order = order_for(widths[warp]);
        if (lane() == 0) choices.orders[warp] = order, chosen_top = top;
    }
    __syncthreads();
}

// Returns false, and writes nothing, if there is a base and the values equal it.
template <bool WRITES> INLINE bool put_changes(Kind kind, const Values& old, const Values& values, Streams<WRITES>& out) {
    const u32 top = WRITES ? chosen_top : top_of(kind, old);
    read_planes<4>(old, values, [&](u32 before, u32 after) { return kind.class_of(before, top) | (before != after) * CLASSES; });
    const u64 changed = planes[3][threadIdx.x] & values.present();
    if constexpr (!WRITES) {
        if (!__syncthreads_or(changed != 0) && old.at != nullptr) return false;
        choose_orders(kind, old, values, changed, top);
    }

    out.put_field(top, 8);
    ROLLED for (u32 each = 0; each < CLASSES; each++) {
        const u64 members = matching<3>(each) & values.present();
        if (out.put_subset(members, members & changed) > 0) out.put_field(choices.orders[each], 5);
    }
    out.put_codes(changed, [&](u32 at) {
        const u32 before = old.get(at), order = choices.orders[kind.class_of(before, top)], least = order - (order > 0);
        const Step step(kind, before, values.get(at));
        const u32 shifted = step.size_less_one + (1 << least), width = log2_of(shifted);
        return Code{width - least + (order > 0), shifted - (1u << width) << 1 | step.is_down, width + 1};
    });
    return true;
}

template <bool WRITES> INLINE void put_alone(Kind kind, const Values& values, Streams<WRITES>& out) {
    __shared__ u32 rank_of[EXPONENTS], usual[MOST_USUAL];
    const u32* counts = Sample(values).histogram(kind);
    const u32 own = threadIdx.x;
    u32 rank = MOST_USUAL;
    if (own < EXPONENTS) {
        if (counts[own] > 0) {
            rank = 0;
            for (u32 other = 0; other < EXPONENTS; other++) rank += counts[other] + (other < own) > counts[own];
        }
        rank_of[own] = min(rank, MOST_USUAL);
        if (rank < MOST_USUAL) usual[rank] = own;
    }
    const u32 usual_count = sums(rank < MOST_USUAL).total;
    u64 left = values.present();
    read_planes<4>(values, values, [&](u32, u32 value) { return rank_of[kind.exponent(value)]; });

    out.put_field(usual_count, 4);
    ROLLED for (u32 each = 0; each < usual_count; each++) {
        const u64 chosen = matching<4>(each) & left;
        out.put_field(usual[each], kind.width);
        out.put_subset(left, chosen);
        left ^= chosen;
    }
    out.put_each(left, kind.width, [&](u32 at) { return kind.exponent(values.get(at)); });
    out.fields = out.fields + 7 & ~7;
    out.put_each(values.present(), kind.rest_bits(), [&](u32 at) {
        const u32 value = values.get(at);
        return value & kind.mantissa_mask() | value >> kind.width & ~kind.mantissa_mask();
    });
}

template <bool WRITES> INLINE bool put_block(u32 mode, Kind kind, Values base, const Values& values, Streams<WRITES>& out) {
    if (mode == FROM_ZEROS) base.at = nullptr;
    if (mode != ALONE) return put_changes(kind, base, values, out);
    put_alone(kind, values, out);
    return true;
}

// Must match `PLAN_WORDS` in src/gpu/lossless.rs. A plan is the tensor's packed size, then a `Planned` for each block.
struct Planned {
    u32 size, head : 24, top : 8;
    Choices choices;
};
static_assert(sizeof(Planned) == 16);

LOSSLESS_KERNEL plan_lossless(Kind kind, const u8* tensor, const u8* base_tensor, u64 count, u64* plan) {
    const Values values(tensor, count, kind), base(base_tensor, count, kind);
    base.fetch(), values.fetch();
    const u32 plain = values.len * kind.size;
    Planned& planned = reinterpret_cast<Planned*>(plan + 1)[blockIdx.x];
    u32 best = plain;
    if (threadIdx.x == 0) planned = {plain};
    // The mode ALONE keeps each float's sign and mantissa, which are half of its bits or more. So the search
    // stops once a mode has halved the size.
    ROLLED for (u32 turn = base.at == nullptr; turn < 3 && 2 * best >= plain; turn++) {
        const u32 mode = (FROM_BASE + turn) % 3;
        if (mode == FROM_ZEROS) {
            const Sample sample(values);
            if (4 * sums(sample.is_own() && sample.value == 0).total <= sample.count) continue;
        }
        Streams<false> out = {};
        const bool has_changed = put_block(mode, kind, base, values, out);
        const u32 unary_bytes = (out.unary + 7) / 8, size = has_changed ? HEAD_BYTES + unary_bytes + (out.fields + 7) / 8 : 0;
        if (size < best && threadIdx.x == 0) planned = {size, unary_bytes << 2 | mode, chosen_top, choices};
        best = min(best, size);
    }
    if (threadIdx.x == 0) atomicAdd(plan, u64(4 + best));
}

// `packed` must hold `words` zeroed words, at least one for each block. Whatever the plan says, nothing outside
// them is written.
LOSSLESS_KERNEL encode_lossless(Kind kind, const u8* tensor, const u8* base_tensor, u64 count, const u64* plan, u32* packed, u64 words) {
    const Values values(tensor, count, kind), base(base_tensor, count, kind);
    const Planned* planned = reinterpret_cast<const Planned*>(plan + 1);
    const u32 size = planned[blockIdx.x].size, head = planned[blockIdx.x].head;
    if (size == 0) return;
    base.fetch(), values.fetch();
    if (threadIdx.x == 0) packed[blockIdx.x] = size, chosen_top = planned[blockIdx.x].top, choices = planned[blockIdx.x].choices;
    u64 earlier = 0;
    for (u32 block = threadIdx.x; block < blockIdx.x; block += THREADS) earlier += planned[block].size;
    const u64 start = 4ull * gridDim.x + wide_sums(earlier).total, first_word = min(start / 4, words);
    Streams<true> out = {packed + first_word, u32(min(words - first_word, u64(BLOCK + 1))), 0, u32(start % 4 * 8)};
    if (size == values.len * kind.size) return out.put_each(values.present(), 8 * kind.size, [&](u32 at) { return values.get(at); });
    out.put_field(head, 8 * HEAD_BYTES);
    out.unary = out.fields;
    out.fields += 8 * (head >> 2);
    put_block(head & 3, kind, base, values, out);
}
