/* Element-wise arithmetic, written as text and run on any device in one pass over memory:
 *
 *     LM_COMPUTE(device, "m = beta * m + (1 - beta) * g;  w = w - lr * sign(m)", w, m, g, beta, lr);
 *
 * The names are those of the C variables that follow: tensors of a float type, or numbers. Any other name that is
 * assigned is a temporary, and must be read. Every assigned tensor has the same shape. One that is only read may also
 * have one row, one column or one element, and is then repeated. Tensors are read before any is written, and an absent
 * one is not written. One that is assigned may be the very same view as one that is read, but may not overlap it
 * otherwise.
 *
 * There are + - * /, the comparisons < <= > >= == (1 or 0), c ? a : b, and sqrt, abs, sign, tanh, min and max. If an
 * argument of min or max is NaN, the result is unspecified. What involves numbers alone is worked out beforehand, in
 * fp64; the rest is in fp32. A mistake in the text is a bug in the program, which it ends with a message. */
#pragma once

#include "kernels/tensor.h"

enum { LM_FORMULA_TENSORS = 10, LM_FORMULA_CONSTANTS = 24, LM_FORMULA_REGISTERS = 20, LM_FORMULA_INSTRUCTIONS = 64 };

typedef enum {
    LM_OP_LOAD,  /* result = tensors[tensor]; these come first */
    LM_OP_STORE, /* tensors[tensor] = a; these come last */
    LM_OP_SQRT,
    LM_OP_ABS,
    LM_OP_SIGN,
    LM_OP_TANH,
    LM_OP_ADD,
    LM_OP_SUBTRACT,
    LM_OP_MULTIPLY,
    LM_OP_DIVIDE,
    LM_OP_MIN,
    LM_OP_MAX,
    LM_OP_LESS,
    LM_OP_LESS_OR_EQUAL,
    LM_OP_EQUAL,
    LM_OP_SELECT, /* a != 0 ? b : c */
} lm_operation;

/* An input below LM_FORMULA_REGISTERS is a register, and from there on a constant. The result may be an input too. */
typedef struct {
    uint8_t operation, result, inputs[3], tensor;
} lm_instruction;

/* What a back end runs for each element. Tensors without gaps between their rows are given as one long row. */
typedef struct {
    int64_t rows, cols;
    lm_tensor tensors[LM_FORMULA_TENSORS]; /* with any alignment */
    float constants[LM_FORMULA_CONSTANTS];
    lm_instruction instructions[LM_FORMULA_INSTRUCTIONS];
    int instruction_count, register_count, constant_count;
} lm_formula;

static inline int lm_operation_inputs(lm_operation operation) {
    return operation == LM_OP_LOAD ? 0 : operation < LM_OP_ADD ? 1 : operation < LM_OP_SELECT ? 2 : 3;
}

/* The value of any operation but a load or a store. */
double lm_operation_value(lm_operation operation, const double inputs[3]);

typedef struct {
    const char *name; /* NULL ends a list */
    bool is_tensor;
    lm_tensor tensor;
    double number;
} lm_operand;

/* Gives NULL, or what is wrong with the text, in a line that lasts until this thread's next call. */
const char *lm_formula_compile(lm_formula *formula, const char *text, const lm_operand *operands);

struct lm_device;
void lm_compute(struct lm_device *device, const char *text, const lm_operand *operands);

#ifndef __cplusplus
static inline lm_operand lm_tensor_operand(const char *name, lm_tensor tensor) {
    return (lm_operand){.name = name, .is_tensor = true, .tensor = tensor};
}

static inline lm_operand lm_number_operand(const char *name, double number) {
    return (lm_operand){.name = name, .number = number};
}

/* clang-format off */
#define LM_OPERANDS_1(x) _Generic((x), lm_tensor: lm_tensor_operand, default: lm_number_operand)(#x, x)
#define LM_OPERANDS_2(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_1(__VA_ARGS__)
#define LM_OPERANDS_3(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_2(__VA_ARGS__)
#define LM_OPERANDS_4(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_3(__VA_ARGS__)
#define LM_OPERANDS_5(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_4(__VA_ARGS__)
#define LM_OPERANDS_6(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_5(__VA_ARGS__)
#define LM_OPERANDS_7(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_6(__VA_ARGS__)
#define LM_OPERANDS_8(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_7(__VA_ARGS__)
#define LM_OPERANDS_9(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_8(__VA_ARGS__)
#define LM_OPERANDS_10(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_9(__VA_ARGS__)
#define LM_OPERANDS_11(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_10(__VA_ARGS__)
#define LM_OPERANDS_12(x, ...) LM_OPERANDS_1(x), LM_OPERANDS_11(__VA_ARGS__)
#define LM_THIRTEENTH(a, b, c, d, e, f, g, h, i, j, k, l, m, ...) m
#define LM_OPERANDS(...)                                                                                               \
    (const lm_operand[]){LM_THIRTEENTH(__VA_ARGS__, LM_OPERANDS_12, LM_OPERANDS_11, LM_OPERANDS_10, LM_OPERANDS_9,     \
                                       LM_OPERANDS_8, LM_OPERANDS_7, LM_OPERANDS_6, LM_OPERANDS_5, LM_OPERANDS_4,      \
                                       LM_OPERANDS_3, LM_OPERANDS_2, LM_OPERANDS_1, )(__VA_ARGS__), {NULL}}
/* clang-format on */

/* Takes up to twelve variables. */
#define LM_COMPUTE(device, text, ...) lm_compute(device, text, LM_OPERANDS(__VA_ARGS__))
#endif
