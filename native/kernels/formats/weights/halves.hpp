// What the 16-bit formats share: all but where a weight stands in its line.
#pragma once

#include "kernels/formats/weights/panel.hpp"

namespace primcache::PC_ISA {

template <pc_dtype dtype> struct HalfWeights {
    static constexpr Geometry geometry = {2, 2, false};

    static void pack(const WeightPanel &panel) {
        if (panel.plain.dtype != dtype) {
            gather(panel.plain, panel.floats, panel.extent);
            scatter(panel.floats, narrow_tile(panel), panel.extent);
        }
        std::fill_n(panel.values, panel.matrix.panel_bytes(), 0);
        for_each_element(panel, [](char *packed, char *plain) { std::memcpy(packed, plain, 2); });
    }

    static void unpack(const WeightPanel &panel) {
        // The elements wait in the second half of each row, which widening reaches last.
        WeightPanel staged = panel;
        staged.floats.data += panel.floats.pitch / 2;
        for_each_element(staged, [](char *packed, char *plain) { std::memcpy(plain, packed, 2); });
        if (panel.plain.dtype == dtype) return;
        gather(narrow_tile(staged), panel.floats, panel.extent);
        scatter(panel.floats, panel.plain, panel.extent);
    }

  private:
    // The 16-bit elements of a panel on the plain side. If the dtype is the same they are moved as
    // they are, which keeps the bits of a NaN.
    static Tile narrow_tile(const WeightPanel &panel) {
        if (panel.plain.dtype == dtype) return panel.plain;
        return {panel.floats.data, panel.floats.pitch, 2, dtype};
    }

    // Calls body(packed, plain) with the two places of each element.
    template <typename Body> static void for_each_element(const WeightPanel &panel, Body body) {
        const Tile narrow = narrow_tile(panel);
        const auto [columns, inner] = panel.extent;
        char *const values = panel.values;
        for (int64_t input = 0; input < inner; ++input)
#pragma GCC unroll 4
            for (int64_t column = 0; column < columns; ++column)
                body(values + WeightTraits<dtype>::offset(column, input), narrow.at(column, input));
    }
};

} // namespace primcache::PC_ISA
