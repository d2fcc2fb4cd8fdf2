// Decodes tall CNTK columns.
// variant f16: ELEMENT=f16
// variant bf16: ELEMENT=bf16
// variant f32: ELEMENT=float
// variant f64: ELEMENT=double
#include "tall.cuh"

// Values that a thread sums at a time.
constexpr int SUMS = 4;

// Calls `visit(row, field, i)` for each code of this thread's words `i`.
template <int BITS, class Visit> INLINE void each_value(const Matrix& matrix, const Span& span, Visit visit) {
    UNROLL for (int field = 0; field < WORD_BITS / BITS; field++) {
        const u64 first = span.first_word + field * matrix.words, end = min((field + 1) * matrix.words, matrix.rows);
        const u32 left = first < end ? min(end - first, u64(SPAN)) : 0;
        UNROLL for (int i = 0; i < BITS; i++) {
            if (i * THREADS < left) visit(first + i * THREADS, field, i);
        }
    }
}

// One input, at a width known to the compiler. Every word is asked for before the first is used.
template <int BITS, bool ACCUMULATE>
INLINE void decode_span(const Matrix& matrix, const Span& span, const u8* column, Wide factor, Element* values) {
    constexpr int FIELDS = WORD_BITS / BITS;
    Word words[BITS];
    UNROLL for (int i = 0; i < BITS; i++) {
        const u64 word = span.first_word + i * THREADS;
        words[i] = word < matrix.words ? load_word(column + (2 + word) * sizeof(Word)) : 0;
    }
    const Levels levels = levels_of(matrix, load_bounds(column));
    Wide old[FIELDS][BITS];
    if (ACCUMULATE) each_value<BITS>(matrix, span, [&](u64 row, int field, int i) { old[field][i] = widen(values[row]); });
    each_value<BITS>(matrix, span, [&](u64 row, int field, int i) {
        const Wide value = levels.value<SEVERAL_BITS>(words[i] >> field * BITS & ((1 << BITS) - 1)) * factor;
        values[row] = narrow<Element>(ACCUMULATE ? old[field][i] + value : value);
    });
}

// Any number of inputs, at any width.
template <bool ACCUMULATE>
INLINE void sum_span(const Matrix& matrix, const Span& span, const Inputs& inputs, Element* values) {
    const Word top = top_code(matrix);
    _Pragma("unroll 1") for (u32 base = 0; base < WORD_BITS && span.word(base) < matrix.words; base += SUMS) {
        Wide sum[SUMS], old[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) {
            // Adding to minus zero changes no bit.
            sum[i] = old[i] = -0.0;
            if (ACCUMULATE && span.holds(matrix, base + i)) old[i] = widen(values[span.row(matrix, base + i)]);
        }
        _Pragma("unroll 1") for (u32 input = 0; input < inputs.count; input++) {
            const u8* column = inputs.packed + input * inputs.stride + span.column * matrix.column_bytes();
            const Levels levels = levels_of(matrix, load_bounds(column));
            UNROLL for (int i = 0; i < SUMS; i++) {
                const Word word = load_word(column + (2 + min(span.word(base + i), matrix.words - 1)) * sizeof(Word));
                const Word code = word >> span.field(base + i) * matrix.bits & top;
                sum[i] += matrix.lossless() ? levels.value<LOSSLESS>(code) : levels.value<SEVERAL_BITS>(code);
            }
        }
        UNROLL for (int i = 0; i < SUMS; i++) {
            if (!span.holds(matrix, base + i)) continue;
            values[span.row(matrix, base + i)] = narrow<Element>(old[i] + sum[i] * Wide(inputs.factor));
        }
    }
}

template <bool ACCUMULATE> INLINE void run(const Matrix& matrix, u32 spans, const Inputs& inputs, Element* values) {
    const Span span(matrix, spans);
    values += span.column * matrix.rows;
    if constexpr (sizeof(Wide) == 4) {
        const u8* column = inputs.packed + span.column * matrix.column_bytes();
        switch (inputs.count == 1 ? matrix.bits : 0) {
            case 1: return decode_span<1, ACCUMULATE>(matrix, span, column, inputs.factor, values);
            case 2: return decode_span<2, ACCUMULATE>(matrix, span, column, inputs.factor, values);
            case 4: return decode_span<4, ACCUMULATE>(matrix, span, column, inputs.factor, values);
            case 8: return decode_span<8, ACCUMULATE>(matrix, span, column, inputs.factor, values);
        }
    }
    sum_span<ACCUMULATE>(matrix, span, inputs, values);
}

TALL_KERNEL decode_spans(Matrix matrix, u32 spans, Inputs inputs, Element* values) {
    run<false>(matrix, spans, inputs, values);
}

TALL_KERNEL accumulate_spans(Matrix matrix, u32 spans, Inputs inputs, Element* values) {
    run<true>(matrix, spans, inputs, values);
}
