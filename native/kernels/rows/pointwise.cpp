// Functions of one operand or two, element by element.
#include "kernels/builds.hpp"
#include "kernels/rows/functions.hpp"
#include "kernels/rows/pointwise_loops.hpp"
#include "kernels/rows/tiling.hpp"

namespace primcache::PC_ISA {
namespace {

// Of a tile that goes through copies on the stack.
constexpr int64_t copied_elements = 2048;
// Other tiles are as large as leaves the threads' shares even.
constexpr int64_t tiles_per_thread = 8;
// A tile of a transposed operand has enough rows to use whole cache lines.
constexpr int64_t transposed_rows = 32;

// Whether a function's time goes to moving its elements or to computing them.
enum class Bound { memory, arithmetic };

// Starting threads takes about 3 microseconds. Cheap functions start them where torch does, so as
// to find their operands in the same caches.
constexpr int64_t least_for_threads(Bound bound) { return bound == Bound::memory ? 32768 : 12288; }

// Shorter rows are joined into one, so that their vectors are full.
constexpr int64_t short_row(Bound bound) { return bound == Bound::memory ? 0 : 2 * lanes; }

// The loops of pointwise_loops.hpp. A function that is bound by arithmetic has only the first.
enum class Loop { rows, narrow_rows, alternate };

// How one call's operands reach the function. It is the same for all tiles, however they are cut.
struct Route {
    Loop loop;
    int row_loop;
    bool joins_rows;
    bool copies_first;
    bool copies_second;
    bool copies_result;

    bool copies() const { return copies_first || copies_second || copies_result; }
};

// All of a step but its function: the tiles, the threads and the copies.
class Pointwise : public Step {
  public:
    Pointwise(const pc_pointwise &spec, Bound bound) : spec_(spec), bound_(bound) {}

    std::optional<Reach> reach() const final { return Reach{0b11}; }

    Needs needs(const Frame &frame) const final {
        return {frame.nest->elements() < least_for_threads(bound_) ? 1 : frame.threads};
    }

    [[gnu::flatten]] void run(const Frame &frame, Team &team) const final {
        const Nest &nest = *frame.nest;
        const int threads = needs(frame).threads;
        // Copying 16-bit elements to float32 and back would cost more than a cheap function does.
        Route route = route_of(nest, bound_ == Bound::memory ? spec_.result.dtype : PC_FLOAT32);
        if (route.copies()) route = route_of(nest, PC_FLOAT32);
        const Tiling tiling{nest, route.row_loop, nest.rank - 1,
                            largest_tile(nest, route, threads)};
        for_each_tile(tiling, threads, team,
                      [&](const Cursor &cursor) { run_tile(frame, route, cursor); });
    }

  private:
    virtual void apply(Loop loop, const Tile &first, const Tile &second, const Tile &result,
                       Extent extent) const = 0;

    // The outer loop along which a tensor is contiguous, if it is not along the innermost.
    int transposed_loop(const Nest &nest) const {
        const int inner = nest.rank - 1;
        for (int loop = 0; loop < inner; ++loop)
            for (const pc_operand operand : {spec_.first, spec_.second, spec_.result})
                if (stride_of(nest, operand, loop) == 1 && stride_of(nest, operand, inner) > 1)
                    return loop;
        return no_loop;
    }

    // For a function that reads and writes `dtype`.
    Route route_of(const Nest &nest, pc_dtype dtype) const {
        const int inner = nest.rank - 1, transposed = transposed_loop(nest);
        const int row_loop = transposed != no_loop ? transposed : inner > 0 ? inner - 1 : no_loop;
        const bool joins_rows = inner > 0 && nest.sizes[inner] < short_row(bound_);
        const auto fits = [&](pc_operand operand, int64_t stride) {
            return stride_of(nest, operand, inner) == stride &&
                   (!joins_rows ||
                    stride_of(nest, operand, row_loop) == stride * nest.sizes[inner]);
        };
        const auto has_rows = [&](pc_operand each) { return each.dtype == dtype && fits(each, 1); };
        const auto can_read = [&](pc_operand each) { return has_rows(each) || fits(each, 0); };
        const auto alternates = [&](pc_operand each) {
            return each.dtype == PC_FLOAT32 && fits(each, 2);
        };
        const bool is_unary = spec_.second.slot == PC_ABSENT;
        const auto all_operands = [&](auto test) {
            return test(spec_.first) && (is_unary || test(spec_.second));
        };

        const bool copies_result = !has_rows(spec_.result);
        if (bound_ == Bound::memory && dtype == PC_FLOAT32) {
            if (nest.sizes[inner] < lanes && all_operands(has_rows))
                return {Loop::narrow_rows, row_loop, joins_rows, false, false, copies_result};
            if (!is_unary && all_operands(alternates))
                return {Loop::alternate, row_loop, joins_rows, false, false, copies_result};
        }
        const bool copies_first = is_unary ? !has_rows(spec_.first) : !can_read(spec_.first);
        return {Loop::rows,   row_loop, joins_rows, copies_first, !can_read(spec_.second),
                copies_result};
    }

    Extent largest_tile(const Nest &nest, const Route &route, int threads) const {
        const int64_t width = nest.sizes[nest.rank - 1], height = size_of(nest, route.row_loop);
        if (threads == 1 && !route.copies()) return {height, width};
        const int64_t units = nest.elements() / (tiles_per_thread * threads * 2 * lanes) + 1;
        const int64_t elements = route.copies() ? copied_elements : units * 2 * lanes;
        const bool is_tall = route.copies() && transposed_loop(nest) != no_loop;
        const int64_t columns = std::min(width, is_tall ? elements / transposed_rows : elements);
        return {elements / columns, columns};
    }

    void run_tile(const Frame &frame, const Route &route, const Cursor &cursor) const {
        const Extent extent = cursor.extent();
        float numbers[2];
        const Tile first = cursor.tile_or_number(frame, spec_.first, numbers[0]);
        const Tile second = cursor.tile_or_number(frame, spec_.second, numbers[1]);
        const Tile result = cursor.tile(frame, spec_.result);

        alignas(64) float memory[2][copied_elements];
        const Tile copy = dense_tile(memory[0], extent), other_copy = dense_tile(memory[1], extent);
        if (route.copies_first) gather(first, copy, extent);
        if (route.copies_second) gather(second, other_copy, extent);
        apply(route.loop, route.copies_first ? copy : first,
              route.copies_second ? other_copy : second, route.copies_result ? copy : result,
              route.joins_rows ? Extent{1, extent.rows * extent.columns} : extent);
        if (route.copies_result) scatter(copy, result, extent);
    }

    pc_pointwise spec_;
    Bound bound_;
};

template <Bound bound, typename Function> class PointwiseOf final : public Pointwise {
  public:
    PointwiseOf(const pc_pointwise &spec, Function function)
        : Pointwise(spec, bound), function_(function) {
        if ((spec.second.slot != PC_ABSENT) != is_binary<Function>)
            throw Failure(PC_FAILED, is_binary<Function> ? "expected two operands, got one"
                                                         : "expected one operand, got two");
    }

  private:
    [[gnu::flatten]] void apply(Loop loop, const Tile &first, const Tile &second,
                                const Tile &result, Extent extent) const override {
        const auto map = [&](auto dtype) {
            map_rows<dtype>(function_, first, second, result, extent);
        };
        if constexpr (bound == Bound::arithmetic) {
            map(constant<PC_FLOAT32>);
        } else {
            if constexpr (is_binary<Function>)
                if (loop == Loop::alternate)
                    return map_alternate(function_, first, second, result, extent);
            if (loop == Loop::narrow_rows)
                return map_narrow_rows(function_, first, second, result, extent);
            with_constant(result.dtype, map);
        }
    }

    Function function_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_pointwise &spec) {
    const std::string_view name = name_in(spec.function);
    const float p = spec.parameters[0];
    const auto cheap = [&](auto function) -> std::unique_ptr<Step> {
        return std::make_unique<PointwiseOf<Bound::memory, decltype(function)>>(spec, function);
    };
    const auto costly = [&](auto function) -> std::unique_ptr<Step> {
        return std::make_unique<PointwiseOf<Bound::arithmetic, decltype(function)>>(spec, function);
    };

    if (name == "add" && p == 1) return cheap([](Vector a, Vector b) { return a + b; });
    if (name == "sub" && p == 1) return cheap([](Vector a, Vector b) { return a - b; });
    if (name == "add" || name == "sub") {
        const float alpha = name == "add" ? p : -p;
        return cheap([=](Vector a, Vector b) { return exactly_fused(b, splat(alpha), a); });
    }
    if (name == "mul") return cheap([](Vector a, Vector b) { return a * b; });
    if (name == "div") return cheap([](Vector a, Vector b) { return a / b; });
    if (name == "maximum") return cheap([](Vector a, Vector b) { return maximum(a, b); });
    if (name == "minimum") return cheap([](Vector a, Vector b) { return minimum(a, b); });
    if (name == "scale") return cheap([=](Vector x) { return x * p; });

    // activation(a) * b, rounded in between as eager's two operators round.
    const auto gated = [&, dtype = spec.result.dtype](auto activation) {
        return costly([=](Vector a, Vector b) { return rounded_to(dtype, activation(a)) * b; });
    };
    if (name == "gated_silu") return gated([](Vector x) { return silu(x); });
    if (name == "gated_gelu") return gated([](Vector x) { return gelu(x); });
    if (name == "gated_gelu_tanh") return gated([](Vector x) { return gelu_tanh(x); });

    return with_function(name, spec.parameters, cheap, costly);
}

} // namespace primcache::PC_ISA
