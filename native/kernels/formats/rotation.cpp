#include "kernels/formats/rotation.hpp"

#include <cmath>

#include "kernels/formats/tiles.hpp"

namespace primcache::PC_ISA {
namespace {

// Not finite if an element is not. The bits of magnitudes are ordered as they are, with NaN last.
float largest_magnitude(const char *from, int64_t length) {
    const auto later = [](Vector a, Vector b) {
        return Vector(Integers(a) > Integers(b) ? Integers(a) : Integers(b));
    };
    Vector largest = {};
    for (int64_t at = 0; at < length; at += rotation_size)
#pragma GCC unroll 16
        for (int i = 0; i < block_vectors; ++i)
            largest = later(largest, abs(load(from + 4 * (at + i * lanes))));
    return fold(largest, later);
}

int exponent_for(float magnitude) {
    if (magnitude == 0 || (magnitude > 0x1p-32f && magnitude < 0x1p32f)) return 0;
    return std::clamp(std::ilogb(magnitude), -126, 126);
}

} // namespace

[[gnu::flatten]] Rotated rotate_row(const char *from, pc_dtype dtype, int64_t inner, float *to) {
    const int64_t length = rotated_size(inner);
    char *const copy = reinterpret_cast<char *>(to);
    if (dtype != PC_FLOAT32 || inner != length) {
        const Extent extent{1, inner};
        gather(dense_rows(const_cast<char *>(from), dtype, inner), dense_tile(to, extent), extent);
        std::fill(to + inner, to + length, 0.f);
        from = copy;
    }

    const float magnitude = largest_magnitude(from, length);
    if (!std::isfinite(magnitude)) return {0, NAN, 0};
    const int exponent = exponent_for(magnitude);
    if (exponent != 0) {
        const float power = std::ldexp(1.f, -exponent);
        for (int64_t at = 0; at < length; at += lanes) store(to + at, load(from + 4 * at) * power);
        from = copy;
    }

    Vector low = {}, high = {};
    for (int64_t at = 0; at < length; at += rotation_size) {
        Block block;
#pragma GCC unroll 16
        for (int i = 0; i < block_vectors; ++i) block[i] = load(from + 4 * (at + i * lanes));
        rotate(block);
#pragma GCC unroll 16
        for (int i = 0; i < block_vectors; ++i) {
            store(to + at + i * lanes, block[i]);
            low = smaller(block[i], low);
            high = larger(block[i], high);
        }
    }
    return {-largest_lane(-low), largest_lane(high), exponent};
}

} // namespace primcache::PC_ISA
