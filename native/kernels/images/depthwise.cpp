// A piece of work is a band of outputs by a chunk of channels. The input is read in place, through
// a table of its positions, so a border is computed like the middle.
//
// Small groups that have no loop of their own are first spread: each output gets its own copy of
// each channel that it reads, and those copies count as further taps.
#include "kernels/images/depthwise.hpp"

#include "kernels/images/depthwise_loops.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t most_band_rows = 16 * neighbours, most_chunk = 256;
constexpr int64_t most_narrow_outputs = 4, least_narrow_channels = 16;
// With fewer outputs in a group, a product would leave most of each vector unused.
constexpr int64_t least_group_for_products = 8;
constexpr int64_t least_for_threads = 1 << 17, pieces_per_thread = 4;

// A loop for lines of so many adjacent taps. With one tap, it serves every window.
struct Loop {
    int64_t members, taps, stride;
    void (*sweep)(const Sweep &);
};

template <int members, int taps = 1, int stride = 1> constexpr Loop loop() {
    if constexpr (members > lanes)
        return {};
    else
        return {members, taps, stride, sweep_groups<taps, stride, members>};
}

constexpr Loop loops[] = {
    loop<1, 3, 1>(), loop<1, 3, 2>(), loop<1, 5, 1>(), loop<1, 5, 2>(), loop<1, 7, 1>(), loop<1>(),
    loop<2>(),       loop<4, 3, 1>(), loop<4>(),       loop<8, 3, 1>(), loop<8>(),
};

class Depthwise final : public Multiplier {
  public:
    Depthwise(const pc_convolution &spec, Loop loop, int64_t channels,
              std::vector<int32_t> picks = {})
        : matrix_(spec.product.matrix), finish_(spec.product.finish, matrix_.columns), loop_(loop),
          channels_(channels), is_narrow_(loop.sweep == sweep_one_output),
          taps_(spec.window[0] * spec.window[1] * spec.window[2]), picks_(std::move(picks)),
          zeros_(picks_.size()), copies_(std::max<int64_t>(picks_.size() / channels, 1)),
          panel_bytes_(taps_ * copies_ * loop.members * line_bytes),
          filter_bytes_(pieces(channels, panel_columns) * panel_bytes_) {}

    pc_dtype window_dtype() const override { return PC_FLOAT32; }

    Needs needs(const Frame &frame, const Rows &rows) const override {
        const Division division = divide(frame, rows);
        return {division.threads,
                arranged_bytes() + spread_bytes(rows) + division.threads * division.own_bytes()};
    }

    void run(const Frame &frame, const Rows &rows, Team &team) const override {
        const Division division = divide(frame, rows);
        const int threads = division.threads;
        if (arranged_bytes())
            team.for_each(arranged_bytes() / panel_bytes_, threads, [&](int64_t panel, int64_t) {
                arrange(frame.slots[1], panel, frame.workspace + panel * panel_bytes_);
            });
        Frame inner = frame;
        Windows windows = *rows.windows;
        if (!picks_.empty()) {
            inner.slots[0] = frame.workspace + arranged_bytes();
            team.for_each_range(source_positions(rows), threads, [&](int64_t begin, int64_t end) {
                for (int64_t at = begin; at < end; ++at)
                    spread(frame.slots[0] + at * rows.windows->position_bytes,
                           inner.slots[0] + 4 * at * picks_.size());
            });
            windows.zeros = reinterpret_cast<const char *>(zeros_.data());
            windows.position_bytes = 4 * picks_.size();
        }
        char *const own = frame.workspace + arranged_bytes() + spread_bytes(rows) +
                          team.worker(threads) * division.own_bytes();
        team.for_each(division.bands * division.chunks, threads, [&](int64_t piece, int64_t) {
            run_piece(inner, rows, windows, division, piece, own);
        });
    }

  private:
    // A band is some whole lines of the result, or one of the `cuts` parts of a line.
    struct Division {
        int threads;
        int64_t cuts, band_rows, bands, chunk, chunks;
        int64_t line_pitch, table_bytes;

        int64_t own_bytes() const { return table_bytes + 4 * band_rows * chunk; }
    };

    Division divide(const Frame &frame, const Rows &rows) const {
        Division it;
        const int64_t width = rows.windows->result[2], lines = rows.count / width;
        const int64_t work = rows.count * matrix_.columns * matrix_.inner;
        it.threads = work < least_for_threads ? 1 : frame.threads;
        const int64_t chunks = pieces(matrix_.columns, rows.result_plane ? 64 : most_chunk);
        it.chunk = rounded_up(pieces(matrix_.columns, chunks), panel_columns);
        it.chunks = pieces(matrix_.columns, it.chunk);
        const int64_t wanted = pieces(pieces_per_thread * it.threads, it.chunks);
        const int64_t fitting =
            std::clamp<int64_t>(pieces(rows.count, wanted), 4 * neighbours, most_band_rows);
        it.band_rows = width <= fitting
                           ? fitting / width * width
                           : rounded_up(pieces(width, pieces(width, fitting)), neighbours);
        it.cuts = pieces(width, it.band_rows);
        it.bands = it.cuts > 1 ? lines * it.cuts : pieces(lines, it.band_rows / width);
        if (it.cuts == 1) it.band_rows = it.band_rows / width * width;
        const int64_t longest = rounded_up(std::min(width, it.band_rows), neighbours);
        it.line_pitch = (longest - 1) * loop_.stride + loop_.taps;
        it.table_bytes = rounded_up(table_lines() * it.line_pitch * sizeof(char *), 64);
        return it;
    }

    int64_t table_lines() const { return taps_ / loop_.taps * copies_; }

    static int64_t source_positions(const Rows &rows) {
        const int64_t *const from = rows.windows->source, *const to = rows.windows->result;
        return rows.count / (to[0] * to[1] * to[2]) * from[0] * from[1] * from[2];
    }
    int64_t spread_bytes(const Rows &rows) const {
        return rounded_up(4 * source_positions(rows) * picks_.size(), 64);
    }

    void spread(const char *from, char *to) const {
        for (const int32_t pick : picks_)
            std::memcpy(std::exchange(to, to + 4), from + 4 * pick, 4);
    }

    // Of the float32 panels that a call makes first, unless the packed ones serve as they are.
    int64_t arranged_bytes() const {
        if (is_narrow_) return matrix_.columns * filter_bytes_;
        return matrix_.dtype == PC_FLOAT32 ? 0 : filter_bytes_;
    }

    // Each of a narrow convolution's outputs becomes a depthwise filter.
    void arrange(const char *packed, int64_t panel, char *to) const {
        with_constant(matrix_.dtype, [&](auto dtype) {
            constexpr int parts = Widening<dtype>::parts;
            const int64_t each = filter_bytes_ / panel_bytes_;
            for (int64_t line = 0; line < panel_bytes_ / line_bytes; ++line)
                for (int v = 0; v < panel_vectors; ++v, to += sizeof(Vector)) {
                    if (!is_narrow_) {
                        const char *const from =
                            packed + panel * matrix_.panel_bytes() + line / parts * line_bytes;
                        store(to, Widening<dtype>::weights(from, line % parts, v));
                        continue;
                    }
                    const auto weight = [&](int lane) {
                        const int64_t channel = panel % each * panel_columns + v * lanes + lane;
                        const int64_t at =
                            WeightTraits<dtype>::offset(panel / each, line * channels_ + channel);
                        using Storage = typename Format<dtype>::Storage;
                        return channel < channels_ ? uint32_t{load<Storage>(packed + at)} : 0;
                    };
                    Bits bits = {};
                    for (int lane = 0; lane < lanes; ++lane) bits[lane] = weight(lane);
                    store(to, Format<dtype>::decode(bits));
                }
        });
    }

    void list_positions(const Windows &windows, const Windows::Run &run, const char **table,
                        int64_t line_pitch) const {
        const pc_convolution &filter = windows.filter;
        const int64_t step = filter.strides[2] / loop_.stride, jump = step * windows.position_bytes;
        const int64_t count = (rounded_up(run.length, neighbours) - 1) * loop_.stride + loop_.taps;
        const char *const zeros = windows.zeros;
        windows.for_each_line(run, [&](const char *line) {
            for (int64_t tap = 0; tap < filter.window[2]; tap += loop_.taps, table += line_pitch) {
                const int64_t x = run.x + tap * filter.dilations[2];
                const auto before = [&](int64_t bound) {
                    const int64_t distance = std::max<int64_t>(bound - x, 0);
                    return std::min(count, step == 1 ? distance : pieces(distance, step));
                };
                const int64_t begin = before(0), end = line ? before(windows.source[2]) : begin;
                std::fill(table, table + begin, zeros);
                int64_t offset = x * windows.position_bytes + begin * jump;
                for (int64_t at = begin; at < end; ++at, offset += jump) table[at] = line + offset;
                std::fill(table + end, table + count, zeros);
                for (int64_t copy = 1; copy < copies_; ++copy, table += line_pitch)
                    for (int64_t at = 0; at < count; ++at)
                        table[line_pitch + at] = table[at] + 4 * channels_;
            }
        });
    }

    void run_piece(const Frame &frame, const Rows &rows, const Windows &windows,
                   const Division &division, int64_t piece, char *own) const {
        const int64_t band = piece / division.chunks, width = windows.result[2];
        const int64_t line = band / division.cuts, cut = band % division.cuts;
        const bool is_cut = division.cuts > 1;
        const int64_t begin =
            (is_cut ? line * width : 0) + (is_cut ? cut : band) * division.band_rows;
        const int64_t end =
            std::min(begin + division.band_rows, is_cut ? (line + 1) * width : rows.count);
        const int64_t column = piece % division.chunks * division.chunk;
        const Extent extent{end - begin, std::min(division.chunk, matrix_.columns - column)};
        const Tile sums = dense_tile(own + division.table_bytes, {extent.rows, division.chunk});
        const Patch patch{begin, column, extent, sums, rows.result_plane};
        const bool ends_in_registers = finish_.can_end_in_registers(patch);

        const auto table = reinterpret_cast<const char **>(own);
        const char *const weights = arranged_bytes() ? frame.workspace : frame.slots[1];
        Sweep sweep = {table,          table_lines(), division.line_pitch, 0, column,
                       extent.columns, weights,       panel_bytes_,        {}};
        windows.for_each_run(frame.slots[0], begin, end, [&](const Windows::Run &run) {
            list_positions(windows, run, table, division.line_pitch);
            sweep.length = run.length;
            if (is_narrow_) sweep.channels = channels_;
            for (int64_t output = 0; output < (is_narrow_ ? extent.columns : 1); ++output) {
                sweep.weights = weights + output * filter_bytes_;
                sweep.ending = ends_in_registers
                                   ? finish_.ending(frame, run.row, column + output)
                                   : Ending::into(sums.corner(run.row - begin, output));
                loop_.sweep(sweep);
            }
        });
        ends_in_registers ? finish_.after_ending(frame, patch) : finish_(frame, patch);
    }

    Matrix matrix_;
    Finish finish_;
    Loop loop_;
    int64_t channels_; // that a loop reads of each position
    bool is_narrow_;
    int64_t taps_;
    std::vector<int32_t> picks_; // the channel behind each element of a spread position
    std::vector<float> zeros_;   // as many
    int64_t copies_;
    int64_t panel_bytes_, filter_bytes_; // of float32 weights, as the loops read them
};

const Loop *loop_for(const pc_convolution &spec, int64_t members, bool may_take_lines) {
    for (const Loop &loop : loops) {
        const bool has_its_line =
            loop.taps == spec.window[2] && loop.stride == spec.strides[2] && spec.dilations[2] == 1;
        if (loop.members == members && (loop.taps == 1 || (may_take_lines && has_its_line)))
            return &loop;
    }
    return nullptr;
}

} // namespace

std::unique_ptr<Multiplier> depthwise_multiplier(const pc_convolution &spec) {
    const pc_matrix &matrix = spec.product.matrix;
    const int64_t members = matrix.inner / (spec.window[0] * spec.window[1] * spec.window[2]);
    if (spec.groups == 1 && matrix.columns <= most_narrow_outputs &&
        members >= least_narrow_channels)
        return std::make_unique<Depthwise>(spec, Loop{1, 1, 1, sweep_one_output}, members);
    if (spec.groups == 1) return nullptr;
    const int64_t outputs = matrix.columns / spec.groups;
    if (const Loop *loop = loop_for(spec, members, true); loop && outputs == members)
        return std::make_unique<Depthwise>(spec, *loop, matrix.columns);
    if (outputs >= least_group_for_products) return nullptr;
    std::vector<int32_t> picks;
    for (int64_t member = 0; member < members; ++member)
        for (int64_t column = 0; column < matrix.columns; ++column)
            picks.push_back(int32_t(column / outputs * members + member));
    return std::make_unique<Depthwise>(spec, *loop_for(spec, 1, members == 1), matrix.columns,
                                       std::move(picks));
}

} // namespace primcache::PC_ISA
