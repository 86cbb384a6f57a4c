// A line holds its columns' weights for one input.
#pragma once

#include "kernels/formats/weights/panel.hpp"

namespace primcache::PC_ISA {

template <> struct WeightTraits<PC_FLOAT32> {
    static constexpr Geometry geometry = {1, 1, false};

    static constexpr int64_t offset(int64_t column, int64_t input) {
        return input * line_bytes + 4 * column;
    }
    static Vector read(const char *line, int, int vector) {
        return load(line + offset(vector * lanes, 0));
    }

    static void pack(const WeightPanel &panel) {
        const Tile &plain = panel.plain;
        const auto [columns, inner] = panel.extent;
        if (columns < panel_columns) std::fill_n(panel.values, panel.matrix.panel_bytes(), 0);
        gather({plain.data, plain.stride, plain.pitch, plain.dtype},
               {panel.values, line_bytes, 4, PC_FLOAT32}, {inner, columns});
    }

    static void unpack(const WeightPanel &panel) {
        gather({panel.values, 4, line_bytes, PC_FLOAT32}, panel.floats, panel.extent);
        scatter(panel.floats, panel.plain, panel.extent);
    }
};

} // namespace primcache::PC_ISA
