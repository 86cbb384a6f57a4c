// Rounds float32 elements to 16 bits, or widens them.
#include "kernels/builds.hpp"
#include "kernels/formats/tiles.hpp"

namespace primcache::PC_ISA {
namespace {

class Convert final : public Step {
  public:
    explicit Convert(const pc_convert &spec) : spec_(spec) {
        if (spec.source_dtype != PC_FLOAT32 && spec.result_dtype != PC_FLOAT32)
            throw Failure(PC_FAILED, "expected a conversion from or to float32");
    }

    Needs needs(const Frame &frame) const override {
        return {threads_for(spec_.count, frame.threads)};
    }

    void run(const Frame &frame, Team &team) const override {
        const Tile source = dense_rows(frame.at(spec_.source), spec_.source_dtype, spec_.count);
        const Tile result = dense_rows(frame.at(spec_.result), spec_.result_dtype, spec_.count);
        const auto move = source.dtype == PC_FLOAT32 ? scatter : gather;
        team.for_each_range(spec_.count, needs(frame).threads, [&](int64_t begin, int64_t end) {
            move(source.corner(0, begin), result.corner(0, begin), {1, end - begin});
        });
    }

  private:
    pc_convert spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_convert &spec) { return std::make_unique<Convert>(spec); }

} // namespace primcache::PC_ISA
