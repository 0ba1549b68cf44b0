#include "tests/emulator/machine/streams.h"

#include <algorithm>
#include <deque>

#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"

namespace emulator {

struct work {
    std::string name;
    task run;
    moment start;
    footprint touched;
    int64_t position; /* This counts from 0 within the stream. */
};

} // namespace emulator

struct CUstream_st {
    size_t index;
    bool dropped = false;
    emulator::moment end;
    int64_t finished = 0;
    std::deque<emulator::work> waiting;
    std::deque<emulator::work> recent; /* This work has finished, but later work may yet be unordered with it. */
};

namespace emulator {

struct timeline {
    std::deque<CUstream_st> streams;
    moment host;
    cudaError_t sticky = cudaSuccess;
};

static timeline &the() {
    return lasting<timeline>();
}

static int64_t count_at(const moment &when, size_t stream) {
    return stream < when.size() ? when[stream] : 0;
}

static void advance(moment &when, const moment &at_least) {
    when.resize(the().streams.size());
    for (size_t i = 0; i < at_least.size(); i++)
        when[i] = std::max(when[i], at_least[i]);
}

cudaStream_t make_stream() {
    the().streams.push_back({the().streams.size()});
    return &the().streams.back();
}

void drop_stream(cudaStream_t stream) {
    stream->dropped = true;
}

bool is_stream(cudaStream_t stream) {
    for (const CUstream_st &s : the().streams)
        if (&s == stream) return !s.dropped;
    return false;
}

int number_of(cudaStream_t stream) {
    return (int)stream->index + 1;
}

bool has_several_streams() {
    return std::count_if(the().streams.begin(), the().streams.end(),
                         [](const CUstream_st &s) { return !s.dropped || !s.waiting.empty(); }) > 1;
}

moment enqueue(cudaStream_t stream, std::string name, task run) {
    advance(stream->end, the().host);
    stream->waiting.push_back({std::move(name), std::move(run), stream->end, {}, stream->end[stream->index]});
    stream->end[stream->index]++;
    if (chosen().early) run_until(stream->end);
    return stream->end;
}

moment end_of(cudaStream_t stream) {
    return stream->end;
}

moment end_of_all_streams() {
    moment end;
    for (const CUstream_st &s : the().streams)
        advance(end, s.end);
    return end;
}

void order_after(cudaStream_t stream, const moment &when) {
    advance(stream->end, when);
}

bool has_passed(const moment &when) {
    return std::all_of(the().streams.begin(), the().streams.end(),
                       [&](const CUstream_st &s) { return s.finished >= count_at(when, s.index); });
}

static void check_order(CUstream_st &stream, work &latest) {
    for (CUstream_st &other : the().streams)
        for (auto earlier = other.recent.rbegin();
             earlier != other.recent.rend() && earlier->position >= count_at(latest.start, other.index); ++earlier)
            if (const char *byte = latest.touched.conflict(earlier->touched))
                fail("race between streams: %s on stream %d and %s on stream %d both use %p, and nothing orders them",
                     earlier->name.c_str(), number_of(&other), latest.name.c_str(), number_of(&stream), byte);
}

static bool run_first(CUstream_st &stream) {
    work &first = stream.waiting.front();
    if (!the().sticky) {
        set_device_memory_mapped(true);
        if (!first.run(first.touched)) return false;
        check_order(stream, first);
    }
    first.run = nullptr;
    stream.recent.push_back(std::move(first));
    stream.waiting.pop_front();
    stream.finished++;
    return true;
}

/* This returns the stream to advance so that `when` comes nearer, or null if it has passed. */
static CUstream_st *next_needed(const moment &when) {
    CUstream_st *needed = nullptr;
    for (const moment *goal = &when; !has_passed(*goal); goal = &needed->waiting.front().start)
        needed = &*std::find_if(the().streams.begin(), the().streams.end(),
                                [&](const CUstream_st &s) { return s.finished < count_at(*goal, s.index); });
    return needed;
}

bool run_until(const moment &when) {
    CUstream_st *stream = next_needed(when);
    while (stream && run_first(*stream))
        stream = next_needed(when);
    set_device_memory_mapped(false);
    return !stream;
}

void observe(const moment &when) {
    advance(the().host, when);
    for (CUstream_st &s : the().streams) {
        int64_t settled = the().host[s.index];
        for (const CUstream_st &other : the().streams)
            if (!other.waiting.empty()) settled = std::min(settled, count_at(other.waiting.front().start, s.index));
        while (!s.recent.empty() && s.recent.front().position < settled)
            s.recent.pop_front();
    }
}

cudaError_t sticky_error() {
    return the().sticky;
}

void set_sticky_error(cudaError_t error) {
    the().sticky = error;
    forgive_leaks(); /* Nothing can be freed any more. */
}

} // namespace emulator
