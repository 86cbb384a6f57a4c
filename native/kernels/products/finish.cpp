#include "kernels/products/finish.hpp"

#include "kernels/images/images.hpp"
#include "kernels/rows/functions.hpp"

namespace primcache::PC_ISA {
namespace {

template <typename Function>
[[gnu::flatten]] void map(Function function, Tile from, Tile to, Extent extent) {
    for (int64_t row = 0; row < extent.rows; ++row)
        for_each_vector(extent.columns, [&](int64_t column, int count) {
            write(to, row, column, function(read(from, row, column, count)), count);
        });
}

// All have rows of one dtype, or no data.
struct Terms {
    Tile bias, scale, residual;
    float low, high;
};

template <pc_dtype dtype, pc_dtype to_dtype>
[[gnu::flatten]] void add_terms(Tile sums, Terms terms, Tile to, Extent extent) {
    const auto term = [](const char *row, int64_t column, int count) {
        return read_adjacent<dtype>(row + column * bytes_of(dtype), count);
    };
    for (int64_t row = 0; row < extent.rows; ++row)
        for_each_vector(extent.columns, [&](int64_t column, int count) {
            Vector x = read(sums, row, column, lanes);
            if (terms.scale.data)
                x = fused(x, term(terms.scale.data, column, count),
                          term(terms.bias.data, column, count));
            else if (terms.bias.data)
                x += term(terms.bias.data, column, count);
            if (terms.residual.data) x += term(terms.residual.row(row), column, count);
            write_adjacent<to_dtype>(to.row(row) + column * bytes_of(to_dtype),
                                     clip(x, terms.low, terms.high), count);
        });
}

} // namespace

Finish::Finish(const pc_finish &spec, int64_t columns) : spec_(spec), columns_(columns) {
    const std::string_view name = name_in(spec.function);
    const auto over_tiles = [](auto function) -> Activation {
        return [=](const Tile &from, const Tile &to, Extent extent) {
            map(function, from, to, extent);
        };
    };
    if (name == "relu")
        low_ = 0;
    else if (name == "clip")
        low_ = spec.parameters[0], high_ = spec.parameters[1];
    else if (!name.empty())
        activate_ = with_function(name, spec.parameters, over_tiles, over_tiles);
}

void Finish::prefetch(const Frame &frame, const Patch &patch) const {
    if (patch.plane) return;
    const int64_t bytes = patch.extent.columns * bytes_of(spec_.dtype);
    for (const pc_place place : {spec_.residual, spec_.result})
        if (const Tile tile = corner(frame, place, patch.row, patch.column); tile.data)
            for (int64_t row = 0; row < patch.extent.rows; ++row)
                for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(tile.row(row) + at);
}

void Finish::operator()(const Frame &frame, const Patch &patch) const {
    const auto tile = [&](pc_place place, int64_t row) {
        return corner(frame, place, row, patch.column);
    };
    const Terms terms{tile(spec_.bias, 0), spec_.has_scale ? tile(spec_.bias, 1) : Tile{},
                      tile(spec_.residual, patch.row), low_, high_};
    const Tile result = tile(spec_.result, patch.row), &sums = patch.sums;
    with_constant(spec_.dtype, [&](auto dtype) {
        if (!activate_ && !patch.plane)
            return add_terms<dtype, dtype>(sums, terms, result, patch.extent);
        add_terms<dtype, PC_FLOAT32>(sums, terms, sums, patch.extent);
        const bool is_last = can_end_in_registers(patch);
        if (activate_) activate_(sums, is_last ? result : sums, patch.extent);
        if (!is_last)
            patch.plane ? write_planes(frame, patch) : scatter(sums, result, patch.extent);
    });
}

void Finish::after_ending(const Frame &frame, const Patch &patch) const {
    if (!activate_) return;
    const Tile result = corner(frame, spec_.result, patch.row, patch.column);
    activate_(result, result, patch.extent);
}

// A few channels at a time, since planes a power of two apart compete for one set of the cache.
void Finish::write_planes(const Frame &frame, const Patch &patch) const {
    for_each_image(frame.at(spec_.result), spec_.dtype, columns_, patch.plane, patch.row,
                   patch.extent.rows, [&](const Tile &planes, int64_t done, int64_t rows) {
                       for_each_vector(patch.extent.columns, [&](int64_t column, int count) {
                           copy_tile(patch.sums.corner(done, column),
                                     planes.corner(0, patch.column + column), {rows, count});
                       });
                   });
}

} // namespace primcache::PC_ISA
