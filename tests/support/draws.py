"""The programs' random draws (kernels/random.h, common/model/core/sparse_mask.h), in numpy."""

import ctypes

import numpy as np

INITIAL_WEIGHTS, DROPOUT, SUPPORT, BASIS, NEW_FACTOR, PRUNING = range(3, 9)

XXHASH = ctypes.CDLL("libxxhash.so.0")
XXHASH.XXH3_64bits.restype = ctypes.c_uint64
XXHASH.XXH3_64bits.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
XXHASH.XXH3_64bits_withSeed.restype = ctypes.c_uint64
XXHASH.XXH3_64bits_withSeed.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]


def mix(x):
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def bits(key, counter):
    """Draw number `counter` of the stream `key`; `counter` may be an array."""
    with np.errstate(over="ignore"):
        return mix(mix(np.uint64(key)) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))


def named_key(seed, purpose, name):
    text = name.encode()
    return bits(bits(seed, purpose), XXHASH.XXH3_64bits(text, len(text)))


def uniform(key, shape, low=0.0, high=1.0):
    """In fp64, where a draw of [0, 1) is exact."""
    unit = (bits(key, np.arange(np.prod(shape))) >> np.uint64(40)) * 2.0**-24
    return (low + (high - low) * unit).reshape(shape)


def normal(key, shape, std=1.0):
    """In fp32. Sines and logarithms may differ from the programs' in the last place."""
    count = np.prod(shape)
    pairs = bits(key, np.arange((count + 1) // 2))
    radius = np.sqrt(-2 * np.log(((pairs >> np.uint64(40)) + np.uint64(1)) * 2.0**-24))
    angle = ((pairs & np.uint64(0xFFFFFF)).astype(np.float32) * np.float32(2 * np.pi * 2.0**-24)).astype(np.float64)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return (std * points.ravel()[:count]).astype(np.float32).reshape(shape)


def support_of_size(key, size, count):
    """Exactly `count` of `size` places, in rising order."""
    places = []
    for place, draw in enumerate(uniform(key, size).tolist()):
        if draw * (size - place) < count - len(places):
            places.append(place)
    return np.array(places, np.int32)


def support_of_density(key, size, density):
    """The programs keep the first places, up to a capacity, and fill up with -1."""
    return np.flatnonzero(uniform(key, size) < density).astype(np.int32)


def dropout_factors(key, rate, places, indices):
    """0 or the gain, with a row for each place and the shape of `indices` in each row."""
    rate = float(np.float32(rate))
    row_keys = bits(key, np.asarray(places)).reshape(-1, *[1] * np.ndim(indices))
    x = row_keys.astype(np.uint32) + np.asarray(indices, np.uint32) * np.uint32(0x9E3779B9)
    x = ((x ^ (x >> 16)) * np.uint32(0x7FEB352D)) ^ (row_keys >> np.uint64(32)).astype(np.uint32)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return ((x ^ (x >> 16)) >= int(rate * 2**32)) / (1 - rate)


def attention_draws(heads, keys):
    """The indices of one query's softmax weights, [heads, keys]."""
    return np.arange(heads)[:, None] << 20 | np.arange(keys)
