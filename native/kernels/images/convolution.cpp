// A convolution of any size and layout: any copies into channels-last, and then a product.
#include "kernels/builds.hpp"
#include "kernels/images/depthwise.hpp"
#include "kernels/images/images.hpp"
#include "kernels/images/winograd.hpp"
#include "kernels/products/product.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int source_slot = 0, residual_slot = 3;
// Fewer channels are read faster from a dense copy.
constexpr int64_t least_channels_with_gaps = 8;

// An operand, as the caller has it and as the product takes it.
struct Layouts {
    Images given, wanted;

    int64_t copy_bytes() const { return given.lies_like(wanted) ? 0 : wanted.bytes(); }
};

// Channels-last, and as they lie if that will do.
Images as_rows(const Images &images, pc_dtype dtype) {
    const bool keeps_gap = images.dtype == dtype && images.channels >= least_channels_with_gaps;
    return images.channels_last(dtype, keeps_gap ? images.gap() : 0);
}

// The positions in an image, if it has its channels first and not also last. Otherwise 0.
int64_t plane_of(const Images &images) {
    const bool is_first = images.lies_like(images.channels_first());
    return is_first && !images.lies_like(images.channels_last(images.dtype)) ? images.positions()
                                                                             : 0;
}

class Convolution final : public Step {
  public:
    explicit Convolution(const pc_convolution &spec)
        : spec_(spec), dtype_(spec.product.finish.dtype),
          multiplier_(spec.by_winograd ? winograd_multiplier(spec.product)
                                       : depthwise_multiplier(spec)),
          zeros_(spec.groups * spec.product.matrix.inner / spec.window[0] / spec.window[1]) {
        if (multiplier_) return;
        multiplier_ = Multiplier::of(spec.product);
        is_pointwise_ = spec.groups == 1 && spec.window[0] * spec.window[1] * spec.window[2] == 1;
    }

    std::optional<Reach> reach() const override {
        if (spec_.by_winograd) return std::nullopt; // each band would transform the filters again
        const int dim = 3 - spec_.rank;
        return Reach{1 << source_slot | 1 << residual_slot,
                     spec_.strides[dim],
                     spec_.pad_before[dim],
                     (spec_.window[dim] - 1) * spec_.dilations[dim] + 1,
                     spec_.product.matrix.inner,
                     spec_.rank + 2};
    }

    Needs needs(const Frame &frame) const override {
        const Call call(*this, frame);
        Needs needs = multiplier_->needs(call.with_gaps(frame), call.rows());
        needs.threads = std::max(needs.threads, call.threads_to_copy(frame));
        needs.workspace_bytes += call.copy_bytes();
        return needs;
    }

    void run(const Frame &frame, Team &team) const override {
        const Call call(*this, frame);
        const int threads = call.threads_to_copy(frame);
        Frame inner = call.with_gaps(frame);
        const auto bring = [&](int slot, const Layouts &layouts) {
            if (!layouts.copy_bytes()) return;
            inner.slots[slot] = inner.workspace;
            inner.workspace += layouts.copy_bytes();
            copy_images(frame.slots[slot], layouts.given, inner.slots[slot], layouts.wanted,
                        threads, team);
        };
        bring(source_slot, call.source);
        bring(residual_slot, call.residual);
        multiplier_->run(inner, call.rows(), team);
    }

  private:
    struct Call {
        Call(const Convolution &step, const Frame &frame)
            : result(step.images(frame, PC_RESULT)),
              source{step.images(frame, source_slot), result},
              residual{result.channels_last(step.dtype_), result.channels_last(step.dtype_)},
              windows{step.spec_, reinterpret_cast<const char *>(step.zeros_.data()), 0, 0, {}, {},
                      {}} {
            std::copy_n(step.spec_.pad_before, 3, windows.pad_before);
            windows.pad_before[3 - step.spec_.rank] -= frame.skipped_lines;
            has_windows = !step.is_pointwise_ || !step.sample(source.given, result);
            if (frame.shape(residual_slot).is_tensor()) {
                residual.given = step.images(frame, residual_slot);
                residual.wanted = as_rows(residual.given, step.dtype_);
            }
            const pc_dtype dtype = has_windows ? step.multiplier_->window_dtype() : step.dtype_;
            source_plane = has_windows ? 0 : plane_of(source.given);
            source.wanted = source_plane ? source.given : as_rows(source.given, dtype);
            source_gap = source.wanted.gap();
            windows.channels_bytes = source.given.channels * bytes_of(dtype);
            windows.position_bytes = windows.channels_bytes + source_gap * bytes_of(dtype);
            std::copy_n(source.given.sizes, 3, windows.source);
            std::copy_n(result.sizes, 3, windows.result);
        }

        Frame with_gaps(Frame frame) const {
            frame.gaps[source_slot] = source_gap;
            frame.gaps[residual_slot] = residual.wanted.gap();
            frame.gaps[PC_RESULT] = result.gap();
            return frame;
        }
        Rows rows() const {
            return {result.count * result.positions(), source.wanted.dtype,
                    has_windows ? &windows : nullptr, source_plane, plane_of(result)};
        }
        int64_t copy_bytes() const { return source.copy_bytes() + residual.copy_bytes(); }
        int threads_to_copy(const Frame &frame) const {
            return threads_for(copy_bytes() / 4, frame.threads);
        }

        Images result;
        Layouts source, residual;
        Windows windows;
        bool has_windows;
        int64_t source_plane, source_gap;
    };

    Images images(const Frame &frame, int slot) const {
        return {frame.shape(slot), spec_.rank, dtype_};
    }

    // Keeps just the positions that windows of one tap read. False, with nothing changed, if some
    // read padding, or if they lie apart but can be listed in place.
    bool sample(Images &source, const Images &result) const {
        Images sampled = source;
        for (int dim = 0; dim < 3; ++dim) {
            sampled.sizes[dim] = pieces(source.sizes[dim], spec_.strides[dim]);
            sampled.strides[dim] *= spec_.strides[dim];
            if (spec_.pad_before[dim] || sampled.sizes[dim] != result.sizes[dim]) return false;
        }
        if (sampled.positions() < source.positions() &&
            source.lies_like(as_rows(source, multiplier_->window_dtype())))
            return false;
        source = sampled;
        return true;
    }

    pc_convolution spec_;
    pc_dtype dtype_;
    std::unique_ptr<Multiplier> multiplier_;
    std::vector<float> zeros_;
    bool is_pointwise_ = false; // or else every call has windows
};

} // namespace

std::unique_ptr<Step> make_step(const pc_convolution &spec) {
    return std::make_unique<Convolution>(spec);
}

} // namespace primcache::PC_ISA
