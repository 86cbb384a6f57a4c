// Which positions of the source make up one of the result, along one dimension. The rules and their
// roundings are those of ATen's Pool.h, AdaptivePooling.h and UpSample.h.
#pragma once

#include <cmath>

#include "kernels/images/images.hpp"

namespace primcache::PC_ISA {

struct Taps {
    int64_t first, count, gap;
    float weight; // an average's divisor, or the second tap's share in a linear blend

    int64_t end() const { return first + std::max<int64_t>(count - 1, 0) * gap + 1; }
};

class Axis {
  public:
    Axis(const pc_resample &spec, int dim, const Images &source, const Images &result)
        : spec_(spec), dim_(dim), from_(source.sizes[dim]), to_(result.sizes[dim]),
          is_absent_(dim < 3 - spec.rank), ratio_(ratio()),
          // torch gives small pictures to its channels-last loop, whatever their layout.
          is_by_channels_((spec.is_channels_last && source.channels > 3) ||
                          (spec.rank == 2 && result.sizes[1] + result.sizes[2] <= 128)) {}

    Taps operator()(int64_t at) const {
        if (is_absent_) return {0, 1, 1, 1};
        switch (spec_.sampling) {
        case PC_MAXIMUM:
        case PC_AVERAGE: return window(at);
        case PC_ADAPTIVE_AVERAGE: {
            const int64_t first = at * from_ / to_, count = pieces((at + 1) * from_, to_) - first;
            return {first, count, 1, float(count)};
        }
        case PC_LINEAR: return blend(at);
        case PC_REFLECT:
        case PC_REPLICATE: return {bordering(at - spec_.padding[dim_]), 1, 1, 1};
        default: return {std::min(nearest(at), from_ - 1), 1, 1, 1};
        }
    }

    // No fewer than the positions of the source that so many adjacent ones of the result span.
    int64_t span(int64_t count) const {
        if (spec_.sampling == PC_MAXIMUM || spec_.sampling == PC_AVERAGE)
            return std::min(from_, (count - 1) * spec_.strides[dim_] +
                                       (spec_.window[dim_] - 1) * spec_.dilations[dim_] + 1);
        if (spec_.sampling >= PC_REFLECT) return std::min(from_, count);
        const int64_t rounding = 3 + (from_ >> 19); // a position is a float32
        return int64_t(std::min<double>(from_, double(ratio_) * count + rounding));
    }

  private:
    float ratio() const {
        if (spec_.aligns_corners) return to_ > 1 ? float(from_ - 1) / float(to_ - 1) : 0;
        return spec_.ratios[dim_] ? spec_.ratios[dim_] : float(from_) / float(to_);
    }

    Taps window(int64_t at) const {
        const int64_t gap = spec_.dilations[dim_], padding = spec_.padding[dim_];
        const int64_t start = at * spec_.strides[dim_] - padding;
        const int64_t end = start + (spec_.window[dim_] - 1) * gap + 1;
        const int64_t first = start < 0 ? start + rounded_up(-start, gap) : start;
        const int64_t inside = std::max<int64_t>(std::min(end, from_) - first, 0);
        const int64_t count = gap == 1 ? inside : pieces(inside, gap);
        // What ceil_mode adds beyond the padding never counts.
        const int64_t padded = std::min(end, from_ + padding) - start;
        return {std::min(first, from_ - 1), count, gap,
                float(spec_.counts_padding ? padded : count)};
    }

    int64_t bordering(int64_t at) const {
        const int64_t last = from_ - 1, mirrored = last - std::abs(last - std::abs(at));
        return std::clamp<int64_t>(spec_.sampling == PC_REFLECT ? mirrored : at, 0, last);
    }

    float centre(int64_t at) const {
        const float middle = float(at) + 0.5f;
        return std::max(spec_.fuses ? std::fma(ratio_, middle, -0.5f) : ratio_ * middle - 0.5f,
                        0.f);
    }

    int64_t nearest(int64_t at) const {
        if (spec_.sampling == PC_NEAREST_EXACT)
            return int64_t(float(is_by_channels_ ? (at + 0.5) * ratio_ : centre(at) + 0.5));
        if (is_by_channels_ && to_ == from_) return at;
        if (is_by_channels_ && to_ == 2 * from_) return at / 2;
        return int64_t(float(at) * ratio_);
    }

    // A tap whose share is 0 is still read, as it turns an infinity into NaN.
    Taps blend(int64_t at) const {
        if (to_ == from_) return {at, 2, 0, 0};
        const float place = spec_.aligns_corners ? ratio_ * float(at) : centre(at);
        const int64_t first = std::min(int64_t(place), from_ - 1);
        return {first, 2, first < from_ - 1, std::clamp(place - float(first), 0.f, 1.f)};
    }

    const pc_resample &spec_;
    int dim_;
    int64_t from_, to_;
    bool is_absent_;
    float ratio_;
    bool is_by_channels_;
};

} // namespace primcache::PC_ISA
