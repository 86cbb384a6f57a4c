// Softmax of scaled and masked scores: how a call is cut into tiles, and how those get their
// scores.
#include "kernels/builds.hpp"
#include "kernels/rows/softmax_passes.hpp"
#include "kernels/rows/tiling.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t least_for_threads = 12288;
// A tile of this size stays in the first cache for all passes, and has its copy on the stack.
constexpr int64_t tile_elements = 4096;
// A smaller tile spends too much of its time on its setup. One whose rows fill no vector needs
// more.
constexpr int64_t least_tile_elements = 32, least_narrow_tile_elements = 256;
// Up to this length, transposing rows costs less than reducing across their lanes.
constexpr int64_t short_axis = 15;

// Writes source * scale + mask, rounded wherever torch's separate operators round. `source` has
// float32 rows, and `dtype` is the one that its tensor has. The mask may be null.
[[gnu::flatten, gnu::noinline]] void score(Tile source, pc_dtype dtype, float scale,
                                           const Tile *optional_mask, Tile scores, Extent extent) {
    const auto product = [&](int64_t row, int64_t column, int count) {
        return rounded_to(dtype, read(source, row, column, count) * scale);
    };
    if (!optional_mask) return fill(scores, extent, product);
    const Tile mask = *optional_mask;
    const auto apply_mask = [&](auto mask_dtype) {
        with_reader<mask_dtype>(mask.stride, [&](auto read_mask) {
            fill(scores, extent, [&](int64_t row, int64_t column, int count) {
                const Vector x = product(row, column, count);
                const Vector entry = read_mask(mask.at(row, column), count);
                if constexpr (mask_dtype == PC_BOOL)
                    return entry == 0 ? splat(-infinity) : x;
                else
                    return mask_dtype == dtype ? rounded_to(mask_dtype, x + entry) : x + entry;
            });
        });
    };
    if (mask.dtype == PC_BOOL)
        apply_mask(constant<PC_BOOL>);
    else
        with_constant(mask.dtype, apply_mask);
}

class Softmax final : public Step {
  public:
    explicit Softmax(const pc_softmax &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        if (frame.nest->elements() <= tile_elements) return {};
        const Tiling tiling = tiling_of(*frame.nest);
        const int threads = threads_for(frame, tiling);
        return {threads, threads * bytes_per_thread(tiling)};
    }

    [[gnu::flatten]] void run(const Frame &frame, Team &team) const override {
        const Tiling tiling = tiling_of(*frame.nest);
        const bool in_result = works_in_result(tiling);
        const int threads = threads_for(frame, tiling);
        const int64_t bytes = bytes_per_thread(tiling);
        for_each_tile(tiling, threads, team, [&](const Cursor &cursor) {
            run_tile(frame, tiling, cursor, in_result,
                     bytes ? frame.workspace + team.worker(threads) * bytes : nullptr);
        });
    }

  private:
    // Without a workspace, a tile that needs a copy has it on the stack.
    [[gnu::flatten, gnu::noinline]] void run_tile(const Frame &frame, const Tiling &tiling,
                                                  const Cursor &cursor, bool in_result,
                                                  char *workspace) const {
        alignas(64) char stack[4 * tile_elements];
        const Extent extent = cursor.extent();
        const Tile result = cursor.tile(frame, spec_.result);
        const Tile work = in_result ? result : dense_tile(workspace ? workspace : stack, extent);
        const Tile scores = scores_of(frame, cursor, work);
        const auto softmax = [&](auto is_log) {
            if (tiling.column_loop == tiling.nest.axis)
                along_rows<is_log>(scores, work, extent);
            else
                along_columns<is_log>(scores, work, extent);
        };
        spec_.is_log ? softmax(std::true_type()) : softmax(std::false_type());
        if (!in_result) scatter(work, result, extent);
    }

    static int threads_for(const Frame &frame, const Tiling &tiling) {
        return tiling.nest.elements() < least_for_threads || tiling.tiles() == 1 ? 1
                                                                                 : frame.threads;
    }

    static Tiling tiling_of(const Nest &nest) {
        const int other = loop_beside_axis(nest);
        const int64_t length = nest.sizes[nest.axis], width = size_of(nest, other);
        const bool suits_columns = other == nest.rank - 1 || length <= short_axis;
        if (other != no_loop && suits_columns && width >= std::min<int64_t>(length, lanes)) {
            // With a longer axis, narrower tiles stay in the cache and are enough for all threads.
            const int64_t columns = length <= short_axis ? most_columns : most_columns / 4;
            return {nest, nest.axis, other, {length, std::min(columns, width)}};
        }
        const int64_t rows = std::clamp<int64_t>(tile_elements / length, 1, most_rows);
        return {nest, other, nest.axis, {std::min(rows, width), length}};
    }

    // The innermost loop but the axis, unless that would leave tiles too small to pay their way.
    static int loop_beside_axis(const Nest &nest) {
        int chosen = no_loop;
        for (int loop = nest.rank - 1; loop >= 0; --loop) {
            if (loop == nest.axis) continue;
            if (chosen == no_loop || nest.sizes[loop] > nest.sizes[chosen]) chosen = loop;
            const bool is_wide = chosen == nest.rank - 1 && nest.sizes[chosen] >= lanes;
            const int64_t least = is_wide ? least_tile_elements : least_narrow_tile_elements;
            if (nest.sizes[chosen] * nest.sizes[nest.axis] >= least) break;
        }
        return chosen;
    }

    // Whether the result's own memory can hold the values between the passes.
    bool works_in_result(const Tiling &tiling) const {
        const auto has_float_rows = [&](pc_operand operand) {
            return operand.dtype == PC_FLOAT32 &&
                   stride_of(tiling.nest, operand, tiling.column_loop) == 1;
        };
        // Gathering the source into the result would overwrite a mask that is the result.
        return has_float_rows(spec_.result) &&
               (has_float_rows(spec_.source) || !has_float_rows(spec_.mask));
    }

    int64_t bytes_per_thread(const Tiling &tiling) const {
        const int64_t elements = tiling.largest.rows * tiling.largest.columns;
        return elements <= tile_elements || works_in_result(tiling) ? 0 : 4 * elements;
    }

    // The scores as float32 rows: the source itself if it is that, and otherwise `work`.
    Tile scores_of(const Frame &frame, const Cursor &cursor, const Tile &work) const {
        float number;
        Tile source = cursor.tile_or_number(frame, spec_.source, number);
        if (!source.has_rows_of(PC_FLOAT32)) {
            gather(source, work, cursor.extent());
            source = work;
        }
        const bool has_scale = spec_.scale.slot != PC_ABSENT;
        const bool has_mask = spec_.mask.slot != PC_ABSENT;
        if (!has_scale && !has_mask) return source;
        const float scale = has_scale ? number_of(frame, spec_.scale) : 1;
        const Tile mask = cursor.tile_or_number(frame, spec_.mask, number);
        score(source, spec_.source.dtype, scale, has_mask ? &mask : nullptr, work, cursor.extent());
        return work;
    }

    pc_softmax spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_softmax &spec) { return std::make_unique<Softmax>(spec); }

} // namespace primcache::PC_ISA
