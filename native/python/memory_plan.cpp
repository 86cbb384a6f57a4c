// Decides where the results of a program's calls lie, at one set of sizes.
#include "python/program.hpp"
#include "runtime/arena.hpp"

namespace primcache {
namespace {

// The first and the last call that touch a home's memory.
struct Life {
    int64_t first = -1, last = -1;
    bool is_outside = false; // of the arena
};

template <typename Body> void for_each_home(const Shaped &shaped, size_t at, Body body) {
    const Shaped::Call &call = shaped.calls[at];
    for (const int64_t operand : call.value->operands)
        if (operand >= 0 && shaped.tensors[operand].home >= 0) body(shaped.tensors[operand].home);
    body(call.result.home);
}

bool lie_alike(const Layout &one, const Layout &other) {
    if (one.rank != other.rank || one.offset != other.offset) return false;
    for (int dim = 0; dim < one.rank; ++dim)
        if (one.sizes[dim] != other.sizes[dim] ||
            (one.sizes[dim] != 1 && one.strides[dim] != other.strides[dim]))
            return false;
    return true;
}

Link link_of(const Shaped &shaped, const std::vector<Life> &lives, size_t at) {
    const Shaped::Call &call = shaped.calls[at];
    Link link;
    if (call.is_by_torch || !call.known->loops) return link;
    link.step = only_step(call.known->identity.sizeless_plan.get());
    link.reads_shapes = call.known->loops->reads_shapes;
    shaped.list_operands(*call.value, link.shapes);
    link.shapes[PC_RESULT] = call.result.layout.shape();
    link.itemsizes[PC_RESULT] = call.result.itemsize;
    bool is_taken_whole = true;
    for (size_t slot = 0; slot < call.value->operands.size(); ++slot) {
        if (!link.shapes[slot].is_tensor()) continue;
        const Shaped::Tensor &operand = shaped.tensors[call.value->operands[slot]];
        link.itemsizes[slot] = operand.itemsize;
        const Life &life = lives[operand.home];
        if (life.is_outside || life.first + 1 != life.last || life.last != int64_t(at)) continue;
        const Shaped::Call &before = shaped.calls[at - 1];
        link.fed |= 1u << slot;
        is_taken_whole &= before.value->step.destination < 0 &&
                          before.result.home == operand.home &&
                          lie_alike(before.result.layout, operand.layout);
    }
    if (!is_taken_whole) link.fed = 0;
    return link;
}

// The results inside a chain keep their places, for a call on misaligned memory that breaks it.
void find_chains(Shaped &shaped, std::vector<Life> &lives, int threads) {
    std::vector<Link> links;
    links.reserve(shaped.calls.size());
    for (size_t at = 0; at < shaped.calls.size(); ++at) links.push_back(link_of(shaped, lives, at));
    for (int64_t first = 0; first < int64_t(links.size()); ++first) {
        auto chain = Chain::longest(&links[first], links.data() + links.size(), threads);
        if (!chain) continue;
        const int64_t last = first + chain->length() - 1;
        shaped.calls[first].chain = std::make_unique<Chain>(std::move(*chain));
        for (int64_t at = first; at <= last; ++at)
            for_each_home(shaped, at, [&](int64_t home) {
                if (Life &life = lives[home]; life.first < first)
                    life.last = std::max(life.last, last);
            });
        Life &result = lives[shaped.calls[last].result.home];
        result.first = std::min(result.first, first);
        first = last;
    }
}

} // namespace

bool plan_memory(const Program &program, int threads, Shaped &shaped) {
    std::vector<Life> lives(shaped.tensors.size());
    for (size_t at = 0; at < shaped.calls.size(); ++at)
        for_each_home(shaped, at, [&](int64_t home) {
            if (lives[home].first < 0) lives[home].first = at;
            lives[home].last = at;
        });
    for (int64_t input = 0; input < program.input_count; ++input) lives[input].is_outside = true;
    for (const int64_t output : program.outputs) {
        const Shaped::Tensor &tensor = shaped.tensors.at(output);
        if (std::exchange(lives.at(tensor.home).is_outside, true)) return false;
        shaped.output_forms.push_back(form_of(tensor));
    }
    find_chains(shaped, lives, threads);

    Indices homes;
    for (size_t home = 0; home < lives.size(); ++home)
        if (!lives[home].is_outside && lives[home].first >= 0) homes.push_back(home);
    std::stable_sort(homes.begin(), homes.end(), [&](int64_t one, int64_t other) {
        return lives[one].first < lives[other].first;
    });
    ArenaPlan arena;
    shaped.arena_offsets.assign(lives.size(), -1);
    for (const int64_t home : homes) {
        const Shaped::Tensor &tensor = shaped.tensors[home];
        const int64_t bytes = std::max<int64_t>(tensor.layout.elements(), 1) * tensor.itemsize;
        shaped.arena_offsets[home] = arena.place(bytes, lives[home].first, lives[home].last);
    }
    shaped.arena_bytes = arena.bytes();
    return true;
}

} // namespace primcache
