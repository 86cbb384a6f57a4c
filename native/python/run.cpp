// A run: calls that are known beforehand, and whose plans follow one another without the GIL.
#include <string>

#include "python/front.hpp"

namespace primcache {
namespace {

struct Link {
    int64_t kind;
    pc_place places[PC_RESULT + 1]; // indices into a run's tensors and offsets
};

using Links = std::vector<Link>;

} // namespace

Ref signature_of_run(PyObject *tensors, PyObject *inputs) {
    const Torch &torch = front.torch;
    if (torch.is_watched()) return Ref::share(Py_None);
    if (torch.is_grad_enabled())
        for (const Ref &input : items_of(inputs))
            if (torch.is_tensor(input) && torch.requires_grad(input)) return Ref::share(Py_None);

    std::string bytes;
    for (const Ref &tensor : items_of(tensors)) {
        View view;
        Words words;
        if (!torch.view(tensor, false, view)) return Ref::share(Py_None);
        words.add_tensor(view);
        if (!words.is_complete()) return Ref::share(Py_None);
        bytes.append(reinterpret_cast<const char *>(words.begin()),
                     reinterpret_cast<const char *>(words.end()));
    }
    return Ref::own(PyBytes_FromStringAndSize(bytes.data(), bytes.size()));
}

Ref link_run(PyObject *calls) {
    Links links;
    for (const Ref &call : items_of(calls)) {
        const std::vector<Ref> parts = items_of(call);
        const std::vector<Ref> places = items_of(parts.at(1));
        Link &link = links.emplace_back(Link{to_integer(parts.at(0)), {}});
        for (int slot = 0; slot <= PC_RESULT; ++slot) {
            const std::vector<int64_t> place = to_integers(places.at(slot));
            link.places[slot] = {static_cast<int32_t>(place.at(0)), place.at(1)};
        }
    }
    return Capsule<Links>::wrap(std::move(links));
}

void perform_run(PyObject *capsule, PyObject *given_known, PyObject *given_offsets,
                 PyObject *tensors, PyObject *repair) {
    const std::vector<Ref> known = items_of(given_known);
    const std::vector<int64_t> offsets = to_integers(given_offsets);
    std::vector<char *> addresses;
    for (const Ref &tensor : items_of(tensors)) addresses.push_back(front.torch.address(tensor));

    const Links &links = Capsule<Links>::unwrap(capsule);
    const int settings = front.settings();
    const bool is_observed = front.has_listeners();
    std::vector<Job> jobs(links.size());
    std::vector<Task> tasks(links.size());
    for (size_t at = 0; at < links.size(); ++at) {
        Job &job = jobs[at];
        job.known = Capsule<SharedKnown>::unwrap(known.at(links[at].kind));
        for (int slot = 0; slot <= PC_RESULT; ++slot)
            if (const pc_place &place = links[at].places[slot]; place.slot != PC_ABSENT)
                tasks[at].slots[slot] = addresses.at(place.slot) + offsets.at(place.offset);
        if (job.known->loops) tasks[at].nest = &job.known->loops->to_new_result;
        const double start = is_observed ? seconds_now() : 0;
        job.resolve(false, settings, [&] { return job.known->binding; });
        tasks[at].plan = job.plan.get();
        if (is_observed) tasks[at].seconds = seconds_now() - start;
    }

    Task *next = tasks.data(), *const end = next + jobs.size();
    for (; perform_tasks(next, end, is_observed) != PC_OK; ++next)
        invoke(repair, from_integer(next - tasks.data()));
    if (is_observed)
        for (size_t at = 0; at < jobs.size(); ++at)
            jobs[at].publish(jobs[at].known->binding, tasks[at].seconds);
}

} // namespace primcache
