#include "runtime/chain.hpp"

#include <cstring>
#include <utility>

#include "runtime/layout.hpp"
#include "runtime/scratch.hpp"

namespace primcache {
namespace {

// A result of less for each thread stays in the second-level caches anyway.
constexpr int64_t least_bytes = 384 << 10;
// Of the lines that a thread holds.
constexpr int64_t most_buffer_bytes = 384 << 10;
// For each element that is handed on. More arithmetic hides its way through memory.
constexpr int64_t most_products = 160;
// With fewer positions, a band would not be worth fetching the weights for.
constexpr int64_t least_band_positions = 96;
constexpr int64_t least_bands_per_thread = 4;

int64_t line_elements(const Shape &images) {
    return images.elements() / (images.sizes[0] * images.sizes[2]);
}

int64_t line_bytes(const Link &link) {
    return line_elements(link.shapes[PC_RESULT]) * link.itemsizes[PC_RESULT];
}

bool can_be_cut(const Link &link) {
    const Shape &source = link.shapes[0], &result = link.shapes[PC_RESULT];
    const std::optional<Reach> reach = link.step ? link.step->reach() : std::nullopt;
    if (!reach || result.rank < 3 || !result.elements()) return false;
    if (result.sizes[1] == 1 || result.strides[1] != 1) return false;
    if (!link.reads_shapes) return true;
    // A band of nothing but padding would have an empty source.
    return result.rank == reach->rank && reach->before < reach->span &&
           (result.sizes[2] - 1) * reach->stride - reach->before < source.sizes[2];
}

bool pays_to_join(const Link &before, const Link &link, int threads) {
    const Shape &between = before.shapes[PC_RESULT], &result = link.shapes[PC_RESULT];
    if (!link.fed || between.elements() * before.itemsizes[PC_RESULT] < threads * least_bytes)
        return false;
    if (!can_be_cut(before) || !can_be_cut(link) || between.rank != result.rank) return false;
    if (between.strides[2] != line_elements(between)) return false;
    if (link.reads_shapes ? link.fed != 1 : between.elements() != result.elements()) return false;
    // What has narrowed costs little to store, and the next wide part needs the cache for itself.
    if (before.reads_shapes && before.fed && between.sizes[1] < before.shapes[0].sizes[1])
        return false;
    const double products = link.step->reach()->products * double(result.elements());
    return before.step->reach()->products + products / between.elements() <= most_products;
}

// For a band of so many of the last call's lines.
int64_t buffer_bytes(const Link *first, const Link *last, int64_t lines) {
    int64_t bytes = 0;
    for (; last != first; --last) {
        const Reach reach = *last->step->reach();
        lines = (lines - 1) * reach.stride + reach.span;
        bytes += lines * line_bytes(last[-1]);
    }
    return bytes;
}

// Or 0 if no band fits the cache.
int64_t band_lines(const Link *first, const Link *last, int threads) {
    const Shape &result = last->shapes[PC_RESULT];
    const auto fits = [&](int64_t lines, int64_t bytes) {
        return buffer_bytes(first, last, lines) <= bytes &&
               result.sizes[0] * pieces(result.sizes[2], lines) >= least_bands_per_thread * threads;
    };
    int64_t lines = pieces(least_band_positions * result.sizes[1], line_elements(result));
    if (!fits(lines, most_buffer_bytes)) return 0;
    while (lines < result.sizes[2] && fits(2 * lines, most_buffer_bytes / 2)) lines *= 2;
    return lines;
}

// The dimension of a tensor that is broadcast to one of the result's, or -1 if it is repeated.
int own_dim(const Link &link, int slot, int dim) {
    const Shape &shape = link.shapes[slot];
    const bool is_cut = slot == PC_RESULT || link.step->reach()->slots >> slot & 1;
    const int own = dim - (link.shapes[PC_RESULT].rank - shape.rank);
    return is_cut && shape.is_tensor() && own >= 0 && shape.sizes[own] > 1 ? own : -1;
}

int64_t stride_bytes(const Link &link, int slot, int dim) {
    const int own = own_dim(link, slot, dim);
    return own < 0 ? 0 : link.shapes[slot].strides[own] * link.itemsizes[slot];
}

Nest nest_of_band(const Link &link, int64_t source_lines, int64_t result_lines) {
    Shape shapes[PC_RESULT + 1];
    int64_t sizes[PC_RESULT + 1][Layout::most_dims];
    for (int slot = 0; slot <= PC_RESULT; ++slot) {
        const Shape &whole = link.shapes[slot];
        if (!whole.is_tensor()) continue;
        std::copy_n(whole.sizes, whole.rank, sizes[slot]);
        if (const int own = own_dim(link, slot, 0); own >= 0) sizes[slot][own] = 1;
        if (const int own = own_dim(link, slot, 2); own >= 0)
            sizes[slot][own] = slot == 0 ? source_lines : result_lines;
        shapes[slot] = {whole.rank, sizes[slot], whole.strides};
    }
    if (link.reads_shapes) return nest_with_shapes(shapes);
    const int rank = shapes[PC_RESULT].rank;
    int channels_last[Layout::most_dims] = {};
    for (int at = 1; at < rank; ++at) channels_last[at] = at % (rank - 1) + 1;
    return nest_of(shapes, channels_last, -1);
}

} // namespace

std::optional<Chain> Chain::longest(const Link *first, const Link *end, int threads) {
    const Link *last = first;
    while (last + 1 < end && last + 1 - first < most_calls &&
           pays_to_join(*last, last[1], threads) && band_lines(first, last + 1, threads))
        ++last;
    if (last == first) return std::nullopt;
    return Chain(first, last - first + 1, band_lines(first, last, threads), threads);
}

Chain::Chain(const Link *links, int64_t length, int64_t band_lines, int threads)
    : threads_(threads), images_(links[length - 1].shapes[PC_RESULT].sizes[0]),
      lines_(links[length - 1].shapes[PC_RESULT].sizes[2]),
      bands_(std::min(lines_, rounded_up(pieces(lines_, band_lines), images_ > 1 ? 1 : threads))) {
    for (const Link *link = links; link < links + length; ++link) {
        if (link + 1 < links + length)
            buffer_bytes_ +=
                Scratch::aligned(buffer_bytes(link, links + length - 1, band_lines) -
                                 buffer_bytes(link + 1, links + length - 1, band_lines));
        Call &call =
            calls_.emplace_back(Call{link->step, link == links ? 0 : link->fed, {}, buffer_bytes_});
        for (int slot = 0; slot <= PC_RESULT; ++slot)
            call.image_bytes[slot] = stride_bytes(*link, slot, 0);
    }
    parts_.reserve(2 * bands_ * length);
    for (int64_t band = 0; band < bands_; ++band)
        for (const bool follows : {false, band > 0}) add_parts(links, band, follows);
}

Chain::Lines Chain::source_of(const Link &link, Lines result) {
    if (!link.reads_shapes || result.count() == 0) return result;
    const Reach reach = *link.step->reach();
    return {std::max<int64_t>(result.begin * reach.stride - reach.before, 0),
            std::min((result.end - 1) * reach.stride - reach.before + reach.span,
                     link.shapes[0].sizes[2])};
}

// From the last call back, since each one needs the lines that the next one reads.
void Chain::add_parts(const Link *links, int64_t band, bool follows) {
    parts_.resize(parts_.size() + length());
    Part *const parts = &*(parts_.end() - length());
    Lines needed = band_at(band), held = follows ? band_at(band - 1) : Lines{};
    for (int64_t at = length() - 1; at >= 0 && needed.count() > 0; --at) {
        const Link &link = links[at];
        const Lines computed{std::max(needed.begin, held.end), needed.end};
        Part &part = parts[at] = part_of(link, at, computed);
        part.carried_bytes = (computed.begin - needed.begin) * line_bytes(link);
        needed = source_of(link, computed);
        held = source_of(link, held);
        for (int slot = 0; slot < PC_RESULT; ++slot)
            if (calls_[at].fed >> slot & 1)
                part.offsets[slot] = -needed.count() * line_bytes(links[at - 1]);
    }
}

Chain::Part Chain::part_of(const Link &link, int64_t call, Lines computed) {
    Part part;
    if (computed.count() == 0) return part;
    const Lines source = source_of(link, computed);
    part.skipped_lines = computed.begin * link.step->reach()->stride - source.begin;
    for (int slot = 0; slot <= PC_RESULT; ++slot)
        part.offsets[slot] = (slot == 0 ? source : computed).begin * stride_bytes(link, slot, 2);
    if (call + 1 < length()) part.offsets[PC_RESULT] = -computed.count() * line_bytes(link);

    const auto is_alike = [&](const Sized &each) {
        return each.call == call && each.source_lines == source.count() &&
               each.result_lines == computed.count() && each.skipped_lines == part.skipped_lines;
    };
    part.nest = std::find_if(nests_.begin(), nests_.end(), is_alike) - nests_.begin();
    if (part.nest < int64_t(nests_.size())) return part;
    nests_.push_back({call, source.count(), computed.count(), part.skipped_lines,
                      nest_of_band(link, source.count(), computed.count())});
    Frame frame;
    frame.nest = &nests_.back().nest;
    frame.skipped_lines = part.skipped_lines;
    workspace_bytes_ =
        std::max(workspace_bytes_, Scratch::aligned(link.step->needs(frame).workspace_bytes));
    return part;
}

void Chain::run(const Frame *frames, char *workspace, Team &team, Task *timed) const {
    char *const own = workspace + team.worker(threads_) * own_bytes();
    if (!team.leads()) timed = nullptr;
    int64_t done = -1;
    team.for_each(images_ * bands_, threads_, [&](int64_t piece, int64_t) {
        const int64_t image = piece / bands_, band = piece % bands_;
        const bool follows = std::exchange(done, piece) == piece - 1;
        const Part *part = &parts_[(2 * band + follows) * length()];
        for (int64_t at = 0; at < length(); ++at, ++part) {
            const double start = timed ? seconds_now() : 0;
            const Call &call = calls_[at];
            char *const end = own + call.buffer_end;
            if (const int64_t bytes = part->carried_bytes)
                std::memmove(end + part->offsets[PC_RESULT] - bytes, end - bytes, bytes);
            if (part->nest < 0) continue;
            Frame frame = frames[at];
            for (int slot = 0; slot <= PC_RESULT; ++slot) {
                char *&data = frame.slots[slot];
                if (call.fed >> slot & 1)
                    data = own + calls_[at - 1].buffer_end;
                else if (slot == PC_RESULT && at + 1 < length())
                    data = end;
                else if (data)
                    data += image * call.image_bytes[slot];
                if (data) data += part->offsets[slot];
            }
            frame.nest = &nests_[part->nest].nest;
            frame.skipped_lines = part->skipped_lines;
            frame.workspace = own + buffer_bytes_;
            frame.threads = 1;
            Team alone;
            call.step->run(frame, alone);
            if (timed) timed[at].seconds += seconds_now() - start;
        }
    });
}

} // namespace primcache
