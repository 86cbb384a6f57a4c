// The inner loops of a product: a few rows by a few panels, with all their sums in registers.
#pragma once

#include "kernels/formats/weights.hpp"
#include "kernels/products/finish.hpp"

namespace primcache::PC_ISA {

// A strip is a few rows by a group of panels.
constexpr int group_panels = 4;
constexpr int64_t group_columns = group_panels * panel_columns;
constexpr int panel_vectors = panel_columns / lanes;

// One span of a strip's lines.
struct Strip {
    const char *inputs; // of the arithmetic's input_dtype, and padded with the panels
    int64_t pitch;
    const char *weights;
    int64_t panel_bytes;
    int64_t lines;
    int panels;
    float *sums;    // rows of group_columns
    bool is_sequel; // to an earlier span, whose sums it adds to

    // Weights that are needed later, and the bytes of each panel to fetch for a line that is read.
    const char *ahead;
    int64_t pace;

    // Where rows are lists of segments: the lines in each, those of the first that are done
    // already, and the bytes to add to their addresses.
    int64_t segment_lines, skipped_lines, offset;

    int columns;          // whose sums are wanted
    const Ending *ending; // if there is one, it takes those, which are whole vectors

    // For int8 only.
    const char *scales;
    const char *totals;
    const char *factors;
};

// An arithmetic is how a matrix's dtype is multiplied. A line has weights for `parts` times 4 bytes
// of each row. The sums of each `span` of lines start anew, and are then added in float32.
struct FloatSums {
    using Sum = Vector;
    // With 16 vector registers a strip's 12 sums span one panel, and with 32 its 24 span four.
    static constexpr int most_rows = lanes == 4 ? 2 : 6;

    // One long chain of additions would have several times eager's rounding error, and a group's
    // weights for it would not stay in the second-level cache.
    static int64_t even_span(int64_t lines, int64_t most) {
        return pieces(lines, pieces(lines, most));
    }
    static Vector value(Sum sum, const Strip &, int, int) { return sum; }
};

// Weights of any format without scales, which are widened as they are loaded, times float32.
template <pc_dtype dtype> struct Widening : FloatSums {
    static constexpr pc_dtype input_dtype = PC_FLOAT32;
    static constexpr int parts = WeightTraits<dtype>::geometry.inputs_per_line;

    static int64_t span(int64_t lines) { return even_span(lines, 384 / parts); }
    static Vector input(const char *from) { return splat(load<float>(from)); }
    static Vector weights(const char *line, int part, int vector) {
        return WeightTraits<dtype>::read(line, part, vector);
    }
    static Sum add(Sum sum, Vector input, Vector weights) {
        sum = fused(input, weights, sum);
#if defined(__AVX512F__) || PC_LANES == 8
        asm("" : "+v"(sum)); // or else GCC reorders a line's two parts, and runs out of registers
#endif
        return sum;
    }
};

// Several narrow factors in each lane, on both sides.
struct Packed {
    static constexpr int parts = 1;

    static Bits input(const char *from) { return Bits{} + load<uint32_t>(from); }
    static Bits weights(const char *line, int, int vector) {
        return load<Bits>(line + vector * sizeof(Bits));
    }
};

struct Bfloat16Dots : FloatSums, Packed {
    static constexpr pc_dtype input_dtype = PC_BFLOAT16;

    static int64_t span(int64_t lines) { return even_span(lines, 384); }
    static Sum add(Sum sum, Bits input, Bits weights) {
        return add_bfloat16_dots(sum, input, weights);
    }
};

// The sums are exact, so every instruction set gets the same bits.
template <bool uses_dot> struct Bytes : Packed {
    using Sum = Bits;
    static constexpr pc_dtype input_dtype = PC_UINT8;
    // Without the instruction, each product passes through a register of its own.
    static constexpr int most_rows = lanes == 4 ? 2 : uses_dot ? 6 : 4;

    static int64_t span(int64_t) { return int8_span / 4; }
    static Sum add(Sum sum, Bits input, Bits weights) {
        return uses_dot ? add_byte_dots(sum, input, weights) : sum + byte_products(input, weights);
    }
    static Vector value(Sum sum, const Strip &strip, int row, int column) {
        return scaled_back(sum, load<Scale>(strip.scales + row * sizeof(Scale)),
                           load<Bits>(strip.totals + 4 * column), load(strip.factors + 4 * column));
    }
};

template <typename Body, int... index>
[[gnu::always_inline]] inline void unrolled(Body body, std::integer_sequence<int, index...>) {
    (body(index), ...);
}

// Calls body(0) to body(count - 1) without a loop, so that what they index can stay in registers.
template <int count, typename Body> [[gnu::always_inline]] inline void unrolled(Body body) {
    unrolled(body, std::make_integer_sequence<int, count>());
}

// Fewer rows take more panels at once. That gives them enough independent sums, and memory delivers
// several streams faster than one.
constexpr int panels_at_once(int rows) {
    const int fitting = (lanes == 16 ? 24 : 8) / (rows * panel_vectors);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

// Sets the sums of `panels` panels from `first` on. Past the strip's last panel, it repeats that.
// A lone panel may be cut to a `width` of fewer vectors.
template <typename Math, bool is_listed, int rows, int panels, int width = panel_vectors>
[[gnu::flatten]] void multiply_panels(const Strip &strip, int first) {
    constexpr int vectors = panels * width;
    const int64_t lines = strip.lines, pitch = strip.pitch, pace = strip.pace;
    const int last_panel = strip.panels - 1;
    const auto panel = [=](int index) { return std::min(first + index, last_panel); };
    const char *weights[panels];
    unrolled<panels>([&](int p) { weights[p] = strip.weights + panel(p) * strip.panel_bytes; });
    const char *list = strip.inputs;
    int64_t ahead = strip.ahead - strip.weights;

    typename Math::Sum sums[rows][vectors];
    unrolled<rows * vectors>([&](int i) { sums[i / vectors][i % vectors] = typename Math::Sum{}; });
    int64_t skipped = strip.skipped_lines;
    for (int64_t line = 0; line < lines; skipped = 0, list += sizeof list) {
        const int64_t end =
            is_listed ? std::min(lines, line + strip.segment_lines - skipped) : lines;
        const int64_t offset = strip.offset + 4 * Math::parts * (skipped - line);
        const char *inputs[rows];
        unrolled<rows>([&](int row) {
            inputs[row] = list + row * pitch;
            if (is_listed) inputs[row] = load<const char *>(inputs[row]);
        });
#pragma GCC unroll 2
        for (; line < end; ++line, ahead += pace) {
            // Not in a lambda, whose calls GCC would drop for having no effect.
#pragma GCC unroll 4
            for (int p = 0; p < panels; ++p) __builtin_prefetch(weights[p] + ahead, 0, 2);
            unrolled<Math::parts * panels>([&](int i) {
                const int part = i / panels, p = i % panels;
                // Unless the address is hidden, GCC keeps a line in registers that the sums need.
                const char *from = weights[p] + line * line_bytes;
                if (part > 0) asm("" : "+r"(from));
                decltype(Math::weights(from, 0, 0)) loaded[width];
                unrolled<width>([&](int v) { loaded[v] = Math::weights(from, part, v); });
                const int64_t at = (is_listed ? offset : 0) + 4 * (line * Math::parts + part);
                unrolled<rows>([&](int row) {
                    const auto input = Math::input(inputs[row] + at);
                    unrolled<width>([&](int v) {
                        auto &sum = sums[row][p * width + v];
                        sum = Math::add(sum, input, loaded[v]);
                    });
                });
            });
        }
    }
    float *const corner = strip.sums + first * panel_columns;
    const Strip ends = strip; // which no store can be taken to change
    // A copy, or else GCC keeps the sums in memory all along.
    Vector totals[vectors][rows];
    unrolled<rows * vectors>([&](int i) {
        const int row = i / vectors, v = i % vectors;
        const int column = panel(v / width) * panel_columns + v % width * lanes;
        const Vector sum = Math::value(sums[row][v], ends, row, column);
        totals[v][row] =
            ends.is_sequel ? load(corner + row * group_columns + v * lanes) + sum : sum;
    });
    if constexpr (Math::input_dtype == PC_FLOAT32)
        if (ends.ending) {
            const Ending ending = *ends.ending;
            const int64_t column = first * panel_columns;
            for (int v = 0; v < vectors && column + v * lanes < ends.columns; ++v)
                ending.write(0, rows, column + v * lanes, lanes, totals[v]);
            return;
        }
    unrolled<rows * vectors>([&](int i) {
        store(corner + i / vectors * group_columns + i % vectors * lanes,
              totals[i % vectors][i / vectors]);
    });
}

// Sets the sums of a strip of `count` rows, from 1 to Math::most_rows.
template <typename Math, bool is_listed = false, int rows = Math::most_rows>
void multiply(const Strip &strip, int count) {
    if constexpr (rows > 1)
        if (count < rows) return multiply<Math, is_listed, rows - 1>(strip, count);
    constexpr int panels = panels_at_once(rows);
    int first = 0;
    // Half a panel, as at the end of 8 or 24 outputs, takes two thirds of the time.
    if constexpr (lanes == 8 && rows >= 5 && std::is_same_v<Math, Widening<PC_FLOAT32>>)
        if (strip.columns <= strip.panels * panel_columns - lanes) {
            for (; first + 1 < strip.panels; ++first)
                multiply_panels<Math, is_listed, rows, 1>(strip, first);
            return multiply_panels<Math, is_listed, rows, 1, 1>(strip, first);
        }
    for (; 2 * (strip.panels - first) > panels; first += panels)
        multiply_panels<Math, is_listed, rows, panels>(strip, first);
    // A narrow matrix would spend half of its time on the repeats of its last panel.
    if constexpr (panels > 1)
        if (first < strip.panels) multiply_panels<Math, is_listed, rows, panels / 2>(strip, first);
}

} // namespace primcache::PC_ISA
