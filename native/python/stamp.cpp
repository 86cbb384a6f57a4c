#include "python/stamp.hpp"

#include <algorithm>
#include <random>
#include <string>

#include "python/front.hpp"

namespace primcache {
namespace {

// A write to a share p of the elements misses them all with odds of (1 - p)^64 at the most.
constexpr int64_t sample_count = 64;
// Up to this many elements, reading them all costs about as much as the samples would.
constexpr int64_t few_elements = 256;

int64_t element_count(const Shape &shape) {
    int64_t count = 1;
    for (int dim = 0; dim < shape.rank; ++dim) count *= shape.sizes[dim];
    return count;
}

// In bytes, of the element that comes at `index` in row-major order.
int64_t offset_of(const View &view, int64_t index) {
    int64_t offset = 0;
    for (int dim = view.shape.rank - 1; dim >= 0; --dim) {
        offset += index % view.shape.sizes[dim] * view.shape.strides[dim];
        index /= view.shape.sizes[dim];
    }
    return offset * view.element_bytes();
}

// One element from each of as many equal stretches, so that they spread over all the rows. Its
// place there is drawn, since any regular spacing has a pattern of columns that it never meets.
int64_t draw_index(int64_t stretch, int64_t count) {
    static std::mt19937_64 generator;
    return (stretch * count + static_cast<int64_t>(generator() % count)) / sample_count;
}

// The bits of some or all of a tensor's elements.
class Excerpt {
  public:
    Excerpt() = default;

    Excerpt(const View &view, bool is_whole) : width_(view.element_bytes()) {
        const int64_t count = element_count(view.shape);
        is_whole |= count <= few_elements;
        bool is_one_piece = is_whole && count > 0;
        for (int64_t at = 0; at < (is_whole ? count : sample_count); ++at) {
            offsets_.push_back(offset_of(view, is_whole ? at : draw_index(at, count)));
            bytes_.append(view.data + offsets_.back(), width_);
            is_one_piece &= offsets_.back() == at * width_;
        }
        if (!is_one_piece) return;
        offsets_ = std::vector<int64_t>{0};
        width_ *= count;
    }

    // `data` is that of a tensor with the same dtype, sizes and strides.
    bool matches(const char *data) const {
        // A plain weight is in no cache, as kernels read the packed one: wait for all at once.
        for (const int64_t offset : offsets_) __builtin_prefetch(data + offset);
        const char *expected = bytes_.data();
        for (const int64_t offset : offsets_) {
            if (std::memcmp(data + offset, expected, width_)) return false;
            expected += width_;
        }
        return true;
    }

  private:
    std::vector<int64_t> offsets_;
    int64_t width_ = 0; // of the piece at each offset
    std::string bytes_;
};

// One tensor's part of a stamp. Both are empty for a parameter that is None.
struct Mark {
    std::vector<int64_t> form;
    Excerpt values;
};

using Stamp = std::vector<Mark>;

// Spells all that torch itself knows of a change to a tensor. False if it can't be followed.
bool read_form(PyObject *tensor, bool is_parameter, View &view, Words &form) {
    const Torch &torch = front.torch;
    if (is_parameter && tensor == Py_None) return true;
    if (is_parameter) {
        // Any other tensor is likely to be new on each call, and not worth packing.
        if (!torch.is_parameter(tensor)) return false;
        const std::optional<int64_t> version = torch.version(tensor);
        if (!version) return false;
        form.add_identity(tensor);
        form.add(*version);
    }
    if (!torch.view(tensor, false, view)) return false;
    if (is_parameter) form.add_identity(view.data);
    form.add_tensor(view);
    return form.is_complete();
}

// Shows `visit` each tensor's view and form, for as long as it returns true.
template <typename Visit> bool visit_all(PyObject *parameters, PyObject *statistics, Visit visit) {
    const auto visit_each = [&](PyObject *tensors, bool are_parameters) {
        const Ref tuple = Ref::own(PySequence_Tuple(tensors));
        for (Py_ssize_t at = 0, count = PyTuple_Size(tuple); at < count; ++at) {
            View view;
            Words form;
            if (!read_form(PyTuple_GetItem(tuple, at), are_parameters, view, form)) return false;
            if (!visit(view, form, are_parameters)) return false;
        }
        return true;
    };
    return visit_each(parameters, true) && visit_each(statistics, false);
}

} // namespace

Ref take_stamp(PyObject *parameters, PyObject *statistics) {
    Stamp stamp;
    const auto mark = [&](const View &view, const Words &form, bool is_parameter) {
        stamp.push_back({{form.begin(), form.end()},
                         view.shape.is_tensor() ? Excerpt(view, !is_parameter) : Excerpt()});
        return true;
    };
    if (!visit_all(parameters, statistics, mark)) return Ref::share(Py_None);
    return Capsule<Stamp>::wrap(std::move(stamp));
}

Ref matches_stamp(PyObject *capsule, PyObject *parameters, PyObject *statistics) {
    const Stamp &stamp = Capsule<Stamp>::unwrap(capsule);
    auto next = stamp.begin();
    const auto matches = [&](const View &view, const Words &form, bool) {
        if (next == stamp.end()) return false;
        const Mark &mark = *next++;
        return std::equal(form.begin(), form.end(), mark.form.begin(), mark.form.end()) &&
               mark.values.matches(view.data);
    };
    return Ref::share(from_bool(visit_all(parameters, statistics, matches) && next == stamp.end()));
}

} // namespace primcache
