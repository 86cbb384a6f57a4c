// Attention for many queries. A panel is some strips that share their keys and values. It takes
// those a block at a time, so that a block is converted once and is in the cache for every strip.

#include "kernels/attention/strip.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t least_for_threads = 1 << 17;
constexpr int64_t most_panel_strips = 12;
// Threads take panels as they become free, and with this many each they end at about the same time.
constexpr int64_t panels_per_thread = 4;

// Whether float32 rows hold NaN, or a magnitude above the limit.
[[gnu::flatten]] bool exceeds(Tile tile, Extent extent, float limit) {
    Integers largest = {};
    for_each_vector(extent, [&](int64_t row, int64_t column, int count) {
        const auto magnitude = Integers(bits_of(abs(read(tile, row, column, count))));
        largest = largest > magnitude ? largest : magnitude;
    });
    return any(largest > Integers(bits_of(splat(limit))));
}

// One call's division of the work.
class Strips {
  public:
    explicit Strips(const Heads &heads)
        : heads_(heads), threads_(heads.threads(least_for_threads)),
          strips_(strips_for(heads.queries)),
          limit_(std::sqrt(0x1p100f / heads.width / std::max(1.f, std::abs(heads.spec.scale)))) {
        const int64_t groups = heads.count / heads.group, strips = strips_ * heads.group;
        const int64_t wanted = threads_ == 1 ? 1 : (panels_per_thread * threads_ - 1) / groups + 1;
        panels_ = std::clamp(wanted, (strips - 1) / most_panel_strips + 1, strips);
        Carver carver;
        buffers_from(carver);
        thread_bytes_ = carver.bytes();
    }

    Needs needs() const { return {threads_, threads_ * thread_bytes_}; }

    void run(const Frame &frame, Team &team) const {
        Carver carver(frame.workspace + team.worker(threads_) * thread_bytes_);
        const Buffers buffers = buffers_from(carver);
        team.for_each(heads_.count / heads_.group * panels_, threads_, [&](int64_t panel, int64_t) {
            frame.repair_unless(run_panel(panel, buffers));
        });
        heads_.fill_skipped(threads_, team);
    }

  private:
    struct Buffers {
        float *features, *sums, *scores, *keys, *values, *rows;
    };

    Buffers buffers_from(Carver &carver) const {
        const int64_t strips = (strips_ * heads_.group - 1) / panels_ + 1;
        const int64_t keys = std::min(block_keys, heads_.keys);
        return {carver.floats(strips * most_strip_queries * heads_.width),
                carver.floats(strips * most_strip_queries * heads_.value_width),
                carver.floats(keys * most_strip_queries),
                carver.floats(keys * heads_.width),
                carver.floats(keys * heads_.value_width),
                carver.floats(most_strip_queries * std::max(heads_.width, heads_.value_width))};
    }

    // False if it met special values.
    bool run_panel(int64_t number, const Buffers &buffers) const {
        // Under a causal mask the last queries have the most work, so they go first.
        const int64_t group = number / panels_, panel = panels_ - 1 - number % panels_;
        const Head leader = heads_.at(group * heads_.group);
        const int64_t all = strips_for(leader.queries) * heads_.group,
                      first = panel * all / panels_;
        const int64_t count = (panel + 1) * all / panels_ - first;
        Strip strips[most_panel_strips];
        bool is_plain = true;
        for (int64_t at = 0; at < count; ++at) {
            Strip &strip = strips[at];
            strip.head = heads_.group == 1
                             ? leader
                             : heads_.at(group * heads_.group + (first + at) % heads_.group);
            strip.queries = queries_of((first + at) / heads_.group, leader.queries);
            strip.features = buffers.features + at * most_strip_queries * heads_.width;
            strip.sums = buffers.sums + at * most_strip_queries * heads_.value_width;
            is_plain &= start(strip, buffers.rows);
        }
        // One panel checks all keys and values, since eager's NaN can come from a hidden one.
        const bool checks = panel == panels_ - 1;
        for (int64_t begin = 0; begin < leader.keys; begin += block_keys) {
            const Span block{begin, std::min(begin + block_keys, leader.keys)};
            Tile keys{}, values{};
            const auto fetch = [&] {
                if (keys.data) return;
                keys = dense(leader.key, block, heads_.width, buffers.keys);
                values = dense(leader.value, block, heads_.value_width, buffers.values);
            };
            if (checks) {
                fetch();
                is_plain &= !exceeds(keys, {block.size(), heads_.width}, limit_) &&
                            !exceeds(values, {block.size(), heads_.value_width}, limit_);
            }
            for (Strip *strip = strips; strip < strips + count; ++strip) {
                const Visibility visibility = visibility_in(*strip, block);
                if (visibility.seen.size() <= 0) continue;
                fetch();
                const auto attend = strip->vectors() == 3   ? &Strips::attend<3>
                                    : strip->vectors() == 2 ? &Strips::attend<2>
                                                            : &Strips::attend<1>;
                (this->*attend)(*strip, begin, visibility, keys, values, buffers.scores);
            }
        }
        for (int64_t at = 0; at < count; ++at) is_plain &= finish(strips[at], buffers.rows);
        return is_plain;
    }

    static int64_t strips_for(int64_t queries) { return pieces(queries, most_strip_queries); }

    static Span queries_of(int64_t strip, int64_t queries) {
        const auto edge = [&](int64_t index) {
            return index * pieces(queries, lanes) / strips_for(queries) * lanes;
        };
        return {edge(strip), std::min(edge(strip + 1), queries)};
    }

    // Rows that lie far apart would compete for a few of the cache's sets, so they are copied too.
    static Tile dense(const Tile &tile, Span rows, int64_t width, float *buffer) {
        const Tile from = tile.corner(rows.begin, 0), to = dense_tile(buffer, {rows.size(), width});
        const bool is_aligned = reinterpret_cast<uintptr_t>(from.data) % alignof(float) == 0;
        if (from.has_rows_of(PC_FLOAT32) && from.pitch == to.pitch && is_aligned) return from;
        gather(from, to, {rows.size(), width});
        return to;
    }

    [[gnu::flatten, gnu::noinline]] bool start(Strip &strip, float *buffer) const {
        const Extent extent{strip.queries.size(), heads_.width};
        const Tile &given = strip.head.query;
        const Tile query = given.has_rows_of(PC_FLOAT32)
                               ? given.corner(strip.queries.begin, 0)
                               : dense(given, strip.queries, heads_.width, buffer);
        float *const features = strip.features;
        const int64_t pitch = whole_vectors(extent.rows);
        const float scale = heads_.spec.scale;
        for_each_column(
            extent,
            [=](int64_t row, int64_t column, int count) { return read(query, row, column, count); },
            [=](int64_t feature, int64_t v, Vector x) {
                store(features + feature * pitch + v * lanes, x * scale);
            });
        std::fill_n(strip.maxima, most_strip_vectors, splat(lowest_score));
        std::fill_n(strip.totals, most_strip_vectors, Vector{});
        strip.has_sums = false;
        return !exceeds(query, extent, limit_);
    }

    // Counted from the block's first key.
    Visibility visibility_in(const Strip &strip, Span block) const {
        const Tile &mask = strip.head.mask;
        const int64_t rows = strip.queries.size();
        if (heads_.spec.is_causal) block.end = std::min(block.end, strip.queries.end);
        if (!mask.data || block.size() <= 0) return {{0, block.size()}, {}};
        return visibility_of(mask.corner(strip.queries.begin, block.begin), {rows, block.size()});
    }

    template <int vectors>
    void attend(Strip &strip, int64_t first_key, Visibility visibility, Tile keys, Tile values,
                float *scores) const {
        const auto [seen, changed] = visibility;
        score<vectors>(strip, keys.corner(seen.begin, 0), seen.size(), heads_.width, scores);
        if (changed.size())
            add_mask(strip.head.mask.corner(strip.queries.begin, first_key + changed.begin),
                     {strip.queries.size(), changed.size()},
                     scores + (changed.begin - seen.begin) * vectors * lanes);
        if (heads_.spec.is_causal)
            hide_later_keys(strip.queries, {first_key + seen.begin, first_key + seen.end}, scores);
        Vector shrinkage[vectors];
        weigh<vectors>(strip, scores, seen.size(), shrinkage);
        add_values<vectors>(strip, values.corner(seen.begin, 0), seen.size(), heads_.value_width,
                            scores, shrinkage);
    }

    // False if a total is NaN, which after the other checks only the mask can have caused.
    [[gnu::flatten, gnu::noinline]] bool finish(const Strip &strip, float *buffer) const {
        const Extent extent{strip.queries.size(), heads_.value_width};
        const int64_t pitch = whole_vectors(extent.rows);
        if (!strip.has_sums) std::fill_n(strip.sums, pitch * extent.columns, 0.f);
        bool is_plain = true;
        Vector factors[most_strip_vectors];
        for (int v = 0; v < strip.vectors(); ++v) {
            is_plain &= !any(strip.totals[v] != strip.totals[v]);
            factors[v] = strip.totals[v] == 0 ? Vector{} : 1 / strip.totals[v];
        }
        const Tile result = strip.head.result.corner(strip.queries.begin, 0);
        const Tile rows = result.has_rows_of(PC_FLOAT32) ? result : dense_tile(buffer, extent);
        const float *const sums = strip.sums;
        for (int64_t row = 0; row < extent.rows; row += lanes)
            for_each_vector(extent.columns, [&](int64_t column, int count) {
                Vector square[lanes];
#pragma GCC unroll 16
                for (int lane = 0; lane < lanes; ++lane) {
                    const int64_t feature = column + std::min(lane, count - 1);
                    square[lane] = load(sums + feature * pitch + row) * factors[row / lanes];
                }
                transpose(square);
#pragma GCC unroll 16
                for (int lane = 0; lane < lanes; ++lane)
                    if (row + lane < extent.rows)
                        write(rows, row + lane, column, square[lane], count);
            });
        if (rows.data != result.data) scatter(rows, result, extent);
        return is_plain;
    }

    const Heads &heads_;
    int threads_;
    int64_t strips_; // of one head
    float limit_;    // on magnitudes, below which no score or sum overflows
    int64_t panels_; // of one group of heads
    int64_t thread_bytes_;
};

} // namespace

Needs needs_of_strips(const Heads &heads) { return Strips(heads).needs(); }

void attend_by_strips(const Heads &heads, const Frame &frame, Team &team) {
    Strips(heads).run(frame, team);
}

} // namespace primcache::PC_ISA
