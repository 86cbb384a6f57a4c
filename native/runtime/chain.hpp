// Neighbouring calls on large images, which run a band of lines at a time.
//
// A thread takes a band through all the calls, so what one hands to the next stays in that
// thread's cache, and is never stored whole. That serves the wide middle of an inverted residual,
// and a gate or an activation before a convolution. Each result has the bits that it has alone.
#pragma once

#include <optional>
#include <vector>

#include "runtime/plan.hpp"
#include "runtime/step.hpp"

namespace primcache {

// A call that may be part of a chain. A line is an index of dimension 2.
struct Link {
    const Step *step = nullptr; // null unless its plan has just one
    bool reads_shapes = false;
    Shape shapes[PC_RESULT + 1];
    int64_t itemsizes[PC_RESULT + 1] = {};
    // A bit for each slot that holds the result of the call before, if no other call reads that.
    unsigned fed = 0;
};

class Chain {
  public:
    static constexpr int most_calls = 8;

    // The longest that starts with `first`, if any pays. The links' steps must outlive it.
    static std::optional<Chain> longest(const Link *first, const Link *end, int threads);

    int64_t length() const { return calls_.size(); }
    Needs needs() const { return {threads_, threads_ * own_bytes()}; }

    // Takes a frame for each call. The last result overlaps no operand of any. The team's leader
    // adds its time in each call to that call's task, unless `timed` is null.
    void run(const Frame *frames, char *workspace, Team &team, Task *timed) const;

  private:
    struct Lines {
        int64_t begin = 0, end = 0;

        int64_t count() const { return end - begin; }
    };

    struct Call {
        const Step *step;
        unsigned fed;
        int64_t image_bytes[PC_RESULT + 1]; // from one image to the next
        // The lines of its result that a thread holds end here, in that thread's memory.
        int64_t buffer_end;
    };

    // What one call does for one band.
    struct Part {
        int64_t nest = -1; // or none, if it has no line to compute
        int64_t skipped_lines = 0;
        int64_t offsets[PC_RESULT + 1] = {}; // in an image, or from the end of a buffer
        int64_t carried_bytes = 0;           // of the band before, which are needed again
    };

    Chain(const Link *links, int64_t length, int64_t band_lines, int threads);

    void add_parts(const Link *links, int64_t band, bool follows);
    Part part_of(const Link &link, int64_t call, Lines computed);
    Lines band_at(int64_t band) const {
        return {lines_ * band / bands_, lines_ * (band + 1) / bands_};
    }
    int64_t own_bytes() const { return buffer_bytes_ + workspace_bytes_; }

    static Lines source_of(const Link &link, Lines result);

    int threads_;
    int64_t images_, lines_, bands_;
    int64_t buffer_bytes_ = 0, workspace_bytes_ = 0;
    std::vector<Call> calls_;
    // By band, then by whether the same thread has just done the band before, then by call.
    std::vector<Part> parts_;

    // Most bands are alike.
    struct Sized {
        int64_t call, source_lines, result_lines, skipped_lines;
        Nest nest;
    };
    std::vector<Sized> nests_;
};

} // namespace primcache
