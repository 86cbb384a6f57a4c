// The steps in time of an LSTM's or a GRU's layer. In each, a piece of work is one direction by a
// block of 16 hidden units, whose gates are a panel each.
#include "kernels/builds.hpp"
#include "kernels/products/loops.hpp"

namespace primcache::PC_ISA {
namespace {

using Math = Widening<PC_FLOAT32>;

constexpr int gates_slot = 0, weight_slot = 1, states_slot = 2, batch_sizes_slot = 3;

// In multiplications for one time. The threads meet after each.
constexpr int64_t least_for_threads = 1 << 15;

// The rows of the sequences that have a time.
struct Time {
    int64_t first = 0, rows = 0;
};

class Unrolling {
  public:
    Unrolling(const pc_recurrence &spec, const Frame &frame)
        : frame_(frame), matrix_(spec.matrix), is_lstm_(spec.is_lstm), gates_(is_lstm_ ? 4 : 3),
          directions_(spec.directions), hidden_(matrix_.inner - 1),
          blocks_(pieces(hidden_, panel_columns)), batch_(frame.shape(states_slot).sizes[2]),
          rows_(frame.shape(gates_slot).sizes[0]),
          pitch_((pieces(matrix_.inner, panel_columns) | 1) * panel_columns),
          threads_(batch_ * matrix_.columns * hidden_ < least_for_threads ? 1 : frame.threads) {}

    Needs needs() const { return {threads_, 4 * 2 * directions_ * batch_ * pitch_}; }

    void run(Team &team) const {
        team.for_each(directions_, 1, [&](int64_t direction, int64_t) { start(direction); });
        const Shape sizes = frame_.shape(batch_sizes_slot);
        const int64_t times = sizes.is_tensor() ? sizes.sizes[0] : rows_ / batch_;
        const auto rows_at = [&](int64_t time) {
            return sizes.is_tensor() ? load<int64_t>(frame_.slots[batch_sizes_slot] + 8 * time)
                                     : batch_;
        };
        Time now[2] = {{}, {rows_, 0}};
        for (int64_t step = 0; step < times; ++step) {
            now[0] = {now[0].first + now[0].rows, rows_at(step)};
            now[1].rows = rows_at(times - 1 - step);
            now[1].first -= now[1].rows;
            team.for_each(directions_ * blocks_, threads_, [&](int64_t piece, int64_t next) {
                piece = in_turn(piece, step);
                advance(piece, in_turn(next, step), now[piece / blocks_], step);
            });
        }
    }

  private:
    // A thread goes back and forth over its share, and so starts on weights that are in its cache.
    int64_t in_turn(int64_t piece, int64_t step) const {
        if (step % 2 == 0) return piece;
        const int64_t count = directions_ * blocks_, owner = piece * threads_ / count;
        return pieces(count * owner, threads_) + pieces(count * (owner + 1), threads_) - 1 - piece;
    }

    // What a step multiplies: a hidden state, and then a 1 for the bias. Steps take two in turn.
    float *hidden_row(int64_t step, int64_t direction, int64_t row) const {
        return reinterpret_cast<float *>(frame_.workspace) +
               ((step % 2 * directions_ + direction) * batch_ + row) * pitch_;
    }

    int64_t state_offset(int state, int64_t direction, int64_t row) const {
        return 4 * ((state * directions_ + direction) * batch_ + row) * hidden_;
    }
    char *last_states() const {
        return frame_.slots[PC_RESULT] + 4 * rows_ * directions_ * hidden_;
    }

    void start(int64_t direction) const {
        const char *const given = frame_.slots[states_slot];
        for (int64_t step = 0; step < 2; ++step)
            for (int64_t row = 0; row < batch_; ++row) {
                float *const to = hidden_row(step, direction, row);
                std::memcpy(to, given + state_offset(0, direction, row), 4 * hidden_);
                std::fill(to + hidden_, to + pitch_, 1.f);
            }
        const int64_t cells = state_offset(1, direction, 0);
        if (is_lstm_) std::memcpy(last_states() + cells, given + cells, 4 * batch_ * hidden_);
    }

    void advance(int64_t piece, int64_t next, Time time, int64_t step) const {
        const int64_t direction = piece / blocks_, lines = matrix_.lines(),
                      span = Math::span(lines);
        const auto weights_of = [&](int64_t some_piece) {
            return frame_.slots[weight_slot] + some_piece * gates_ * matrix_.panel_bytes();
        };
        alignas(64) float sums[Math::most_rows * group_columns];
        Strip strip = {};
        strip.pitch = 4 * pitch_;
        strip.panel_bytes = matrix_.panel_bytes();
        strip.columns = gates_ * panel_columns;
        strip.panels = gates_;
        strip.sums = sums;
        int64_t strips = pieces(time.rows, Math::most_rows);
        strip.ahead = weights_of(next);
        strip.pace = strips > 1 ? pieces(line_bytes, strips) : 0;
        for (int64_t row = 0; row < time.rows; --strips) {
            const int rows = int(pieces(time.rows - row, strips));
            for (int64_t line = 0; line < lines; line += span) {
                strip.inputs = reinterpret_cast<char *>(hidden_row(step, direction, row) + line);
                strip.weights = weights_of(piece) + line * line_bytes;
                strip.lines = std::min(span, lines - line);
                strip.is_sequel = line > 0;
                multiply<Math>(strip, rows);
                strip.ahead += strip.lines * strip.pace;
            }
            for (int done = 0; done < rows; ++done, ++row)
                apply_gates(sums + done * group_columns, direction, piece % blocks_ * panel_columns,
                            time.first, row, step);
        }
    }

    [[gnu::flatten]] void apply_gates(const float *sums, int64_t direction, int64_t unit,
                                      int64_t first, int64_t row, int64_t step) const {
        const int64_t place = ((first + row) * directions_ + direction) * hidden_;
        const char *const gates = frame_.slots[gates_slot] + 4 * place * gates_;
        const float *const before = hidden_row(step, direction, row);
        char *const after = reinterpret_cast<char *>(hidden_row(step + 1, direction, row));
        for_each_vector(std::min(panel_columns, hidden_ - unit), [&](int64_t lane, int count) {
            const int64_t at = 4 * (unit + lane);
            const auto x = [&](int gate) {
                return read_adjacent(gates + 4 * gate * hidden_ + at, count);
            };
            const auto h = [&](int gate) { return load(sums + gate * panel_columns + lane); };
            const Vector first_gate = sigmoid(x(0) + h(0)), second_gate = sigmoid(x(1) + h(1));
            Vector hidden;
            if (is_lstm_) {
                char *const to = last_states() + state_offset(1, direction, row) + at;
                const Vector cell =
                    fused(second_gate, read_adjacent(to, count), first_gate * tanh(x(2) + h(2)));
                write_adjacent(to, cell, count);
                hidden = sigmoid(x(3) + h(3)) * tanh(cell);
            } else {
                const Vector fresh = tanh(fused(first_gate, h(2), x(2)));
                hidden = fused(load(before + unit + lane) - fresh, second_gate, fresh);
            }
            write_adjacent(after + at, hidden, count);
            write_adjacent(frame_.slots[PC_RESULT] + 4 * place + at, hidden, count);
            write_adjacent(last_states() + state_offset(0, direction, row) + at, hidden, count);
        });
    }

    const Frame &frame_;
    Matrix matrix_;
    bool is_lstm_;
    int gates_;
    int64_t directions_, hidden_, blocks_, batch_, rows_;
    int64_t pitch_; // of the hidden rows, in floats
    int threads_;
};

class Recurrence final : public Step {
  public:
    explicit Recurrence(const pc_recurrence &spec) : spec_(spec) {
        if (spec.matrix.dtype != PC_FLOAT32)
            throw Failure(PC_FAILED, "expected a float32 matrix for a recurrence");
    }

    Needs needs(const Frame &frame) const override { return Unrolling(spec_, frame).needs(); }
    void run(const Frame &frame, Team &team) const override { Unrolling(spec_, frame).run(team); }

  private:
    pc_recurrence spec_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_recurrence &spec) {
    return std::make_unique<Recurrence>(spec);
}

} // namespace primcache::PC_ISA
