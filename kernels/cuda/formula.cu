/* One launch runs any number of formulas. A block copies its formula into shared memory, and every thread interprets
 * the same instructions, on eight elements of its own at a time. The formula's registers are in shared memory too,
 * where they can be indexed and where all loads can land together. */
#include "kernels/cuda/jobs.cuh"

constexpr int THREADS = 128;
constexpr int FLOATS = 4; /* This many make 16 bytes. */
constexpr int PACKS = 2;  /* Each thread takes this many at a time. */

/* This bound allows 64 registers. Left to itself, ptxas aims at 48 for sm_100, and spills. The emulator ignores it. */
[[maybe_unused]] constexpr int RESIDENT_BLOCKS = 8;

constexpr int TILE_PACKS = PACKS * THREADS;

/* A block takes several tiles, to pay for finding and copying its formula, where that leaves enough blocks. */
constexpr int MOST_TILES = 8, BLOCKS_A_MULTIPROCESSOR = 32;

using floats = pack<float, FLOATS>;

/* Most formulas fill only a little of an lm_formula's four arrays. The used parts are the table's payload, one after
 * another from `first_word`, so that a layer's formulas fit in a kernel's arguments. */
struct formula_job {
    int64_t first_block;
    pack_grid shape;
    int first_word, instruction_count;
    uint8_t tensor_words, rounding_words, constant_words, instruction_words;
};

struct alignas(16) shared_formula {
    formula_job job;
    lm_formula formula;
};

/* A warp's packs lie side by side, so that there are no bank conflicts. */
static __device__ __forceinline__ float4 *register_at(int index, int p) {
    auto *registers = reinterpret_cast<float4 *>(static_cast<shared_formula *>(dynamic_shared()) + 1);
    return registers + ((index * PACKS + p) * THREADS + threadIdx.x);
}

static __device__ __forceinline__ floats read(int index, int p) {
    float4 x = *register_at(index, p);
    return {{x.x, x.y, x.z, x.w}};
}

template <class T> static __device__ __forceinline__ void write(int index, int p, const pack<T, FLOATS> &x) {
    *register_at(index, p) = {x[0], x[1], x[2], x[3]};
}

template <class T> static __device__ __forceinline__ T *address(const lm_tensor &t, pack_coords at) {
    return matrix<T>{static_cast<T *>(t.data), t.stride}[t.rows == 1 ? 0 : at.row] + (t.cols == 1 ? 0 : at.col);
}

template <class T> static __device__ __forceinline__ bool is_copied(const lm_tensor &t, pack_coords at) {
    return t.cols != 1 && is_whole<T, FLOATS>(address<T>(t, at), at.left);
}

template <class T>
static __device__ __forceinline__ void start_load(int index, int p, const lm_tensor &t, pack_coords at) {
    if (is_copied<T>(t, at)) copy_async<FLOATS * sizeof(T)>(register_at(index, p), address<T>(t, at), true);
}

/* This widens what was copied asynchronously, and loads what could not be. */
template <class T>
static __device__ __forceinline__ void finish_load(int index, int p, const lm_tensor &t, pack_coords at) {
    const T *from = address<T>(t, at);
    if (t.cols == 1 && at.left > 0)
        write(index, p, pack<T, FLOATS>{{*from, *from, *from, *from}});
    else if (!is_copied<T>(t, at))
        write(index, p, load<FLOATS>(from, at.left));
    else if (sizeof(T) != sizeof(float))
        write(index, p, load<FLOATS>(reinterpret_cast<const T *>(register_at(index, p)), FLOATS));
}

struct own_values {
    floats packs[PACKS];

    /* This sets x = value(x, y) for each element. */
    template <class Value> __device__ __forceinline__ void apply(const own_values &other, Value value) {
#pragma unroll
        for (int p = 0; p < PACKS; p++)
#pragma unroll
            for (int k = 0; k < FLOATS; k++)
                packs[p].set(k, value(packs[p][k], other.packs[p][k]));
    }
};

static __device__ __forceinline__ own_values input(const lm_formula &f, int index) {
    if (index < LM_FORMULA_REGISTERS) return {{read(index, 0), read(index, 1)}};
    float x = f.constants[index - LM_FORMULA_REGISTERS];
    return {{{{x, x, x, x}}, {{x, x, x, x}}}};
}

static __device__ __forceinline__ own_values result_of(const lm_formula &f, const lm_instruction &i) {
    own_values a = input(f, i.inputs[0]);
    if (i.operation < LM_OP_ADD) {
        switch (i.operation) {
        case LM_OP_SQRT: a.apply(a, [](float x, float) { return sqrtf(x); }); break;
        case LM_OP_ABS: a.apply(a, [](float x, float) { return fabsf(x); }); break;
        case LM_OP_SIGN: a.apply(a, [](float x, float) { return (float)(x > 0) - (float)(x < 0); }); break;
        case LM_OP_EXP: a.apply(a, [](float x, float) { return expf(x); }); break;
        case LM_OP_LOG: a.apply(a, [](float x, float) { return logf(x); }); break;
        default: a.apply(a, [](float x, float) { return tanhf(x); });
        }
        return a;
    }
    own_values b = input(f, i.inputs[1]);
    switch (i.operation) {
    case LM_OP_ADD: a.apply(b, [](float x, float y) { return x + y; }); break;
    case LM_OP_SUBTRACT: a.apply(b, [](float x, float y) { return x - y; }); break;
    case LM_OP_MULTIPLY: a.apply(b, [](float x, float y) { return x * y; }); break;
    case LM_OP_DIVIDE: a.apply(b, [](float x, float y) { return x / y; }); break;
    case LM_OP_POW: a.apply(b, [](float x, float y) { return powf(x, y); }); break;
    case LM_OP_MIN: a.apply(b, [](float x, float y) { return fminf(x, y); }); break;
    case LM_OP_MAX: a.apply(b, [](float x, float y) { return fmaxf(x, y); }); break;
    case LM_OP_LESS: a.apply(b, [](float x, float y) { return (float)(x < y); }); break;
    case LM_OP_LESS_OR_EQUAL: a.apply(b, [](float x, float y) { return (float)(x <= y); }); break;
    case LM_OP_EQUAL: a.apply(b, [](float x, float y) { return (float)(x == y); }); break;
    default: own_values c = input(f, i.inputs[2]);
#pragma unroll
        for (int p = 0; p < PACKS; p++)
#pragma unroll
            for (int k = 0; k < FLOATS; k++)
                a.packs[p].set(k, a.packs[p][k] != 0 ? b.packs[p][k] : c.packs[p][k]);
    }
    return a;
}

/* `first` is this thread's first pack of the tile. */
static __device__ __forceinline__ void run_tile(const lm_formula &f, const pack_grid &shape, int64_t first) {
    const pack_coords coords[PACKS] = {shape.coords(first),
                                       first + THREADS < shape.count() ? shape.coords(first + THREADS) : pack_coords{}};
    /* This calls body(T(), p, tensor) for each pack. */
    auto for_packs_of = [&](const lm_tensor &t, auto body) {
        with_type(t.dtype, [&](auto zero) {
#pragma unroll
            for (int p = 0; p < PACKS; p++)
                body(zero, p, t);
        });
    };
    int next = 0;
    for (; f.instructions[next].operation == LM_OP_LOAD; next++)
        for_packs_of(f.tensors[f.instructions[next].tensor], [&](auto zero, int p, const lm_tensor &t) {
            start_load<decltype(zero)>(f.instructions[next].result, p, t, coords[p]);
        });
    commit_copies();
    wait_for_copies<0>();
    for (int i = 0; i < next; i++)
        for_packs_of(f.tensors[f.instructions[i].tensor], [&](auto zero, int p, const lm_tensor &t) {
            finish_load<decltype(zero)>(f.instructions[i].result, p, t, coords[p]);
        });
    for (; f.instructions[next].operation != LM_OP_STORE; next++) {
        own_values result = result_of(f, f.instructions[next]);
#pragma unroll
        for (int p = 0; p < PACKS; p++)
            write(f.instructions[next].result, p, result.packs[p]);
    }
    for (; next < f.instruction_count; next++) {
        own_values result = input(f, f.instructions[next].inputs[0]);
        const lm_rounding &rounding = f.roundings[f.instructions[next].tensor];
        for_packs_of(f.tensors[f.instructions[next].tensor], [&](auto zero, int p, const lm_tensor &t) {
            using T = decltype(zero);
            pack_coords at = coords[p];
            if (dtype_of<T> == LM_BF16 && rounding.stochastic)
                store(address<uint16_t>(t, at), stochastic_round(result.packs[p], rounding, at.row * t.cols + at.col),
                      at.left);
            else
                store(address<T>(t, at), converted<T>(result.packs[p]), at.left);
        });
    }
}

static __device__ __forceinline__ void unpack(shared_formula *to, const formula_job &job, const uint64_t *payload) {
    const uint64_t *tensors = payload + job.first_word, *roundings = tensors + job.tensor_words;
    const uint64_t *constants = roundings + job.rounding_words, *instructions = constants + job.constant_words;
    copy_words(to->formula.tensors, tensors, job.tensor_words);
    copy_words(to->formula.roundings, roundings, job.rounding_words);
    copy_words(to->formula.constants, constants, job.constant_words);
    copy_words(to->formula.instructions, instructions, job.instruction_words);
    if (threadIdx.x == 0) to->formula.instruction_count = job.instruction_count;
    copy_to_shared(&to->job, job);
}

static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    formula_kernel(const __grid_constant__ job_table<formula_job> table, int tiles) {
    auto *own = static_cast<shared_formula *>(dynamic_shared());
    unpack(own, table.job_of(blockIdx.x), table.payload());
    int64_t first = (blockIdx.x - own->job.first_block) * tiles * TILE_PACKS + threadIdx.x;
    for (int tile = 0; tile < tiles && first < own->job.shape.count(); tile++, first += TILE_PACKS)
        run_tile(own->formula, own->job.shape, first);
}

template <class T, size_t N> static uint8_t words_of(const T (&)[N], int used) {
    static_assert(N * sizeof(T) % sizeof(uint64_t) == 0 && N * sizeof(T) <= UINT8_MAX * sizeof(uint64_t));
    return (uint8_t)lm_ceil_div(used * (int64_t)sizeof(T), sizeof(uint64_t));
}

static void pack_formula(job_list<formula_job> &list, formula_job &job, const lm_formula &f) {
    static_assert(offsetof(lm_formula, constants) % 8 == 0 && offsetof(lm_formula, instructions) % 8 == 0);
    int tensors = 0;
    for (const lm_instruction *i = f.instructions; i < f.instructions + f.instruction_count; i++)
        if (i->operation <= LM_OP_STORE) tensors = (int)lm_max(tensors, i->tensor + 1);
    job.instruction_count = f.instruction_count;
    job.tensor_words = words_of(f.tensors, tensors);
    job.rounding_words = words_of(f.roundings, tensors);
    job.constant_words = words_of(f.constants, f.constant_count);
    job.instruction_words = words_of(f.instructions, f.instruction_count);
    job.first_word = list.add_payload(f.tensors, job.tensor_words);
    list.add_payload(f.roundings, job.rounding_words);
    list.add_payload(f.constants, job.constant_words);
    list.add_payload(f.instructions, job.instruction_words);
}

static pack_grid shape_of(const lm_formula &f) {
    return pack_grid({nullptr, LM_F32, f.rows, f.cols, f.cols}, FLOATS);
}

static void compute(lm_device *device, const lm_formula *formulas, int64_t count) {
    /* One launch takes at most this many formulas. */
    constexpr int64_t MOST_FORMULAS = LM_CUDA_JOB_BYTES / sizeof(shared_formula);
    int64_t elements = 0, registers = 0;
    for (const lm_formula *f = formulas; f < formulas + count; f++) {
        elements += f->rows * f->cols;
        registers = lm_max(registers, f->register_count);
    }
    int64_t enough_blocks = (int64_t)lm_cuda_of(device)->multiprocessors * BLOCKS_A_MULTIPROCESSOR;
    int tiles = (int)lm_max(1, lm_min(MOST_TILES, elements / FLOATS / TILE_PACKS / enough_blocks));
    int shared_bytes = (int)(sizeof(shared_formula) + registers * TILE_PACKS * sizeof(floats));
    job_list<formula_job> list(device);
    for (int64_t done = 0; done < count && !device->failure; done += MOST_FORMULAS) {
        int64_t taken = lm_min(MOST_FORMULAS, count - done);
        for (int64_t i = 0; i < taken; i++) {
            pack_grid shape = shape_of(formulas[done + i]);
            list.add(lm_ceil_div(shape.count(), (int64_t)tiles * TILE_PACKS)).shape = shape;
        }
        for (int64_t i = 0; i < taken; i++)
            pack_formula(list, list[i], formulas[done + i]);
        job_table<formula_job> table = list.take_table();
        launch(device, "compute", formula_kernel, {grid_size(table.blocks), THREADS, shared_bytes}, table, tiles);
    }
}

void lm_cuda_install_formula(lm_device *device) {
    device->compute = compute;
}
