// Where the parts of a packed matrix stand. This is the same for every instruction set.
//
// A panel holds 16 columns as a run of 64-byte lines, and a line holds their weights for the next
// few inputs, as the format's file in weights/ lays them out. Whatever fills no line or panel is
// padded with 0.
#pragma once

#include <algorithm>

#include "runtime/failure.hpp"
#include "runtime/team.hpp"

namespace primcache {

constexpr int64_t panel_columns = 16;
constexpr int64_t line_bytes = 64;

// So many adjacent inputs are rotated together.
constexpr int64_t rotation_size = 64;

// Two adjacent int8 products add up to at most 255 * 128 in magnitude, so an int32 holds the sum of
// this many. A longer row is summed in spans.
constexpr int64_t int8_span = 131072;

constexpr int64_t rotated_size(int64_t inner) { return rounded_up(inner, rotation_size); }

struct Geometry {
    int inputs_per_line;
    int inputs_per_block; // the inputs are padded to a multiple of this
    bool has_scales;      // in a tail
};

// Any build's would do. It throws for a dtype that is no weight format.
namespace portable {
Geometry geometry_of(pc_dtype dtype);
}

struct Matrix : pc_matrix {
    explicit Matrix(const pc_matrix &matrix) : pc_matrix(matrix) {
        const Geometry geometry = portable::geometry_of(dtype);
        lines_ = rounded_up(inner, geometry.inputs_per_block) / geometry.inputs_per_line;
        has_scales_ = geometry.has_scales;
    }

    bool is_int8() const { return dtype == PC_INT8; }
    int64_t panels() const { return pieces(columns, panel_columns); }
    int64_t lines() const { return lines_; }
    int64_t panel_bytes() const { return lines() * line_bytes; }
    int64_t spans() const { return std::max<int64_t>(1, pieces(inner, int8_span)); }

    int64_t tail() const { return panels() * panel_bytes(); }

    // The tail is a few arrays with 4 bytes for each column of each panel. These are offsets in it:
    // of the factor and exponent of a column's Scale, and of the sum of its values in a span.
    int64_t factor(int64_t column) const { return 4 * column; }
    int64_t exponent(int64_t column) const { return array_bytes() + 4 * column; }
    int64_t total(int64_t span, int64_t column) const {
        return (2 + span) * array_bytes() + 4 * column;
    }

    int64_t bytes() const { return tail() + (has_scales_ ? (2 + spans()) * array_bytes() : 0); }

  private:
    int64_t array_bytes() const { return 4 * panels() * panel_columns; }

    int64_t lines_;
    bool has_scales_;
};

} // namespace primcache
