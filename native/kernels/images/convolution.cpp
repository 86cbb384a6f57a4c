// A convolution of any size and layout: the copies into and out of channels-last, around a product.
#include "kernels/builds.hpp"
#include "kernels/images/images.hpp"
#include "kernels/images/winograd.hpp"
#include "kernels/products/product.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int source_slot = 0, residual_slot = 3;

// An operand or the result, as the caller has it and as the product takes it.
struct Layouts {
    Images given, wanted;

    Layouts(const Images &given, pc_dtype dtype)
        : given(given), wanted(given.channels_last(dtype)) {}

    int64_t copy_bytes() const { return given.lies_like(wanted) ? 0 : wanted.bytes(); }
};

class Convolution final : public Step {
  public:
    explicit Convolution(const pc_convolution &spec)
        : spec_(spec), dtype_(spec.product.finish.dtype),
          multiplier_(spec.by_winograd ? winograd_multiplier(spec.product)
                                       : Multiplier::of(spec.product)) {}

    Needs needs(const Frame &frame) const override {
        const Call call(*this, frame);
        Needs needs = multiplier_->needs(frame, call.rows());
        needs.threads = std::max(needs.threads, call.threads_to_copy(frame));
        needs.workspace_bytes += call.copy_bytes();
        return needs;
    }

    void run(const Frame &frame, Team &team) const override {
        const Call call(*this, frame);
        const int threads = call.threads_to_copy(frame);
        Frame inner = frame;
        const auto redirect = [&](int slot, const Layouts &layouts) {
            if (!layouts.copy_bytes()) return false;
            inner.slots[slot] = inner.workspace;
            inner.workspace += layouts.copy_bytes();
            return true;
        };
        const auto bring = [&](int slot, const Layouts &layouts) {
            if (redirect(slot, layouts))
                copy_images(frame.slots[slot], layouts.given, inner.slots[slot], layouts.wanted,
                            threads, team);
        };
        bring(source_slot, call.source);
        bring(residual_slot, call.residual);
        const bool is_copied = redirect(PC_RESULT, call.result);
        multiplier_->run(inner, call.rows(), team);
        if (is_copied)
            copy_images(inner.slots[PC_RESULT], call.result.wanted, frame.slots[PC_RESULT],
                        call.result.given, threads, team);
    }

  private:
    struct Call {
        Call(const Convolution &step, const Frame &frame)
            : is_pointwise(step.is_pointwise()), result(step.images(frame, PC_RESULT), step.dtype_),
              source(is_pointwise ? step.sampled(frame) : step.images(frame, source_slot),
                     is_pointwise ? step.dtype_ : step.multiplier_->window_dtype()),
              residual(frame.shape(residual_slot).is_tensor() ? step.images(frame, residual_slot)
                                                              : result.wanted,
                       step.dtype_),
              windows{step.spec_, source.given.channels * bytes_of(source.wanted.dtype), {}, {}} {
            std::copy_n(source.given.sizes, 3, windows.source);
            std::copy_n(result.given.sizes, 3, windows.result);
        }

        Rows rows() const {
            return {result.given.count * result.given.positions(), source.wanted.dtype,
                    is_pointwise ? nullptr : &windows};
        }
        int64_t copy_bytes() const {
            return source.copy_bytes() + residual.copy_bytes() + result.copy_bytes();
        }
        int threads_to_copy(const Frame &frame) const {
            return threads_for(copy_bytes() / 4, frame.threads);
        }

        bool is_pointwise;
        Layouts result, source, residual;
        Windows windows;
    };

    Images images(const Frame &frame, int slot) const {
        return {frame.shape(slot), spec_.rank, dtype_};
    }

    // Whether each window is one position of the input.
    bool is_pointwise() const {
        for (int dim = 0; dim < 3; ++dim)
            if (spec_.window[dim] != 1 || spec_.pad_before[dim] != 0) return false;
        return true;
    }

    // The positions that such windows read.
    Images sampled(const Frame &frame) const {
        Images source = images(frame, source_slot);
        for (int dim = 0; dim < 3; ++dim) {
            source.sizes[dim] = pieces(source.sizes[dim], spec_.strides[dim]);
            source.strides[dim] *= spec_.strides[dim];
        }
        return source;
    }

    pc_convolution spec_;
    pc_dtype dtype_;
    std::unique_ptr<Multiplier> multiplier_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_convolution &spec) {
    return std::make_unique<Convolution>(spec);
}

} // namespace primcache::PC_ISA
