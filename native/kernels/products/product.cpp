// Rows may first be prepared: widened to float32, rotated and quantised, transposed, or listed or
// copied from windows. A piece of work is then a band of rows by a group of columns, multiplied a
// strip at a time.
#include "kernels/products/product.hpp"

#include <numeric>

#include "kernels/builds.hpp"
#include "kernels/images/images.hpp"
#include "kernels/products/loops.hpp"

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
template <typename Math> class Multiplication {
    static constexpr bool is_int8 = Math::input_dtype == PC_UINT8;
    static constexpr int64_t line_inputs = 4 * Math::parts; // in bytes

  public:
    Multiplication(const Matrix &matrix, const Finish &finish, const Frame &frame,
                   const Rows &given)
        : matrix_(matrix), finish_(finish), given_(given), kept_(frame.kept),
          rows_(kept_ ? kept_->rows.size() : given.count),
          source_pitch_((matrix.inner + frame.gaps[0]) * bytes_of(given.dtype)),
          span_(Math::span(std::max<int64_t>(matrix_.lines(), 1))) {
        const int64_t rows = rows_, inner = matrix_.inner;
        const int64_t work = (rows + cost_of_fetching) * matrix_.columns * inner;
        threads_ = work < least_for_threads ? 1 : frame.threads;
        const Windows *const windows = given.windows;
        filters_ = windows ? windows->filter.groups : 1;
        prepares_ = given.dtype != Math::input_dtype ||
                    inner * bytes_of(given.dtype) != row_bytes() || windows || given.source_plane ||
                    kept_;
        // A line of weights can't span two segments.
        const bool lists = windows && windows->segment_bytes() % line_inputs == 0;
        segment_lines_ = lists ? windows->segment_bytes() / line_inputs : 0;
        const int64_t prepared = lists ? windows->list_bytes() : filters_ * row_bytes();
        // An odd number of cache lines keeps a strip's rows in different sets of the cache.
        pitch_ = prepares_ ? (pieces(prepared, 64) | 1) * 64 : source_pitch_;

        const int64_t read = prepared + (lists ? 2 * windows->group_bytes() : 0);
        const int64_t fitting =
            std::clamp(band_bytes / std::max<int64_t>(read, 1), least_band_rows, most_band_rows);
        // A filter's outputs may start and end inside a panel.
        outputs_ = matrix_.columns / filters_;
        const int64_t lead = filters_ > 1 ? panel_columns - std::gcd(outputs_, panel_columns) : 0;
        const int64_t filter_panels = pieces(lead + outputs_, panel_columns);
        const int64_t panels = std::max<int64_t>(filters_ * filter_panels, 1);
        const int64_t bands = std::max(pieces(rows, fitting), pieces(threads_, panels));
        band_rows_ = rounded_up(std::max<int64_t>(pieces(rows, bands), 1), Math::most_rows);
        bands_ = pieces(rows, band_rows_);
        panels_ = group_panels;
        while (panels_ > panels_at_once(int(std::min<int64_t>(rows, Math::most_rows))) &&
               threads_ > 1 &&
               bands_ * filters_ * pieces(filter_panels, panels_) < pieces_per_thread * threads_)
            panels_ /= 2;
        groups_ = filters_ * pieces(filter_panels, panels_);
        prepares_together_ = prepares_ && !lists && threads_ > 1 && bands_ < 2 * threads_ &&
                             rows * inner > few_elements;
    }

    Needs needs() const {
        const int64_t rows = prepares_together_ ? bytes_for(rows_)
                             : prepares_        ? threads_ * bytes_for(band_rows_)
                                                : 0;
        return {threads_, threads_ * own_bytes() + rows};
    }

    void run(const Frame &frame, Team &team) const {
        Worker worker = worker_for(frame, team.worker(threads_));
        const int64_t unit = given_.source_plane ? lanes : 1;
        if (prepares_together_)
            team.for_each_range(pieces(rows_, unit), threads_, [&](int64_t begin, int64_t end) {
                prepare(frame, worker, begin * unit, std::min(rows_, end * unit));
            });
        team.for_each(bands_ * groups_, threads_,
                      [&](int64_t piece, int64_t next) { run_piece(frame, worker, piece, next); });
        if (kept_) kept_->fill_skipped(frame.slots[PC_RESULT], finish_.row_bytes(), threads_, team);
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

    int64_t row_bytes() const { return line_inputs * matrix_.lines(); }
    // A patch that starts inside a vector is read to beyond its last row's end.
    int64_t sums_bytes() const { return 4 * band_rows_ * group_columns + 64; }
    int64_t own_bytes() const { return sums_bytes() + (is_int8 ? 4 * row_bytes() : 0); }
    int64_t bytes_for(int64_t rows) const {
        return rounded_up(rows * (pitch_ + sizeof(Scale)), 64);
    }

    Worker worker_for(const Frame &frame, int thread) const {
        char *const first = frame.workspace;
        char *const own = first + thread * own_bytes(), *rows = first + threads_ * own_bytes();
        float *const sums = reinterpret_cast<float *>(own), *const spare = sums + sums_bytes() / 4;
        if (!prepares_) return {frame.slots[0], nullptr, sums, spare, 0, rows_};
        if (prepares_together_) return {rows, rows + rows_ * pitch_, sums, spare, 0, rows_};
        rows += thread * bytes_for(band_rows_);
        return {rows, rows + band_rows_ * pitch_, sums, spare, 0, 0};
    }

    void prepare(const Frame &frame, const Worker &worker, int64_t begin, int64_t end) const {
        char *const from = frame.slots[0], *const to =
                                               worker.inputs + (begin - worker.begin) * pitch_;
        if (segment_lines_) return given_.windows->list(from, begin, end, to, pitch_);
        if (given_.windows) return given_.windows->copy(from, begin, end, to, pitch_, row_bytes());
        if (!given_.source_plane) {
            for (int64_t row = begin; row < end; ++row) prepare_row(frame, worker, row);
            return;
        }
        const Tile rows{to, pitch_, bytes_of(Math::input_dtype), Math::input_dtype};
        for_each_image(from, given_.dtype, matrix_.inner, given_.source_plane, begin, end - begin,
                       [&](const Tile &planes, int64_t done, int64_t count) {
                           copy_tile(planes, rows.corner(done, 0), {count, matrix_.inner});
                       });
        for (int64_t row = 0; row < end - begin; ++row)
            std::fill(rows.at(row, matrix_.inner), rows.row(row) + row_bytes(), 0);
    }

    void prepare_row(const Frame &frame, const Worker &worker, int64_t row) const {
        const int64_t inner = matrix_.inner, index = row - worker.begin;
        char *const to = worker.inputs + index * pitch_;
        const int64_t bytes = inner * bytes_of(given_.dtype);
        char *const from = frame.slots[0] + place_of(row) * source_pitch_;
        if constexpr (is_int8) {
            const Scale scale = quantize_row(from, given_.dtype, inner, worker.spare, to);
            std::memcpy(worker.scales + index * sizeof scale, &scale, sizeof scale);
        } else {
            if (given_.dtype == Math::input_dtype)
                std::memcpy(to, from, bytes);
            else
                gather(dense_rows(from, given_.dtype, inner), dense_tile(to, {1, inner}),
                       {1, inner});
            std::fill(to + inner * bytes_of(Math::input_dtype), to + row_bytes(), 0);
        }
    }

    // Among all the call's rows, of which some may be skipped.
    int64_t place_of(int64_t row) const { return kept_ ? kept_->rows[row] : row; }

    // Calls body with each part of a patch whose rows are adjacent in the result.
    template <typename Body> void for_each_part(const Patch &patch, Body body) const {
        if (!kept_) return body(patch);
        for (int64_t done = 0, rows; done < patch.extent.rows; done += rows) {
            const int64_t *const places = &kept_->rows[patch.row + done];
            for (rows = 1; done + rows < patch.extent.rows && places[rows] == places[0] + rows;)
                ++rows;
            body(Patch{
                places[0], patch.column, {rows, patch.extent.columns}, patch.sums.corner(done, 0)});
        }
    }

    // The panels that a piece multiplies by, and the columns among them that are its filter's.
    struct Group {
        int64_t filter, panel, column, end;
    };
    Group group_of(int64_t piece) const {
        const int64_t index = piece % groups_, each = groups_ / filters_, filter = index / each;
        const int64_t panel = filter * outputs_ / panel_columns + index % each * panels_;
        return {filter, panel, std::max(filter * outputs_, panel * panel_columns),
                std::min((filter + 1) * outputs_, (panel + panels_) * panel_columns)};
    }

    void run_piece(const Frame &frame, Worker &worker, int64_t piece, int64_t next) const {
        const int64_t begin = piece / groups_ * band_rows_;
        const int64_t end = std::min(rows_, begin + band_rows_);
        if (begin < worker.begin || end > worker.end) {
            worker.begin = begin;
            worker.end = end;
            prepare(frame, worker, begin, end);
        }

        const Group group = group_of(piece);
        const int64_t column = group.column, columns = group.end - column, lines = matrix_.lines();
        const int64_t lead = column - group.panel * panel_columns;
        if (columns <= 0) return;
        const char *const tail = frame.slots[1] + matrix_.tail();
        const auto weights_of = [&](int64_t panel) {
            return frame.slots[1] + panel * matrix_.panel_bytes();
        };
        const auto patch_of = [&](int64_t row, int64_t rows, float *sums) {
            const Tile tile = dense_tile(sums + lead, {rows, group_columns});
            return Patch{row, column, {rows, columns}, tile, given_.result_plane};
        };
        const Patch band = patch_of(begin, end - begin, worker.sums);
        const bool ends_in_registers = Math::input_dtype == PC_FLOAT32 && !kept_ && lines > 0 &&
                                       lead == 0 && columns % lanes == 0 &&
                                       finish_.can_end_in_registers(band);
        Strip strip = {};
        strip.pitch = pitch_;
        if constexpr (is_int8) strip.factors = tail + matrix_.factor(column);
        strip.panel_bytes = matrix_.panel_bytes();
        strip.panels = int(pieces(lead + columns, panel_columns));
        strip.columns = int(lead + columns);
        strip.segment_lines = segment_lines_;
        if (segment_lines_) strip.offset = group.filter * given_.windows->group_bytes();
        for (int64_t line = 0; line == 0 || line < lines; line += span_) {
            const bool is_last = line + span_ >= lines;
            strip.weights = weights_of(group.panel) + line * line_bytes;
            strip.lines = std::min(span_, lines - line);
            strip.is_sequel = line > 0;
            if (segment_lines_) strip.skipped_lines = line % segment_lines_;
            const int64_t start = segment_lines_ ? line / segment_lines_ * sizeof(char *)
                                                 : group.filter * row_bytes() + line_inputs * line;
            if constexpr (is_int8) strip.totals = tail + matrix_.total(line / span_, column);

            // Each strip fetches its part of what comes next, so that memory is never idle. A lone
            // strip keeps it busy enough, and would only be slowed.
            int64_t strips = pieces(end - begin, Math::most_rows);
            strip.ahead =
                is_last ? weights_of(group_of(next).panel) : strip.weights + span_ * line_bytes;
            strip.pace = strips > 1 ? pieces(line_bytes, strips) : 0;

            // Strips are of nearly equal height, because a low one is slower for each of its rows.
            for (int64_t row = begin; row < end; --strips) {
                const int rows = int(pieces(end - row, strips));
                const int64_t index = row - worker.begin;
                strip.inputs = worker.inputs + index * pitch_ + start;
                strip.sums =
                    worker.sums + (span_ < lines || band.plane ? row - begin : 0) * group_columns;
                if constexpr (is_int8) strip.scales = worker.scales + index * sizeof(Scale);
                const Patch patch = patch_of(row, rows, strip.sums);
                const bool finishes = is_last && !band.plane;
                Ending ending;
                if (finishes && ends_in_registers)
                    strip.ending = &(ending = finish_.ending(frame, row, column));
                if (finishes)
                    for_each_part(patch, [&](const Patch &part) { finish_.prefetch(frame, part); });
                segment_lines_ ? multiply<Math, !is_int8>(strip, rows)
                               : multiply<Math>(strip, rows);
                if (finishes && is_int8)
                    apply_exponents(patch, strip.scales, tail + matrix_.exponent(column));
                if (strip.ending)
                    finish_.after_ending(frame, patch);
                else if (finishes)
                    for_each_part(patch, [&](const Patch &part) { finish_(frame, part); });
                strip.ahead += strip.lines * strip.pace;
                row += rows;
            }
        }
        if (band.plane) finish_(frame, band);
    }

    Matrix matrix_;
    const Finish &finish_;
    Rows given_;
    const Kept *kept_;
    int64_t rows_, source_pitch_, span_;
    int64_t filters_;       // a convolution's groups, each with inputs of its own
    int64_t outputs_;       // of each
    int64_t segment_lines_; // or 0 unless the prepared rows are lists
    int64_t panels_;        // in a group
    int64_t groups_;
    int threads_;
    bool prepares_;          // or else the source's rows serve as they are
    bool prepares_together_; // or else each thread prepares the bands that it comes to
    int64_t pitch_;
    int64_t band_rows_;
    int64_t bands_;
};

template <typename Math> class MultiplierOf final : public Multiplier {
  public:
    explicit MultiplierOf(const pc_product &spec)
        : matrix_(spec.matrix), finish_(spec.finish, spec.matrix.columns) {}

    pc_dtype window_dtype() const override { return Math::input_dtype; }

    Needs needs(const Frame &frame, const Rows &rows) const override {
        return Multiplication<Math>(matrix_, finish_, frame, rows).needs();
    }

    void run(const Frame &frame, const Rows &rows, Team &team) const override {
        Multiplication<Math>(matrix_, finish_, frame, rows).run(frame, team);
    }

  private:
    Matrix matrix_;
    Finish finish_;
};

class Product final : public Step {
  public:
    explicit Product(const pc_product &spec) : spec_(spec), multiplier_(Multiplier::of(spec)) {}

    Needs needs(const Frame &frame) const override {
        return multiplier_->needs(frame, rows(frame));
    }
    void run(const Frame &frame, Team &team) const override {
        multiplier_->run(frame, rows(frame), team);
    }

  private:
    Rows rows(const Frame &frame) const {
        return {frame.nest->elements() / spec_.matrix.columns, spec_.finish.dtype};
    }

    pc_product spec_;
    std::unique_ptr<Multiplier> multiplier_;
};

// An arithmetic is compiled only for the instruction sets that may have its instruction.
template <typename Math, bool is_built = true>
std::unique_ptr<Multiplier> multiplier(const pc_product &spec) {
    if constexpr (is_built) return std::make_unique<MultiplierOf<Math>>(spec);
    throw Failure(PC_FAILED, "expected an instruction set that has this dot product");
}

} // namespace

std::unique_ptr<Multiplier> Multiplier::of(const pc_product &spec) {
    const pc_dtype dtype = spec.matrix.dtype;
    if (dtype == PC_INT8)
        return spec.uses_dot ? multiplier<Bytes<true>, (lanes >= 8)>(spec)
                             : multiplier<Bytes<false>>(spec);
    if (!spec.uses_dot)
        return with_widened_format(dtype,
                                   [&](auto stored) { return multiplier<Widening<stored>>(spec); });
    if (dtype != PC_BFLOAT16 || spec.finish.dtype != PC_BFLOAT16)
        throw Failure(PC_FAILED, "expected bfloat16 on both sides of a dot product");
    return multiplier<Bfloat16Dots, lanes == 16>(spec);
}

std::unique_ptr<Step> make_step(const pc_product &spec) { return std::make_unique<Product>(spec); }

} // namespace primcache::PC_ISA
