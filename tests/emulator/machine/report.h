/* These functions report faults, refusals and leaks, and write the trace. */
#pragma once

#include <string>

#define EMULATOR_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

namespace emulator {

/* State outlives the destructors of static objects: a thread or an exit handler may still be using it. */
template <class T> T &lasting() {
    static T *object = new T();
    return *object;
}

std::string format(const char *pattern, ...) EMULATOR_PRINTF(1);

void say(const std::string &line);

/* This prints a line and exits with status 70. It is for what is undefined or would hang on a GPU. */
[[noreturn]] void fail(const char *pattern, ...) EMULATOR_PRINTF(1);

/* This prints the reason and returns the code. It is for misuse that NVIDIA's library answers with an error code. */
template <class Code> Code refuse(Code code, const std::string &reason) {
    say(reason);
    return code;
}

/* Whatever is still held when the process exits with status 0 is a leak. */
void count_held(const char *what, int change);
void forgive_leaks();

/* This appends {"event": EVENT, fields} to the trace, if there is one. */
void trace(const char *event, const char *fields, ...) EMULATOR_PRINTF(2);

} // namespace emulator
