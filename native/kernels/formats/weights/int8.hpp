// A column's rotated weights for four inputs share 32 bits, as the dot-product instruction takes
// them. The tail has each column's scale, and the sums of its values.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/formats/weight_rounding.hpp"
#include "kernels/formats/weights/panel.hpp"

namespace primcache::PC_ISA {

template <> struct WeightTraits<PC_INT8> {
    static constexpr Geometry geometry = {4, rotation_size, true};

    // Notes each block's steady input.
    static void survey(const Tile &plain, const Matrix &matrix, int8_t *notes) {
        for (int64_t first = 0; first < matrix.inner; first += rotation_size) {
            const Extent extent{matrix.columns, std::min(rotation_size, matrix.inner - first)};
            *notes++ = int8_t(steady_input(plain.corner(0, first), extent));
        }
    }

    static void pack(const WeightPanel &panel) {
        const Matrix &matrix = panel.matrix;
        const int64_t length = rotated_size(matrix.inner);
        gather(panel.plain, panel.floats, panel.extent);
        for (int64_t column = 0; column < panel_columns; ++column) {
            char *const bytes = panel.floats.row(column);
            const bool is_padding = column >= panel.extent.rows;
            Scale scale = {};
            if (is_padding)
                std::fill_n(bytes, length, 0);
            else
                scale =
                    quantize_column(reinterpret_cast<float *>(bytes), matrix.inner, panel.notes);
            put(panel.tail + matrix.factor(panel.first + column), scale.factor);
            put(panel.tail + matrix.exponent(panel.first + column), int32_t{scale.exponent});
            for (int64_t span = 0; span < matrix.spans(); ++span) {
                const int64_t end = std::min(length, (span + 1) * int8_span);
                int32_t total = 0;
                for (int64_t at = span * int8_span; at < end; ++at) total += int8_t(bytes[at]);
                put(panel.tail + matrix.total(span, panel.first + column), total);
            }
            for (int64_t input = 0; input < length; input += 4)
                std::memcpy(four_weights(panel, column, input), bytes + input, 4);
        }
    }

    static void unpack(const WeightPanel &panel) {
        const Matrix &matrix = panel.matrix;
        // Rounding must not carry a finite weight beyond the largest number.
        const Vector limit = splat(largest_finite(panel.plain.dtype));
        for (int64_t column = 0; column < panel.extent.rows; ++column) {
            const int64_t index = panel.first + column;
            const float factor = load<float>(panel.tail + matrix.factor(index));
            const float power = std::ldexp(1.f, load<int32_t>(panel.tail + matrix.exponent(index)));
            for (int64_t first = 0; first < matrix.inner; first += rotation_size) {
                char bytes[rotation_size];
                for (int at = 0; at < rotation_size; at += 4)
                    std::memcpy(bytes + at, four_weights(panel, column, first + at), 4);
                Block block;
                for (int i = 0; i < block_vectors; ++i)
                    block[i] = to_float(Integers(load_8_bits(bytes + i * lanes) << 24) >> 24);
                rotate_back(block);
                for (int i = 0; i < block_vectors; ++i)
                    store(panel.floats.at(column, first + i * lanes),
                          smaller(limit, larger(-limit, block[i] * factor * power)));
            }
        }
        scatter(panel.floats, panel.plain, panel.extent);
    }

  private:
    template <typename Value> static void put(char *to, Value value) {
        std::memcpy(to, &value, sizeof value);
    }

    static float largest_finite(pc_dtype dtype) {
        return dtype == PC_FLOAT16 ? 65504 : dtype == PC_BFLOAT16 ? 0x1.fep127f : FLT_MAX;
    }

    // Where a column has its weights for four inputs, from a multiple of four on.
    static char *four_weights(const WeightPanel &panel, int64_t column, int64_t input) {
        return panel.values + 4 * column + input * (line_bytes / 4);
    }
};

} // namespace primcache::PC_ISA
