// Unpacks the lossless format, as src/reference/lossless.rs defines it. Each code ends in a one of the
// unary stream, so a count of those ones lets every thread find its own codes.
#include "lossless.cuh"

// Reads bits, lowest first. Past the end they are zeros.
struct Reader {
    const u8* bytes;
    u32 len, next, held = 0;
    u64 bits = 0;

    INLINE Reader(const u8* bytes, u32 len, u32 bit) : bytes(bytes), len(len), next(bit / 8) { take(bit % 8); }

    INLINE void refill() {
        if (next < len) bits |= u64(bytes[next]) << held;
        next++, held += 8;
    }

    // `width` may be 32 at most.
    INLINE u32 take(u32 width) {
        ROLLED while (held < width) refill();
        const u32 value = bits & (1ull << width) - 1;
        bits >>= width, held -= width;
        return value;
    }

    // Takes zeros up to and including the next one, and returns their count. The stream must still hold a one.
    INLINE u32 take_unary() {
        u32 zeros = 0;
        ROLLED while (bits == 0 && next < len) zeros += held, held = 0, refill();
        const u32 more = bits == 0 ? 0 : __ffsll(bits) - 1;
        take(more + 1);
        return zeros + more;
    }
};

// Moves the lowest bits of `bits`, in order, to the positions that are set in `mask`.
INLINE u64 deposit(u64 bits, u64 mask) {
    u64 placed = 0;
    ROLLED for (; bits != 0 && mask != 0; bits >>= 1, mask &= mask - 1) placed |= bits & 1 ? mask & -mask : 0;
    return placed;
}

// Each thread has an equal share of the unary stream's bytes. This counts the ones before each share.
__shared__ u32 ones_before[THREADS];

// Reads a block's two streams. Every thread holds an equal copy, so all threads must call the methods that
// are not `const` together.
struct Streams {
    const u8* unary;
    u32 unary_len, fields_len, ones, next_code = 0, next_field = 0;
    // The only field that may differ between threads.
    bool is_damaged = false;

    INLINE Streams(const u8* unary, u32 unary_len, u32 fields_len) : unary(unary), unary_len(unary_len), fields_len(fields_len) {
        u32 own = 0;
        ROLLED for (u32 at = threadIdx.x * share(); at < min((threadIdx.x + 1) * share(), unary_len); at++) own += __popc(unary[at]);
        const auto found = sums(own);
        ones_before[threadIdx.x] = found.before, ones = found.total;
        __syncthreads();
    }

    INLINE u32 share() const { return (unary_len + THREADS - 1) / THREADS; }

    // The bit of the unary stream at which code number `code` starts, which is just after that many ones.
    INLINE u32 start_of(u32 code) const {
        if (code == 0 || code > ones) return 0;
        u32 thread = 0;
        UNROLL for (u32 step = THREADS / 2; step > 0; step /= 2) thread += ones_before[thread + step] < code ? step : 0;
        u32 at = thread * share(), left = code - ones_before[thread], byte = unary[at];
        ROLLED while (__popc(byte) < left && at + 1 < unary_len) left -= __popc(byte), byte = unary[++at];
        ROLLED for (; left > 1; left--) byte &= byte - 1;
        return 8 * at + __ffs(byte);
    }

    INLINE Reader codes_after(u32 codes) const { return {unary, unary_len, start_of(next_code + codes)}; }
    INLINE Reader fields_after(u32 bits) const { return {unary + unary_len, fields_len, next_field + bits}; }

    INLINE u32 take_field(u32 width) {
        const u32 value = fields_after(0).take(width);
        next_field += width;
        return value;
    }

    // Marks the block as damaged unless `holds` is true, and returns `holds`.
    INLINE bool expect(bool holds) {
        is_damaged |= !holds;
        return holds;
    }

    // Reads a subset of `members`. Returns the mask of this thread's chosen values, and sets `count` to the number
    // that are chosen in the whole block.
    INLINE u64 take_subset(u64 members, u32& count) {
        const u32 own = __popcll(members);
        const auto ranks = sums(own);
        const u32 all = ranks.total, rank = ranks.before;
        count = 0;
        if (all == 0 || !expect(next_code < ones)) return 0;
        const u32 count_bits = COUNT_ORDER + min(codes_after(0).take_unary(), 24u);
        next_code++;
        count = (1 << count_bits) + take_field(count_bits) - (1 << COUNT_ORDER);
        if (!expect(count <= all)) return 0;
        const u32 few = min(count, all - count);
        if (4 * few < all) return deposit(take_gaps(few, all, rank, own), members) ^ (few < count ? members : 0);

        Reader fields = fields_after(rank);
        const u64 low = fields.take(min(own, 32u)), bits = low | u64(fields.take(own - min(own, 32u))) << 32;
        next_field += all;
        expect(sums(__popcll(bits)).total == count);
        return deposit(bits, members);
    }

    // Reads the gaps that mark `few` of `all` members. This thread has `own` members, from number `rank` on.
    // Returns a mask of those that are marked.
    INLINE u64 take_gaps(u32 few, u32 all, u32 rank, u32 own) {
        __shared__ u32 marked[BLOCK / 32 + 3];
        if (few == 0 || !expect(few <= ones - next_code)) return 0;
        const u32 width = gap_bits(few, all), each = (few + THREADS - 1) / THREADS;
        const u32 first = min(threadIdx.x * each, few), end = min(first + each, few);
        const auto walk = [&](u64 place, bool marks) {
            if (first == end) return place;
            Reader codes = codes_after(first), fields = fields_after(first * width);
            ROLLED for (u32 gap = first; gap < end; gap++) {
                place += u64(codes.take_unary()) << width | fields.take(width);
                if (marks) atomicOr(marked + min(place, u64(all)) / 32, 1u << place % 32);
                place++;
            }
            return place;
        };
        for (u32 word = threadIdx.x; word < all / 32 + 3; word += THREADS) marked[word] = 0;
        const auto places = wide_sums(walk(0, false));
        if (!expect(places.total <= all)) return 0;
        walk(places.before, true);
        next_code += few, next_field += few * width;
        __syncthreads();
        const u32* words = marked + rank / 32;
        const u64 bits = __funnelshift_r(words[0], words[1], rank) | u64(__funnelshift_r(words[1], words[2], rank)) << 32;
        return own == SPAN ? bits : bits & (1ull << own) - 1;
    }
};

INLINE void apply_changes(Kind kind, const Values& values, Streams& in) {
    const u32 top = in.take_field(8);
    __shared__ u32 orders[CLASSES];
    read_planes<3>(values, values, [&](u32, u32 value) { return kind.class_of(value, top); });
    u64 changed = 0;
    ROLLED for (u32 each = 0; each < CLASSES; each++) {
        u32 count;
        changed |= in.take_subset(matching<3>(each) & values.present(), count);
        const u32 order = in.take_field(count > 0 ? 5 : 0);
        if (threadIdx.x == 0) orders[each] = order;
    }
    __syncthreads();
    // `coded` counts this thread's steps that have a unary code. `least_bits` is the size of all its steps' fields,
    // to which each zero in those codes adds one bit.
    u32 coded = 0, least_bits = 0;
    ROLLED for (u32 each = 0; each < CLASSES; each++) {
        const u32 own = __popcll(matching<3>(each) & changed);
        coded += orders[each] > 0 ? own : 0, least_bits += own * max(orders[each], 1u);
    }
    const auto codes = sums(coded);
    if (!in.expect(codes.total <= in.ones - in.next_code)) return;
    const u32 start = coded > 0 ? in.start_of(in.next_code + codes.before) : 0;
    const u32 zeros = coded > 0 ? in.start_of(in.next_code + codes.before + coded) - start - coded : 0;
    const auto bits = sums(least_bits + zeros);
    Reader unary(in.unary, in.unary_len, start), fields = in.fields_after(bits.before);
    in.next_field += bits.total;
    for_each(changed, [&](u32 at) {
        const u32 old = values.get(at), order = orders[kind.class_of(old, top)], least = order - (order > 0);
        const u32 width = least + (order > 0 ? unary.take_unary() : 0);
        if (!in.expect(width < 32)) return;
        const u32 field = fields.take(width + 1), step = (1u << width) + (field >> 1) - (1 << least) + 1;
        values.set(at, field & 1 ? old - step : old + step);
    });
}

INLINE void decode_alone(Kind kind, const Values& values, Streams& in) {
    u64 left = values.present();
    ROLLED for (u32 usual = in.take_field(4), count; usual > 0; usual--) {
        const u32 exponent = in.take_field(kind.width);
        const u64 chosen = in.take_subset(left, count);
        for_each(chosen, [&](u32 at) { values.set(at, exponent << kind.shift); });
        left ^= chosen;
    }
    const auto ranks = sums(__popcll(left));
    Reader exponents = in.fields_after(ranks.before * kind.width);
    for_each(left, [&](u32 at) { values.set(at, exponents.take(kind.width) << kind.shift); });
    in.next_field = in.next_field + ranks.total * kind.width + 7 & ~7;
    __syncthreads();
    ROLLED for (u32 at = threadIdx.x; at < values.len; at += THREADS) {
        const u32 rest = in.fields_after(at * kind.rest_bits()).take(kind.rest_bits());
        values.set(at, values.get(at) | rest & kind.mantissa_mask() | (rest & ~kind.mantissa_mask()) << kind.width);
    }
    in.next_field += values.len * kind.rest_bits();
}

// Returns whether this thread has found the block sound.
INLINE bool decode_block(Kind kind, const u8* packed, u64 packed_len, const Values& values, bool has_base) {
    const auto size_of = [&](u32 block) { return Reader(packed + 4ull * block, 4, 0).take(32); };
    u64 earlier = 0;
    for (u32 block = threadIdx.x; block < blockIdx.x; block += THREADS) earlier += size_of(block);
    const u64 start = 4ull * gridDim.x + wide_sums(earlier).total;
    const u32 size = size_of(blockIdx.x);
    if (start + size > packed_len || (blockIdx.x == gridDim.x - 1 && start + size < packed_len)) return false;
    packed += start;
    if (size == 0) return has_base;
    if (size == values.len * kind.size) {
        for (u32 at = threadIdx.x; at < size; at += THREADS) values.at[at] = packed[at];
        return true;
    }
    const u32 head = Reader(packed, size, 0).take(8 * HEAD_BYTES), mode = head & 3, unary_len = head >> 2;
    if (size < HEAD_BYTES + unary_len || mode > FROM_ZEROS || (mode == FROM_BASE && !has_base)) return false;
    if (mode == FROM_BASE) values.fetch();
    if (mode == FROM_ZEROS) {
        for (u32 at = threadIdx.x; at < values.len; at += THREADS) values.set(at, 0);
    }
    Streams in(packed + HEAD_BYTES, unary_len, size - HEAD_BYTES - unary_len);
    if (mode == ALONE) decode_alone(kind, values, in);
    else apply_changes(kind, values, in);
    return !in.is_damaged && in.next_field <= 8ull * in.fields_len;
}

// `packed` must be long enough for the list of block sizes. Whatever it holds, nothing outside the buffers is touched.
LOSSLESS_KERNEL decode_lossless(Kind kind, const u8* packed, u64 packed_len, u8* tensor, u64 count, u32 has_base, u32* refused) {
    const bool is_sound = decode_block(kind, packed, packed_len, Values(tensor, count, kind), has_base);
    if (__syncthreads_or(!is_sound) && threadIdx.x == 0) atomicAdd(refused, 1);
}
