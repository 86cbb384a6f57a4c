#include "kernels/products/finish.hpp"

#include "kernels/rows/functions.hpp"

namespace primcache::PC_ISA {
namespace {

template <typename Function>
[[gnu::flatten]] void map(Function function, Tile from, Tile to, Extent extent) {
    for (int64_t row = 0; row < extent.rows; ++row)
        for_each_vector(extent.columns, [&](int64_t column, int count) {
            write(to, row, column, function(read(from, row, column, lanes)), count);
        });
}

// `bias` and `residual` have rows of `dtype`, or no data. `to` has rows of `to_dtype`.
template <pc_dtype dtype, pc_dtype to_dtype>
[[gnu::flatten]] void add_terms(Tile sums, Tile bias, Tile residual, Tile to, Extent extent) {
    for (int64_t row = 0; row < extent.rows; ++row)
        for_each_vector(extent.columns, [&](int64_t column, int count) {
            const int64_t offset = column * bytes_of(dtype);
            Vector x = read(sums, row, column, lanes);
            if (bias.data) x += read_adjacent<dtype>(bias.data + offset, count);
            if (residual.data) x += read_adjacent<dtype>(residual.row(row) + offset, count);
            write_adjacent<to_dtype>(to.row(row) + column * bytes_of(to_dtype), x, count);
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
    if (!name.empty()) activate_ = with_function(name, spec.parameters, over_tiles, over_tiles);
}

void Finish::prefetch(const Frame &frame, const Patch &patch) const {
    const int64_t size = bytes_of(spec_.dtype);
    for (const pc_place place : {spec_.residual, spec_.result})
        if (const char *const whole = frame.at(place))
            for (int64_t row = patch.row; row < patch.row + patch.extent.rows; ++row)
                for (int64_t at = 0; at < patch.extent.columns * size; at += 64)
                    __builtin_prefetch(whole + (row * columns_ + patch.column) * size + at);
}

void Finish::operator()(const Frame &frame, const Patch &patch) const {
    const auto tile = [&](pc_place place, int64_t row) {
        const Tile whole = dense_rows(frame.at(place), spec_.dtype, columns_);
        return whole.data ? whole.corner(row, patch.column) : whole;
    };
    const Tile bias = tile(spec_.bias, 0), residual = tile(spec_.residual, patch.row);
    const Tile result = tile(spec_.result, patch.row), &sums = patch.sums;
    with_constant(spec_.dtype, [&](auto dtype) {
        if (!activate_) return add_terms<dtype, dtype>(sums, bias, residual, result, patch.extent);
        add_terms<dtype, PC_FLOAT32>(sums, bias, residual, sums, patch.extent);
        activate_(sums, dtype == PC_FLOAT32 ? result : sums, patch.extent);
        if (dtype != PC_FLOAT32) scatter(sums, result, patch.extent);
    });
}

} // namespace primcache::PC_ISA
