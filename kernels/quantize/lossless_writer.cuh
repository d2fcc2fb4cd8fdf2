// A block's two streams of bits, as the lossless encoder counts or writes them.
#pragma once
#include "lossless.cuh"

// Puts one thread's stretch of bits into words that start as zeros. Other threads share its first and last word.
struct Writer {
    u32* words;
    u32 limit, word, used;
    u64 pending = 0;

    INLINE Writer(u32* words, u32 limit, u32 bit) : words(words), limit(limit), word(bit / 32), used(bit % 32) {}

    // `width` may be over 33 if the value is zero.
    INLINE void put(u64 value, u32 width) {
        pending |= value << used;
        ROLLED for (used += width; used >= 32; used -= 32, word++, pending >>= 32) flush();
    }

    INLINE void put_unary(u32 zeros) { put(0, zeros), put(1, 1); }

    INLINE void flush() const {
        if (u32(pending) != 0 && word < limit) atomicOr(words + word, u32(pending));
    }
};

// One value's code: the length of its unary part, which may be 0, and then a field of `width` bits.
struct Code { u32 unary_bits, field, width; };

// Writes a block's two streams, or without WRITES only counts their bits. Every thread holds an equal copy,
// so all threads must make every call together.
template <bool WRITES> struct Streams {
    u32* words;
    // The words that may be written, and the next bit of each stream.
    u32 limit, unary, fields;

    // Calls `fill` with a writer for each stream. They start `unary_after` and `fields_after` bits past the streams' ends.
    template <class Fill> INLINE void write(u32 unary_after, u32 fields_after, Fill fill) const {
        if constexpr (WRITES) {
            Writer to_unary(words, limit, unary + unary_after), to_fields(words, limit, fields + fields_after);
            fill(to_unary, to_fields);
            to_unary.flush(), to_fields.flush();
        }
    }

    INLINE void put_field(u32 value, u32 width) {
        if (threadIdx.x == 0) write(0, 0, [&](Writer&, Writer& out) { out.put(value, width); });
        fields += width;
    }

    // Writes `width` bits for each value of a mask.
    template <class Field> INLINE void put_each(u64 mask, u32 width, Field field_of) {
        const auto ranks = sums(__popcll(mask));
        write(0, ranks.before * width, [&](Writer&, Writer& out) { for_each(mask, [&](u32 at) { out.put(field_of(at), width); }); });
        fields += ranks.total * width;
    }

    // Writes a code for each value of a mask. `code_of` may have state, so a copy of it measures the codes first.
    template <class CodeOf> INLINE void put_codes(u64 mask, CodeOf code_of) {
        u64 lengths = 0;
        CodeOf counted = code_of;
        for_each(mask, [&](u32 at) {
            const Code code = counted(at);
            lengths += u64(code.unary_bits) << 32 | code.width;
        });
        const auto places = wide_sums(lengths);
        write(places.before >> 32, places.before, [&](Writer& to_unary, Writer& to_fields) {
            for_each(mask, [&](u32 at) {
                const Code code = code_of(at);
                if (code.unary_bits > 0) to_unary.put_unary(code.unary_bits - 1);
                to_fields.put(code.field, code.width);
            });
        });
        unary += places.total >> 32, fields += u32(places.total);
    }

    // Writes which of `members` are `chosen`, and returns the number that are chosen in the whole block.
    INLINE u32 put_subset(u64 members, u64 chosen) {
        const auto both = wide_sums(u64(__popcll(chosen)) << 32 | __popcll(members));
        const u32 all = both.total, count = both.total >> 32, few = min(count, all - count);
        if (all == 0) return 0;
        const u32 shifted = count + (1 << COUNT_ORDER), count_bits = log2_of(shifted);
        if (threadIdx.x == 0) write(0, 0, [&](Writer& out, Writer&) { out.put_unary(count_bits - COUNT_ORDER); });
        unary += count_bits - COUNT_ORDER + 1;
        put_field(shifted - (1 << count_bits), count_bits);

        if (4 * few >= all) {
            put_each(members, 1, [&](u32 at) { return chosen >> at % SPAN & 1; });
        } else if (few > 0) {
            const u64 marked = few < count ? members ^ chosen : chosen;
            const auto rank_of = [&](u32 place) { return u32(both.before) + __popcll(members & (1ull << place) - 1); };
            const u32 own_end = marked == 0 ? 0 : rank_of(63 - __clzll(marked)) + 1, width = gap_bits(few, all);
            u32 next = scan(own_end, [](u32 a, u32 b) { return max(a, b); }).before;
            put_codes(marked, [=](u32 at) mutable {
                const u32 gap = rank_of(at % SPAN) - next;
                next += gap + 1;
                return Code{(gap >> width) + 1, gap & (1 << width) - 1, width};
            });
        }
        return count;
    }
};
