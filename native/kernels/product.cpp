// Rows times a packed matrix of a floating type or int8.
//
// Rows may first be prepared: widened to float32, rotated and quantised, or copied from windows. A
// piece of work is then a band of rows by a group of columns, multiplied a strip at a time.
#include <omp.h>

#include "kernels/builds.hpp"
#include "kernels/product_loops.hpp"
#include "kernels/shares.hpp"
#include "kernels/windows.hpp"

namespace primcache::PC_ISA {
namespace {

// A band's prepared rows stay in the second-level cache while the weights pass by, unless that
// would make too few rows to be worth fetching the weights for.
constexpr int64_t band_bytes = 192 << 10;
constexpr int64_t least_band_rows = 96;
constexpr int64_t most_band_rows = 192;

// In multiplications, of which a weight's way from memory is worth a few.
constexpr int64_t least_for_threads = 1 << 19;
constexpr int64_t cost_of_fetching = 4;

// So few elements are sooner prepared by every thread than waited for.
constexpr int64_t few_elements = 4096;

// With fewer pieces for each, a thread would often wait long for another's last one.
constexpr int64_t pieces_per_thread = 6;

// One call's division of the work.
template <pc_dtype dtype> class Multiplication {
    using Math = Arithmetic<dtype>;
    static constexpr bool is_int8 = dtype == PC_INT8;

  public:
    Multiplication(const pc_product &spec, const Finish &finish, int64_t rows)
        : spec_(spec), matrix_(spec.matrix), finish_(finish), rows_(rows),
          span_(Math::span(std::max<int64_t>(matrix_.lines(), 1))) {
        const int64_t inner = matrix_.inner;
        const int64_t work = (rows + cost_of_fetching) * matrix_.columns * inner;
        threads_ = work < least_for_threads ? 1 : spec.threads;
        prepares_ = is_int8 || spec.finish.dtype != PC_FLOAT32 || inner % Math::parts != 0 ||
                    spec.windows.channels != 0;
        // An odd number of cache lines keeps a strip's rows in different sets of the cache.
        pitch_ = prepares_ ? (pieces(row_bytes(), 64) | 1) * 64 : row_bytes();

        const int64_t fitting =
            std::clamp(band_bytes / std::max<int64_t>(pitch_, 1), least_band_rows, most_band_rows);
        const int64_t panels = std::max<int64_t>(matrix_.panels(), 1);
        const int64_t bands = std::max(pieces(rows, fitting), pieces(threads_, panels));
        band_rows_ = rounded_up(std::max<int64_t>(pieces(rows, bands), 1), Math::most_rows);
        bands_ = pieces(rows, band_rows_);
        panels_ = group_panels;
        while (panels_ > panels_at_once(int(std::min<int64_t>(rows, Math::most_rows))) &&
               threads_ > 1 && bands_ * pieces(panels, panels_) < pieces_per_thread * threads_)
            panels_ /= 2;
        groups_ = pieces(matrix_.panels(), panels_);
        prepares_together_ =
            prepares_ && threads_ > 1 && bands_ < 2 * threads_ && rows * inner > few_elements;
    }

    int64_t workspace_bytes() const {
        const int64_t rows = prepares_together_ ? bytes_for(rows_)
                             : prepares_        ? threads_ * bytes_for(band_rows_)
                                                : 0;
        return Pairs::bytes(threads_) + threads_ * own_bytes() + rows;
    }

    void run(const Frame &frame) const {
        const Pairs pairs(frame.workspace, threads_);
        const auto work = [&](Worker &worker, int thread, int team) {
            pairs.for_each(bands_ * groups_, thread, team, [&](int64_t piece, int64_t next) {
                run_piece(frame, worker, piece, next);
            });
        };
        if (threads_ == 1) {
            Worker worker = worker_for(frame, 0);
            return work(worker, 0, 1);
        }
#pragma omp parallel num_threads(threads_)
        {
            Worker worker = worker_for(frame, omp_get_thread_num());
            if (prepares_together_) {
#pragma omp for schedule(static)
                for (int64_t row = 0; row < rows_; ++row) prepare(frame, worker, row);
            }
            work(worker, omp_get_thread_num(), omp_get_num_threads());
        }
    }

  private:
    // One thread's view of the prepared rows from `begin` to `end`.
    struct Worker {
        char *inputs;
        char *scales;
        float *sums;
        float *spare;
        int64_t begin;
        int64_t end;
    };

    int64_t row_bytes() const { return 4 * Math::parts * matrix_.lines(); }
    int64_t sums_bytes() const { return 4 * band_rows_ * group_columns; }
    int64_t own_bytes() const { return sums_bytes() + (is_int8 ? 4 * row_bytes() : 0); }
    int64_t bytes_for(int64_t rows) const {
        return rounded_up(rows * (pitch_ + sizeof(Scale)), 64);
    }

    Worker worker_for(const Frame &frame, int thread) const {
        char *const first = frame.workspace + Pairs::bytes(threads_);
        char *const own = first + thread * own_bytes(), *rows = first + threads_ * own_bytes();
        float *const sums = reinterpret_cast<float *>(own), *const spare = sums + sums_bytes() / 4;
        if (!prepares_) return {frame.at(spec_.source), nullptr, sums, spare, 0, rows_};
        if (prepares_together_) return {rows, rows + rows_ * pitch_, sums, spare, 0, rows_};
        rows += thread * bytes_for(band_rows_);
        return {rows, rows + band_rows_ * pitch_, sums, spare, 0, 0};
    }

    void prepare(const Frame &frame, const Worker &worker, int64_t row) const {
        const int64_t inner = matrix_.inner, index = row - worker.begin;
        char *const to = worker.inputs + index * pitch_;
        if (spec_.windows.channels)
            return copy_window(spec_.windows, frame.floats(spec_.source), row,
                               reinterpret_cast<float *>(to));
        const Tile from =
            dense_rows(frame.at(spec_.source), spec_.finish.dtype, inner).corner(row, 0);
        if constexpr (is_int8) {
            const Scale scale = quantize_row(from.data, from.dtype, inner, worker.spare, to);
            std::memcpy(worker.scales + index * sizeof scale, &scale, sizeof scale);
        } else {
            gather(from, dense_tile(to, {1, inner}), {1, inner});
            std::fill(to + 4 * inner, to + row_bytes(), 0);
        }
    }

    void run_piece(const Frame &frame, Worker &worker, int64_t piece, int64_t next) const {
        const int64_t begin = piece / groups_ * band_rows_;
        const int64_t end = std::min(rows_, begin + band_rows_);
        if (begin < worker.begin || end > worker.end) {
            worker.begin = begin;
            worker.end = end;
            for (int64_t row = begin; row < end; ++row) prepare(frame, worker, row);
        }

        const int64_t column = piece % groups_ * panels_ * panel_columns, lines = matrix_.lines();
        const int64_t columns = std::min(panels_ * panel_columns, matrix_.columns - column);
        const char *const tail = frame.at(spec_.weights) + matrix_.tail();
        const auto weights_of = [&](int64_t some_piece) {
            return frame.at(spec_.weights) + some_piece % groups_ * panels_ * matrix_.panel_bytes();
        };
        Strip strip = {};
        strip.pitch = pitch_;
        strip.panel_bytes = matrix_.panel_bytes();
        strip.panels = int(pieces(columns, panel_columns));
        for (int64_t line = 0; line == 0 || line < lines; line += span_) {
            const bool is_last = line + span_ >= lines;
            strip.weights = weights_of(piece) + line * line_bytes;
            strip.lines = std::min(span_, lines - line);
            strip.is_sequel = line > 0;
            if constexpr (is_int8) strip.totals = tail + matrix_.total(line / span_, column);

            // Each strip fetches its part of what comes next, so that memory is never idle. A lone
            // strip keeps it busy enough, and would only be slowed.
            int64_t strips = pieces(end - begin, Math::most_rows);
            strip.ahead = is_last ? weights_of(next) : strip.weights + span_ * line_bytes;
            strip.pace = strips > 1 ? pieces(line_bytes, strips) : 0;

            // Strips are of nearly equal height, because a low one is slower for each of its rows.
            for (int64_t row = begin; row < end; --strips) {
                const int rows = int(pieces(end - row, strips));
                const int64_t index = row - worker.begin;
                strip.inputs = worker.inputs + index * pitch_ + 4 * Math::parts * line;
                strip.sums = worker.sums + (span_ < lines ? row - begin : 0) * group_columns;
                if constexpr (is_int8) strip.scales = worker.scales + index * sizeof(Scale);
                const Patch patch{
                    row, column, {rows, columns}, dense_tile(strip.sums, {rows, group_columns})};
                if (is_last) finish_.prefetch(frame, patch);
                multiply<Math>(strip, rows);
                if (is_last && is_int8) scale_back(patch, strip.scales, matrix_, tail);
                if (is_last) finish_(frame, patch);
                strip.ahead += strip.lines * strip.pace;
                row += rows;
            }
        }
    }

    const pc_product &spec_;
    Matrix matrix_;
    const Finish &finish_;
    int64_t rows_;
    int64_t span_;
    int64_t panels_; // in a group
    int64_t groups_;
    int threads_;
    bool prepares_;          // or else the source's rows serve as they are
    bool prepares_together_; // or else each thread prepares the bands that it comes to
    int64_t pitch_;
    int64_t band_rows_;
    int64_t bands_;
};

template <pc_dtype dtype> class Product final : public Step {
  public:
    explicit Product(const pc_product &spec)
        : spec_(spec), finish_(spec.finish, spec.matrix.columns) {}

    int64_t workspace_bytes(const Nest *nest) const override { return of(nest).workspace_bytes(); }
    void run(Frame &frame) const override { of(frame.nest).run(frame); }

  private:
    Multiplication<dtype> of(const Nest *nest) const {
        return {spec_, finish_,
                spec_.rows < 0 ? nest->elements() / spec_.matrix.columns : spec_.rows};
    }

    pc_product spec_;
    Finish finish_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_product &spec) {
    Matrix(spec.matrix).check();
    if (spec.matrix.is_plain)
        throw Failure(PC_FAILED, "expected a matrix in panels, got a plain one");
    const bool is_float32 = spec.matrix.dtype == PC_FLOAT32 && spec.finish.dtype == PC_FLOAT32;
    if (spec.windows.channels && !is_float32)
        throw Failure(PC_FAILED, "expected float32 for the windows of a convolution");
    switch (spec.matrix.dtype) {
    case PC_FLOAT32: return std::make_unique<Product<PC_FLOAT32>>(spec);
    case PC_BFLOAT16: return std::make_unique<Product<PC_BFLOAT16>>(spec);
    case PC_FLOAT16: return std::make_unique<Product<PC_FLOAT16>>(spec);
    default: return std::make_unique<Product<PC_INT8>>(spec);
    }
}

} // namespace primcache::PC_ISA
