// Rows times a packed matrix of bfloat16, float16 or int8.
//
// Rows are first prepared: widened to float32, or rotated and quantised. A piece of work is then a
// band of rows by a group of columns, which is multiplied and finished a strip at a time.
#include <omp.h>

#include "kernels/builds.hpp"
#include "kernels/product_loops.hpp"

namespace primcache::PC_ISA {
namespace {

// A band's prepared rows stay in the second-level cache while the weights pass by, unless that
// would make too few rows to be worth fetching the weights for.
constexpr int64_t band_bytes = 192 << 10;
constexpr int64_t least_band_rows = 48;
constexpr int64_t most_band_rows = 192;

// In multiplications, of which a weight's way from memory is worth a few.
constexpr int64_t least_for_threads = 1 << 19;
constexpr int64_t cost_of_fetching = 4;

// So few elements are sooner prepared by every thread than waited for.
constexpr int64_t few_elements = 4096;

template <pc_dtype dtype> class Product final : public Step {
    using Math = Arithmetic<dtype>;
    static constexpr bool is_int8 = dtype == PC_INT8;

  public:
    explicit Product(const pc_product &spec)
        : spec_(spec), matrix_(spec.matrix), finish_(spec.finish, matrix_.columns),
          groups_(pieces(matrix_.columns, group_columns)) {
        const int64_t rows = spec.rows, inner = matrix_.inner;
        const int64_t work = (rows + cost_of_fetching) * matrix_.columns * inner;
        threads_ = work < least_for_threads ? 1 : spec.threads;
        prepares_ = is_int8 || spec.finish.dtype != PC_FLOAT32 || inner % 2 != 0;
        // An odd number of cache lines keeps a strip's rows in different sets of the cache.
        pitch_ = prepares_ ? (pieces(row_bytes(), 64) | 1) * 64 : row_bytes();

        const int64_t fitting =
            std::clamp(band_bytes / std::max<int64_t>(pitch_, 1), least_band_rows, most_band_rows);
        const int64_t bands =
            std::max(pieces(rows, fitting), pieces(threads_, std::max<int64_t>(groups_, 1)));
        band_rows_ = rounded_up(std::max<int64_t>(pieces(rows, bands), 1), Math::most_rows);
        bands_ = pieces(rows, band_rows_);
        prepares_together_ =
            prepares_ && threads_ > 1 && bands_ < 2 * threads_ && rows * inner > few_elements;
    }

    int64_t workspace_bytes(const Nest *) const override {
        if (!prepares_) return 0;
        return threads_ * spare_bytes() +
               (prepares_together_ ? bytes_for(spec_.rows) : threads_ * bytes_for(band_rows_));
    }

    void run(Frame &frame) const override {
        const int64_t count = bands_ * groups_;
        if (threads_ == 1) {
            Worker worker = worker_for(frame, 0);
            for (int64_t piece = 0; piece < count; ++piece) run_piece(frame, worker, piece);
            return;
        }
#pragma omp parallel num_threads(threads_)
        {
            Worker worker = worker_for(frame, omp_get_thread_num());
            if (prepares_together_) {
#pragma omp for schedule(static)
                for (int64_t row = 0; row < spec_.rows; ++row) prepare(frame, worker, row);
            }
            // Cores wait for memory unequally, so they don't get equal shares.
#pragma omp for schedule(guided) nowait
            for (int64_t piece = 0; piece < count; ++piece) run_piece(frame, worker, piece);
        }
    }

  private:
    // One thread's view of the prepared rows from `begin` to `end`.
    struct Worker {
        char *inputs;
        char *scales;
        float *spare;
        int64_t begin;
        int64_t end;
    };

    int64_t row_bytes() const { return 4 * Math::parts * matrix_.lines(); }
    int64_t spare_bytes() const { return is_int8 ? 4 * row_bytes() : 0; }
    int64_t bytes_for(int64_t rows) const {
        return rounded_up(rows * (pitch_ + sizeof(Scale)), 64);
    }

    Worker worker_for(const Frame &frame, int thread) const {
        if (!prepares_) return {frame.at(spec_.source), nullptr, nullptr, 0, spec_.rows};
        float *const spare = reinterpret_cast<float *>(frame.workspace + thread * spare_bytes());
        char *const shared = frame.workspace + threads_ * spare_bytes();
        if (prepares_together_) return {shared, shared + spec_.rows * pitch_, spare, 0, spec_.rows};
        char *const own = shared + thread * bytes_for(band_rows_);
        return {own, own + band_rows_ * pitch_, spare, 0, 0};
    }

    void prepare(const Frame &frame, const Worker &worker, int64_t row) const {
        const int64_t inner = matrix_.inner, index = row - worker.begin;
        const Tile from =
            dense_rows(frame.at(spec_.source), spec_.finish.dtype, inner).corner(row, 0);
        char *const to = worker.inputs + index * pitch_;
        if constexpr (is_int8) {
            const Scale scale = quantize_row(from.data, from.dtype, inner, worker.spare, to);
            std::memcpy(worker.scales + index * sizeof scale, &scale, sizeof scale);
        } else {
            gather(from, dense_tile(to, {1, inner}), {1, inner});
            std::fill(to + 4 * inner, to + row_bytes(), 0);
        }
    }

    void run_piece(const Frame &frame, Worker &worker, int64_t piece) const {
        const int64_t begin = piece / groups_ * band_rows_;
        const int64_t end = std::min(spec_.rows, begin + band_rows_);
        if (begin < worker.begin || end > worker.end) {
            worker.begin = begin;
            worker.end = end;
            for (int64_t row = begin; row < end; ++row) prepare(frame, worker, row);
        }

        const int64_t group = piece % groups_, column = group * group_columns;
        const int64_t columns = std::min(group_columns, matrix_.columns - column);
        const int64_t group_bytes = group_panels * matrix_.panel_bytes();
        const char *const tail = frame.at(spec_.weights) + matrix_.tail();
        alignas(64) float sums[Math::most_rows * group_columns];
        Strip strip = {};
        strip.pitch = pitch_;
        strip.weights = frame.at(spec_.weights) + group * group_bytes;
        strip.lines = matrix_.lines();
        strip.panels = int(pieces(columns, panel_columns));
        strip.sums = sums;
        if constexpr (is_int8) {
            strip.totals = tail + matrix_.total(0, column);
            strip.totals_pitch = matrix_.total(1, 0) - matrix_.total(0, 0);
        }

        // Each strip fetches its part of the next group, so that memory is never idle.
        int64_t strips = pieces(end - begin, Math::most_rows);
        const bool has_next = column + 2 * group_columns <= matrix_.columns;
        strip.ahead = strip.weights + (has_next ? group_bytes : 0);
        strip.pace = has_next ? line_bytes / strips : 0;

        // Strips are of nearly equal height, because a low one is slower for each of its rows.
        for (int64_t row = begin; row < end; --strips) {
            const int rows = int(pieces(end - row, strips));
            strip.inputs = worker.inputs + (row - worker.begin) * pitch_;
            if constexpr (is_int8)
                strip.scales = worker.scales + (row - worker.begin) * sizeof(Scale);
            multiply<Math>(strip, rows);
            const Patch patch{
                row, column, {rows, columns}, dense_tile(sums, {rows, group_columns})};
            if constexpr (is_int8) scale_back(patch, strip.scales, matrix_, tail);
            finish_(frame, patch);
            strip.ahead += group_panels * strip.lines * strip.pace;
            row += rows;
        }
    }

    pc_product spec_;
    Matrix matrix_;
    Finish finish_;
    int64_t groups_;
    int threads_;
    bool prepares_;          // or else the source's rows serve as they are
    bool prepares_together_; // or else each thread prepares the bands that it comes to
    int64_t pitch_;
    int64_t band_rows_;
    int64_t bands_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_product &spec) {
    Matrix(spec.matrix).check();
    if (spec.matrix.is_plain)
        throw Failure(PC_FAILED, "expected a matrix in panels, got a plain one");
    switch (spec.matrix.dtype) {
    case PC_BFLOAT16: return std::make_unique<Product<PC_BFLOAT16>>(spec);
    case PC_FLOAT16: return std::make_unique<Product<PC_FLOAT16>>(spec);
    default: return std::make_unique<Product<PC_INT8>>(spec);
    }
}

} // namespace primcache::PC_ISA
