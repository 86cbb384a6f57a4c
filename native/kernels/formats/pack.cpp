// Writes a packed matrix from a plain one or the reverse, a panel at a time.
#include "kernels/builds.hpp"
#include "kernels/formats/weights.hpp"

namespace primcache::PC_ISA {
namespace {

template <typename Traits> class Pack final : public Step {
  public:
    explicit Pack(const pc_pack &spec)
        : spec_(spec), matrix_(spec.matrix), length_(rotated_size(matrix_.inner)) {
        const pc_tensor &layout = spec.layout;
        if (layout.rank != 2 || layout.sizes[0] != matrix_.columns ||
            layout.sizes[1] != matrix_.inner)
            throw Failure(PC_FAILED, "expected a plain weight of the packed matrix's sizes");
    }

    Needs needs(const Frame &frame) const override {
        const int threads = threads_for(matrix_.columns * matrix_.inner, frame.threads);
        return {threads, threads * spare_bytes() + length_ / rotation_size};
    }

    void run(const Frame &frame, Team &team) const override {
        const int threads = needs(frame).threads;
        const int64_t *const strides = spec_.layout.strides, bytes = bytes_of(spec_.layout.dtype);
        const Tile plain{frame.at(spec_.plain), strides[0] * bytes, strides[1] * bytes,
                         spec_.layout.dtype};
        int8_t *const notes = reinterpret_cast<int8_t *>(frame.workspace + threads * spare_bytes());
        if constexpr (Traits::geometry.has_scales)
            if (!spec_.unpacks)
                team.for_each(1, 1,
                              [&](int64_t, int64_t) { Traits::survey(plain, matrix_, notes); });
        const auto move = spec_.unpacks ? Traits::unpack : Traits::pack;
        team.for_each_range(matrix_.panels(), threads, [&](int64_t begin, int64_t end) {
            const Tile floats = dense_rows(frame.workspace + team.worker(threads) * spare_bytes(),
                                           PC_FLOAT32, length_);
            for (int64_t index = begin; index < end; ++index) {
                const int64_t first = index * panel_columns;
                const Extent extent{std::min(panel_columns, matrix_.columns - first),
                                    matrix_.inner};
                char *const packed = frame.at(spec_.packed);
                move({matrix_, first, extent, plain.corner(first, 0), floats,
                      packed + index * matrix_.panel_bytes(), packed + matrix_.tail(), notes});
            }
        });
    }

  private:
    int64_t spare_bytes() const { return panel_columns * 4 * length_; }

    pc_pack spec_;
    Matrix matrix_;
    int64_t length_;
};

} // namespace

Geometry geometry_of(pc_dtype dtype) {
    return with_weight_format(dtype, [](auto stored) { return WeightTraits<stored>::geometry; });
}

std::unique_ptr<Step> make_step(const pc_pack &spec) {
    return with_weight_format(spec.matrix.dtype, [&](auto stored) -> std::unique_ptr<Step> {
        return std::make_unique<Pack<WeightTraits<stored>>>(spec);
    });
}

} // namespace primcache::PC_ISA
