// What a weight format is, and what it is given to pack.
#pragma once

#include "kernels/formats/matrix.hpp"
#include "kernels/formats/tiles.hpp"

namespace primcache::PC_ISA {

// Each format's file specialises this for the dtype that it stores, with:
//
//   geometry                   the sizes of its parts
//   pack(panel)                which writes the panel's values and its part of the tail
//   unpack(panel)              which writes the plain weights that a product computes with
//
// A format with scales also has `survey(plain, matrix, notes)`, which sees all the weights before
// any panel is packed. One without is widened to float32 as it is multiplied, and has:
//
//   offset(column, input)      where a weight is in its panel
//   read(line, input, vector)  a vector of the line's columns, for one of the line's inputs
template <pc_dtype> struct WeightTraits;

// Each row of its tiles is a column of the matrix.
struct WeightPanel {
    const Matrix &matrix;
    int64_t first; // column
    Extent extent;
    Tile plain;
    Tile floats; // spare memory, with rows of rotated_size(inner)
    char *values;
    char *tail;
    const int8_t *notes; // the survey's, one for each block of rotation_size inputs
};

} // namespace primcache::PC_ISA
