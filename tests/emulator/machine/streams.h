/* Streams are queues of work with an order between them. Work runs only when something needs it, unless the streams are
 * early. Two pieces that touch the same byte, with neither ordered before the other, are a fault under either
 * schedule.
 *
 * A pinned copy reads or writes the host only when it runs, and a first query says "not ready". A collective that
 * another rank waits for also runs once the host has stopped making calls. Recording an event again does not change
 * earlier waits for it (cuda_runtime_api.h). The default stream is refused. */
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/emulator/machine/footprint.h"

namespace emulator {

/* A moment is a vector clock: for each stream, it counts the pieces of work that come before it. */
using moment = std::vector<int64_t>;

/* A task notes what it touched. It returns false if it cannot finish yet, and is then tried again when next needed. */
using task = std::function<bool(footprint &)>;

cudaStream_t make_stream();
void drop_stream(cudaStream_t stream); /* The stream's queued work still runs. */
bool is_stream(cudaStream_t stream);
int number_of(cudaStream_t stream); /* Streams are numbered from 1. */
bool has_several_streams();

/* This returns the moment at which the work has finished. */
moment enqueue(cudaStream_t stream, std::string name, task run);
moment end_of(cudaStream_t stream);
moment end_of_all_streams();
void order_after(cudaStream_t stream, const moment &when);

bool has_passed(const moment &when);
/* This runs the work before `when` and no other, and returns false if some of it cannot finish. */
bool run_until(const moment &when);
/* The host has seen `when` pass, so all that it issues from now on comes later. */
void observe(const moment &when);

/* After a sticky error no work runs, and every call gives the error. */
cudaError_t sticky_error();
void set_sticky_error(cudaError_t error);

} // namespace emulator
