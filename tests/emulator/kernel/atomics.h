/* The race check does not see these atomics on integers. Those on floats are left out, since their sums have no fixed
 * order. */
#pragma once

#include <type_traits>

template <class T> __attribute__((no_sanitize_address, noinline)) static T atomicExch(T *address, T value) {
    static_assert(std::is_integral_v<T>);
    T old = *address;
    *address = value;
    return old;
}

template <class T> __attribute__((no_sanitize_address, noinline)) static T atomicAdd(T *address, T value) {
    return atomicExch(address, (T)(*address + value));
}
