// Writes a packed matrix from a plain one or the reverse, a panel at a time.
#include <cfloat>
#include <cmath>

#include "kernels/builds.hpp"
#include "kernels/formats/weight_rounding.hpp"

namespace primcache::PC_ISA {
namespace {

template <typename Value> void put(char *to, Value value) { std::memcpy(to, &value, sizeof value); }

float largest_finite(pc_dtype dtype) {
    return dtype == PC_FLOAT16 ? 65504 : dtype == PC_BFLOAT16 ? 0x1.fep127f : FLT_MAX;
}

class Pack final : public Step {
  public:
    explicit Pack(const pc_pack &spec)
        : spec_(spec), matrix_(spec.matrix), length_(rotated_size(matrix_.inner)) {
        matrix_.check();
        const pc_tensor &layout = spec.layout;
        if (layout.rank != 2 || layout.sizes[0] != matrix_.columns ||
            layout.sizes[1] != matrix_.inner)
            throw Failure(PC_FAILED, "expected a plain weight of the packed matrix's sizes");
    }

    Needs needs(const Frame &frame) const override {
        const int threads = threads_for(matrix_.columns * matrix_.inner, frame.threads);
        return {threads, threads * spare_bytes() + length_ / rotation_size};
    }

    void run(const Frame &frame, Team &team) const override {
        const int threads = needs(frame).threads;
        const int64_t *const strides = spec_.layout.strides, bytes = bytes_of(spec_.layout.dtype);
        const Tile plain{frame.at(spec_.plain), strides[0] * bytes, strides[1] * bytes,
                         spec_.layout.dtype};
        int8_t *const steady =
            reinterpret_cast<int8_t *>(frame.workspace + threads * spare_bytes());
        if (matrix_.is_int8() && !spec_.unpacks)
            team.for_each(1, 1, [&](int64_t, int64_t) { find_steady_inputs(plain, steady); });
        const auto move = spec_.unpacks ? unpacker() : packer();
        team.for_each_range(matrix_.panels(), threads, [&](int64_t begin, int64_t end) {
            const Tile floats = dense_rows(frame.workspace + team.worker(threads) * spare_bytes(),
                                           PC_FLOAT32, length_);
            for (int64_t index = begin; index < end; ++index) {
                const int64_t first = index * panel_columns;
                const Extent extent{std::min(panel_columns, matrix_.columns - first),
                                    matrix_.inner};
                char *const packed = frame.at(spec_.packed);
                (this->*move)({first, extent, plain.corner(first, 0), floats,
                               packed + index * matrix_.panel_bytes(), packed + matrix_.tail(),
                               steady});
            }
        });
    }

  private:
    // Each row of its tiles is a column of the matrix.
    struct Panel {
        int64_t first;
        Extent extent;
        Tile plain;
        Tile floats; // spare memory
        char *values;
        char *tail;
        const int8_t *steady;
    };

    using Move = void (Pack::*)(const Panel &) const;

    Move packer() const {
        if (matrix_.dtype == PC_FLOAT32) return &Pack::pack_float32;
        return matrix_.is_int8() ? &Pack::pack_int8 : &Pack::pack_16_bits;
    }

    Move unpacker() const {
        if (matrix_.dtype == PC_FLOAT32) return &Pack::unpack_float32;
        return matrix_.is_int8() ? &Pack::unpack_int8 : &Pack::unpack_16_bits;
    }

    int64_t spare_bytes() const { return panel_columns * 4 * length_; }

    void find_steady_inputs(const Tile &plain, int8_t *steady) const {
        for (int64_t first = 0; first < matrix_.inner; first += rotation_size) {
            const Extent extent{matrix_.columns, std::min(rotation_size, matrix_.inner - first)};
            *steady++ = int8_t(steady_input(plain.corner(0, first), extent));
        }
    }

    void pack_float32(const Panel &panel) const {
        const Tile &plain = panel.plain;
        const auto [columns, inner] = panel.extent;
        if (columns < panel_columns) std::fill_n(panel.values, matrix_.panel_bytes(), 0);
        gather({plain.data, plain.stride, plain.pitch, plain.dtype},
               {panel.values, line_bytes, 4, PC_FLOAT32}, {inner, columns});
    }

    void unpack_float32(const Panel &panel) const {
        gather({panel.values, 4, line_bytes, PC_FLOAT32}, panel.floats, panel.extent);
        scatter(panel.floats, panel.plain, panel.extent);
    }

    // The 16-bit elements of a panel on the plain side. If the dtype is the same they are moved as
    // they are, which keeps the bits of a NaN.
    Tile narrow_tile(const Panel &panel) const {
        if (panel.plain.dtype == matrix_.dtype) return panel.plain;
        return {panel.floats.data, panel.floats.pitch, 2, matrix_.dtype};
    }

    // Calls body(packed, plain) with the two places of each 16-bit element.
    template <typename Body> void for_each_element(const Panel &panel, Body body) const {
        const Tile narrow = narrow_tile(panel);
        const auto [columns, inner] = panel.extent;
        const int64_t pitch = offset_in_panel(matrix_.dtype, 1, 0);
        for (int64_t input = 0; input < inner; ++input) {
            char *const packed = panel.values + offset_in_panel(matrix_.dtype, 0, input);
#pragma GCC unroll 4
            for (int64_t column = 0; column < columns; ++column)
                body(packed + column * pitch, narrow.at(column, input));
        }
    }

    void pack_16_bits(const Panel &panel) const {
        if (panel.plain.dtype != matrix_.dtype) {
            gather(panel.plain, panel.floats, panel.extent);
            scatter(panel.floats, narrow_tile(panel), panel.extent);
        }
        std::fill_n(panel.values, matrix_.panel_bytes(), 0);
        for_each_element(panel, [](char *packed, char *plain) { std::memcpy(packed, plain, 2); });
    }

    void unpack_16_bits(const Panel &panel) const {
        // The elements wait in the second half of each row, which widening reaches last.
        Panel staged = panel;
        staged.floats.data += 2 * length_;
        for_each_element(staged, [](char *packed, char *plain) { std::memcpy(plain, packed, 2); });
        if (panel.plain.dtype == matrix_.dtype) return;
        gather(narrow_tile(staged), panel.floats, panel.extent);
        scatter(panel.floats, panel.plain, panel.extent);
    }

    // Where an int8 column has its weights for four inputs, from a multiple of four on.
    static char *four_weights(const Panel &panel, int64_t column, int64_t input) {
        return panel.values + 4 * column + input * (line_bytes / 4);
    }

    void pack_int8(const Panel &panel) const {
        gather(panel.plain, panel.floats, panel.extent);
        for (int64_t column = 0; column < panel_columns; ++column) {
            char *const bytes = panel.floats.row(column);
            const bool is_padding = column >= panel.extent.rows;
            Scale scale = {};
            if (is_padding)
                std::fill_n(bytes, length_, 0);
            else
                scale =
                    quantize_column(reinterpret_cast<float *>(bytes), matrix_.inner, panel.steady);
            put(panel.tail + matrix_.factor(panel.first + column), scale.factor);
            put(panel.tail + matrix_.exponent(panel.first + column), int32_t{scale.exponent});
            for (int64_t span = 0; span < matrix_.spans(); ++span) {
                const int64_t end = std::min(length_, (span + 1) * int8_span);
                int32_t total = 0;
                for (int64_t at = span * int8_span; at < end; ++at) total += int8_t(bytes[at]);
                put(panel.tail + matrix_.total(span, panel.first + column), total);
            }
            for (int64_t input = 0; input < length_; input += 4)
                std::memcpy(four_weights(panel, column, input), bytes + input, 4);
        }
    }

    void unpack_int8(const Panel &panel) const {
        // Rounding must not carry a finite weight beyond the largest number.
        const Vector limit = splat(largest_finite(panel.plain.dtype));
        for (int64_t column = 0; column < panel.extent.rows; ++column) {
            const int64_t index = panel.first + column;
            const float factor = load<float>(panel.tail + matrix_.factor(index));
            const float power =
                std::ldexp(1.f, load<int32_t>(panel.tail + matrix_.exponent(index)));
            for (int64_t first = 0; first < length_; first += rotation_size) {
                char bytes[rotation_size];
                for (int at = 0; at < rotation_size; at += 4)
                    std::memcpy(bytes + at, four_weights(panel, column, first + at), 4);
                Block block;
                for (int i = 0; i < block_vectors; ++i)
                    block[i] = to_float(Integers(load_8_bits(bytes + i * lanes) << 24) >> 24);
                rotate_back(block);
                for (int i = 0; i < block_vectors; ++i)
                    store(panel.floats.at(column, first + i * lanes),
                          smaller(limit, larger(-limit, block[i] * factor * power)));
            }
        }
        scatter(panel.floats, panel.plain, panel.extent);
    }

    pc_pack spec_;
    Matrix matrix_;
    int64_t length_;
};

} // namespace

std::unique_ptr<Step> make_step(const pc_pack &spec) { return std::make_unique<Pack>(spec); }

} // namespace primcache::PC_ISA
