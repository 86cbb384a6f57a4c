// Attention for a few queries, with features in the lanes. The rows of a group of heads take each
// block of keys and values in turn, so that it comes from memory once.

#include <numeric>

#include "kernels/attention/heads.hpp"
#include "kernels/builds.hpp"

namespace primcache::PC_ISA {
namespace {

constexpr int64_t least_for_threads = 1 << 15;
constexpr int64_t block_keys = 64;
constexpr int64_t most_rows = 16;

// One query of one head.
struct Row {
    Head head;
    int64_t position;
    float *features, *sums; // both are padded with zeros to whole vectors
    float maximum;
    Vector totals;
};

// Lane i is the sum of the lanes of parts[i].
template <int block = 1> Vector sums_of_lanes(Vector (&parts)[lanes]) {
#pragma GCC unroll 16
    for (int at = 0; at < lanes; at += 2 * block) {
        const Vector a = parts[at], b = parts[at + block];
        const auto own = [](int i) { return i & block ? lanes + i : i; };
        const auto other = [](int i) { return (i & block ? lanes + i : i) ^ block; };
        parts[at] = shuffle(a, b, own) + shuffle(a, b, other);
    }
    if constexpr (2 * block < lanes) return sums_of_lanes<2 * block>(parts);
    return parts[0];
}

template <pc_dtype dtype>
[[gnu::flatten, gnu::noinline]] void score(const float *features, Tile keys, Extent extent,
                                           float *scores) {
    for_each_vector(extent.rows, [&](int64_t first, int present) {
        Vector parts[lanes] = {};
        for_each_vector(extent.columns, [&](int64_t column, int count) {
            const Vector query = load(features + column);
            const char *from = keys.row(first) + column * bytes_of(dtype);
#pragma GCC unroll 16
            for (int key = 0; key < lanes; ++key) {
                parts[key] = fused(query, read_adjacent<dtype>(from, count), parts[key]);
                if (key + 1 < present) from += keys.pitch;
            }
        });
        store(scores + first, sums_of_lanes(parts));
    });
}

// The last of the vectors has `count` features.
template <pc_dtype dtype, int vectors>
void add_columns(const float *weights, Tile values, int64_t keys, int64_t column, int count,
                 Vector shrinkage, float *sums) {
    Vector parts[vectors] = {};
    const char *from = values.data + column * bytes_of(dtype);
    for (int64_t key = 0; key < keys; ++key, from += values.pitch)
#pragma GCC unroll 8
        for (int v = 0; v < vectors; ++v) {
            const Vector value = read_adjacent<dtype>(from + v * lanes * bytes_of(dtype),
                                                      v == vectors - 1 ? count : lanes);
            parts[v] = fused(splat(weights[key]), value, parts[v]);
        }
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
        float *const to = sums + column + v * lanes;
        store(to, fused(load(to), shrinkage, parts[v]));
    }
}

template <pc_dtype dtype>
[[gnu::flatten, gnu::noinline]] void add_values(const float *weights, Tile values, Extent extent,
                                                Vector shrinkage, float *sums) {
    int64_t done = 0;
    for (; done + 8 * lanes <= extent.columns; done += 8 * lanes)
        add_columns<dtype, 8>(weights, values, extent.rows, done, lanes, shrinkage, sums);
    for (; done + 4 * lanes <= extent.columns; done += 4 * lanes)
        add_columns<dtype, 4>(weights, values, extent.rows, done, lanes, shrinkage, sums);
    // A lone sum waits for each of its additions, and 32 features are just two vectors of 16.
    for (; done + 2 * lanes <= extent.columns; done += 2 * lanes)
        add_columns<dtype, 2>(weights, values, extent.rows, done, lanes, shrinkage, sums);
    for_each_vector(extent.columns - done, [&](int64_t column, int count) {
        add_columns<dtype, 1>(weights, values, extent.rows, done + column, count, shrinkage, sums);
    });
}

// e^x for x <= 0. A subnormal weight still counts if its value is huge, so none is flushed. Those
// that are 0 are spared the slow way there.
Vector weight_of(Vector x) {
    const Integers is_nothing = x < -104;
    return is_nothing ? Vector{} : exp(is_nothing ? Vector{} : x);
}

// One call's division of the work.
class Rows {
  public:
    explicit Rows(const Heads &heads) : heads_(heads), threads_(heads.threads(least_for_threads)) {
        Carver carver;
        buffers_from(carver);
        thread_bytes_ = carver.bytes();
    }

    Needs needs() const { return {threads_, threads_ * thread_bytes_}; }

    void run(const Frame &frame, Team &team) const {
        Carver carver(frame.workspace + team.worker(threads_) * thread_bytes_);
        const Buffers buffers = buffers_from(carver);
        // A group's rows are cut up only to give each thread an equal part.
        const int64_t groups = heads_.count / heads_.group, shared = heads_.group * heads_.queries;
        const int64_t parts =
            groups >= 4 * threads_ ? 1 : threads_ / std::gcd<int64_t>(groups, threads_);
        const int64_t each = std::min(most_rows, pieces(shared, parts)),
                      cuts = pieces(shared, each);
        team.for_each(groups * cuts, threads_, [&](int64_t piece, int64_t) {
            const int64_t first = piece % cuts * each;
            frame.repair_unless(
                run_rows(piece / cuts * shared + first, std::min(each, shared - first), buffers));
        });
    }

  private:
    struct Buffers {
        float *features, *sums, *keys, *values;
    };

    Buffers buffers_from(Carver &carver) const {
        const int64_t rows = std::min(most_rows, heads_.group * heads_.queries);
        const int64_t keys = std::min(block_keys, heads_.keys);
        return {carver.floats(rows * whole_vectors(heads_.width)),
                carver.floats(rows * whole_vectors(heads_.value_width)),
                carver.floats(keys * heads_.width), carver.floats(keys * heads_.value_width)};
    }

    // False if it met special values. No key is skipped, so each shows in a score or in a sum.
    bool run_rows(int64_t first, int64_t count, const Buffers &buffers) const {
        const int64_t width = whole_vectors(heads_.width);
        const int64_t value_width = whole_vectors(heads_.value_width);
        std::fill_n(buffers.features, count * width, 0.f);
        std::fill_n(buffers.sums, count * value_width, 0.f);
        Row rows[most_rows];
        for (int64_t at = 0; at < count; ++at) {
            Row &row = rows[at] = {heads_.at((first + at) / heads_.queries),
                                   (first + at) % heads_.queries,
                                   buffers.features + at * width,
                                   buffers.sums + at * value_width,
                                   lowest_score,
                                   Vector{}};
            const Extent extent{1, heads_.width};
            gather(row.head.query.corner(row.position, 0), dense_tile(row.features, extent),
                   extent);
        }
        bool is_plain = true;
        alignas(64) float scores[most_rows][block_keys];
        Vector shrinkage[most_rows];
        for (int64_t begin = 0; begin < heads_.keys; begin += block_keys) {
            const int64_t size = std::min(block_keys, heads_.keys - begin);
            const Extent of_keys{size, heads_.width}, of_values{size, heads_.value_width};
            const Tile keys = adjacent(rows->head.key.corner(begin, 0), of_keys, buffers.keys);
            for (int64_t at = 0; at < count; ++at)
                with_constant(keys.dtype, [&](auto dtype) {
                    score<dtype>(rows[at].features, keys, of_keys, scores[at]);
                });
            for (int64_t at = 0; at < count; ++at)
                is_plain &= weigh(rows[at], begin, size, scores[at], shrinkage[at]);
            const Tile values =
                adjacent(rows->head.value.corner(begin, 0), of_values, buffers.values);
            for (int64_t at = 0; at < count; ++at)
                with_constant(values.dtype, [&](auto dtype) {
                    add_values<dtype>(scores[at], values, of_values, shrinkage[at], rows[at].sums);
                });
        }
        for (int64_t at = 0; at < count; ++at) is_plain &= finish(rows[at]);
        return is_plain;
    }

    // The tile itself if its features lie side by side, and otherwise a copy.
    static Tile adjacent(const Tile &tile, Extent extent, float *buffer) {
        if (tile.has_rows_of(tile.dtype)) return tile;
        gather(tile, dense_tile(buffer, extent), extent);
        return dense_tile(buffer, extent);
    }

    // Turns products into weights, and gives the factor by which the earlier ones have shrunk.
    [[gnu::flatten, gnu::noinline]] bool weigh(Row &row, int64_t first_key, int64_t size,
                                               float *scores, Vector &shrinkage) const {
        Integers is_plain = ~Integers{};
        for (int64_t key = 0; key < size; key += lanes) {
            const Vector score = load(scores + key) * heads_.spec.scale;
            is_plain &= abs(score) < 0x1p100f;
            store(scores + key, score);
        }
        if (row.head.mask.data)
            with_addends(row.head.mask, [&](auto addend) {
                for_each_vector(size, [&](int64_t key, int count) {
                    store(scores + key,
                          load(scores + key) + addend(row.position, first_key + key, count));
                });
            });
        const int64_t seen = heads_.spec.is_causal
                                 ? std::clamp<int64_t>(row.position + 1 - first_key, 0, size)
                                 : size;
        Vector maxima = splat(row.maximum);
        for (int64_t key = 0; key < size; key += lanes) {
            Vector score = load(scores + key);
            if (key + lanes > seen) {
                score += first_lanes(int(seen - key)) ? Vector{} : splat(-infinity);
                score = first_lanes(int(size - key)) ? score : splat(-infinity);
                store(scores + key, score);
            }
            maxima = larger(maxima, score);
        }
        const float maximum = largest_lane(maxima);
        Vector totals = {};
        for (int64_t key = 0; key < size; key += lanes) {
            const Vector weight = weight_of(load(scores + key) - maximum);
            store(scores + key, weight);
            totals += weight;
        }
        shrinkage = weight_of(splat(std::exchange(row.maximum, maximum) - maximum));
        row.totals = fused(row.totals, shrinkage, totals);
        return !any(~is_plain);
    }

    bool finish(const Row &row) const {
        const float total = sum_of_lanes(row.totals), factor = total == 0 ? 0 : 1 / total;
        Integers is_plain = ~Integers{};
        for (int64_t column = 0; column < heads_.value_width; column += lanes) {
            const Vector mean = load(row.sums + column) * factor;
            is_plain &= abs(mean) < 0x1p100f;
            store(row.sums + column, mean);
        }
        const Extent extent{1, heads_.value_width};
        scatter(dense_tile(row.sums, extent), row.head.result.corner(row.position, 0), extent);
        return !any(~is_plain);
    }

    const Heads &heads_;
    int threads_;
    int64_t thread_bytes_;
};

class Attention final : public Step {
  public:
    explicit Attention(const pc_attention &spec) : spec_(spec) {}

    Needs needs(const Frame &frame) const override {
        const Heads heads(spec_, frame);
        return suits_strips(heads, frame) ? needs_of_strips(heads) : Rows(heads).needs();
    }

    void run(const Frame &frame, Team &team) const override {
        const Heads heads(spec_, frame);
        suits_strips(heads, frame) ? attend_by_strips(heads, frame, team)
                                   : Rows(heads).run(frame, team);
    }

  private:
    // With more queries, a strip gains more than its empty lanes lose. Only strips skip padding.
    static bool suits_strips(const Heads &heads, const Frame &frame) {
        return heads.queries > lanes / 2 || frame.kept;
    }

    pc_attention spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_attention &spec) {
    return std::make_unique<Attention>(spec);
}

} // namespace primcache::PC_ISA
