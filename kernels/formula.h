/* A formula is element-wise arithmetic that is written as text, and that any device runs as one fused kernel:
 *
 *     LM_COMPUTE(device, "m = beta * m + (1 - beta) * g;  w = w - lr * sign(m)", w, m, g, beta, lr);
 *
 * The names are those of the C variables that follow: tensors of a float type, or numbers. Any other name that is
 * assigned is a temporary, and must be read. Every assigned tensor has the same shape. One that is only read may also
 * have one row, one column or one element, and is then broadcast. Tensors are read before any is written, and an absent
 * one is not written. One that is assigned may be the very same view as one that is read, but may not overlap it
 * otherwise.
 *
 * There are + - * /, the comparisons < <= > >= == (1 or 0), c ? a : b, and sqrt, abs, sign, tanh, exp, log, pow, min
 * and max. If an argument of min or max is NaN, the result is unspecified. Terms of numbers alone are folded
 * beforehand, in fp64; the rest is computed in fp32.
 *
 * A text that is a string literal is parsed once, and lm_formulas_check finds its mistakes without running it. A
 * mistake that shows only in a call, such as a wrong shape, becomes the device's failure. */
#pragma once

#include "kernels/tensor.h"

enum { LM_FORMULA_TENSORS = 10, LM_FORMULA_CONSTANTS = 24, LM_FORMULA_REGISTERS = 20, LM_FORMULA_INSTRUCTIONS = 64 };

typedef enum {
    LM_OP_LOAD,  /* result = tensors[tensor]; loads come first */
    LM_OP_STORE, /* tensors[tensor] = a; stores come last */
    LM_OP_SQRT,
    LM_OP_ABS,
    LM_OP_SIGN,
    LM_OP_TANH,
    LM_OP_EXP,
    LM_OP_LOG,
    LM_OP_ADD,
    LM_OP_SUBTRACT,
    LM_OP_MULTIPLY,
    LM_OP_DIVIDE,
    LM_OP_POW,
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

/* An lm_formula is the compiled program that a back end runs for each element. Contiguous tensors are given as one long
 * row. */
typedef struct {
    int64_t rows, cols;
    lm_tensor tensors[LM_FORMULA_TENSORS]; /* These may have any alignment. */
    lm_rounding roundings[LM_FORMULA_TENSORS];
    float constants[LM_FORMULA_CONSTANTS];
    lm_instruction instructions[LM_FORMULA_INSTRUCTIONS];
    int instruction_count, register_count, constant_count;
} lm_formula;

static inline int lm_operation_inputs(lm_operation operation) {
    return operation == LM_OP_LOAD ? 0 : operation < LM_OP_ADD ? 1 : operation < LM_OP_SELECT ? 2 : 3;
}

/* This evaluates any operation but a load or a store. */
double lm_operation_value(lm_operation operation, const double inputs[3]);

/* This returns the formula "to = from", for tensors of one shape that is not empty. */
lm_formula lm_copy_formula(lm_tensor to, lm_tensor from, lm_rounding rounding);

enum { LM_FORMULA_OPERANDS = 16, LM_FORMULA_NODES = 255, LM_FORMULA_LITERALS = 64 };

/* This tells the parser the name and the kind of a C variable. A NULL name ends a list. */
typedef struct {
    const char *name;
    bool is_tensor;
} lm_operand_name;

/* This holds a variable's value in one call. Its lm_operand_name says which member is valid. */
typedef union {
    lm_tensor tensor;
    double number;
} lm_operand;

/* The tree is the parsed text, and each node's inputs are earlier nodes. A load node stands for operand number
 * `tensor`, which may be a tensor or a number. Numbers from LM_FORMULA_OPERANDS on stand for the literals. */
typedef struct {
    int node_count;
    lm_instruction nodes[LM_FORMULA_NODES];
    double literals[LM_FORMULA_LITERALS];
} lm_formula_tree;

/* These two return NULL on success, or else a message that lasts until this thread's next call of either. */
const char *lm_formula_parse(lm_formula_tree *tree, const char *text, const lm_operand_name *names);
const char *lm_formula_bind(lm_formula *formula, const lm_formula_tree *tree, const lm_operand_name *names,
                            const lm_operand *operands);

/* A site is one use of LM_COMPUTE in the program's source. */
typedef struct {
    const char *file;
    int line;
    const char *literal; /* This is NULL if the text is known only at run time. */
    const lm_operand_name *names;
    lm_formula_tree *tree; /* The tree has no nodes until the literal has been parsed. */
} lm_formula_site;

struct lm_device;
void lm_compute(struct lm_device *device, const lm_formula_site *site, const char *text, const lm_operand *operands);

/* The formulas of a list run in one multi-tensor call, so none may write what another reads or writes. A list starts
 * zeroed except for its device. A full list runs when the next formula is added. */
enum { LM_LISTED_FORMULAS = 16 };

typedef struct {
    struct lm_device *device;
    int count;
    lm_formula formulas[LM_LISTED_FORMULAS];
} lm_formula_list;

void lm_formula_list_add(lm_formula_list *list, const lm_formula_site *site, const char *text,
                         const lm_operand *operands);
void lm_formula_list_run(lm_formula_list *list);

/* This parses every literal formula in the program, even on branches that never run. It returns NULL, or a message with
 * the source file and the mistake. */
const char *lm_formulas_check(void);

#ifndef __cplusplus
static inline lm_operand lm_tensor_operand(lm_tensor tensor) {
    return (lm_operand){.tensor = tensor};
}

static inline lm_operand lm_number_operand(double number) {
    return (lm_operand){.number = number};
}

/* clang-format off */
#define LM_EACH_1(f, x) f(x)
#define LM_EACH_2(f, x, ...) f(x), LM_EACH_1(f, __VA_ARGS__)
#define LM_EACH_3(f, x, ...) f(x), LM_EACH_2(f, __VA_ARGS__)
#define LM_EACH_4(f, x, ...) f(x), LM_EACH_3(f, __VA_ARGS__)
#define LM_EACH_5(f, x, ...) f(x), LM_EACH_4(f, __VA_ARGS__)
#define LM_EACH_6(f, x, ...) f(x), LM_EACH_5(f, __VA_ARGS__)
#define LM_EACH_7(f, x, ...) f(x), LM_EACH_6(f, __VA_ARGS__)
#define LM_EACH_8(f, x, ...) f(x), LM_EACH_7(f, __VA_ARGS__)
#define LM_EACH_9(f, x, ...) f(x), LM_EACH_8(f, __VA_ARGS__)
#define LM_EACH_10(f, x, ...) f(x), LM_EACH_9(f, __VA_ARGS__)
#define LM_EACH_11(f, x, ...) f(x), LM_EACH_10(f, __VA_ARGS__)
#define LM_EACH_12(f, x, ...) f(x), LM_EACH_11(f, __VA_ARGS__)
#define LM_EACH_13(f, x, ...) f(x), LM_EACH_12(f, __VA_ARGS__)
#define LM_EACH_14(f, x, ...) f(x), LM_EACH_13(f, __VA_ARGS__)
#define LM_EACH_15(f, x, ...) f(x), LM_EACH_14(f, __VA_ARGS__)
#define LM_EACH_16(f, x, ...) f(x), LM_EACH_15(f, __VA_ARGS__)
#define LM_SEVENTEENTH(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, ...) q
#define LM_EACH(f, ...)                                                                                                \
    LM_SEVENTEENTH(__VA_ARGS__, LM_EACH_16, LM_EACH_15, LM_EACH_14, LM_EACH_13, LM_EACH_12, LM_EACH_11, LM_EACH_10,    \
                   LM_EACH_9, LM_EACH_8, LM_EACH_7, LM_EACH_6, LM_EACH_5, LM_EACH_4, LM_EACH_3, LM_EACH_2,             \
                   LM_EACH_1, )(f, __VA_ARGS__)
#define LM_OPERAND_NAME(x) {#x, _Generic((x), lm_tensor: true, default: false)}
#define LM_OPERAND(x) _Generic((x), lm_tensor: lm_tensor_operand, default: lm_number_operand)(x)

/* The linker gathers the sites' addresses in one section, for lm_formulas_check. */
#define LM_FORMULA_SITE(take, taker, text, ...)                                                                        \
    __extension__({                                                                                                    \
        static const lm_operand_name lm_names[] = {LM_EACH(LM_OPERAND_NAME, __VA_ARGS__), {NULL}};                     \
        static lm_formula_tree lm_tree;                                                                                \
        static const lm_formula_site lm_site = {                                                                       \
            __FILE__, __LINE__, __builtin_constant_p(text) ? (text) : NULL, lm_names, &lm_tree};                       \
        static const lm_formula_site *const lm_entry __attribute__((section("lm_formula_sites"), used)) = &lm_site;    \
        take(taker, &lm_site, text, (const lm_operand[]){LM_EACH(LM_OPERAND, __VA_ARGS__)});                           \
    })
/* clang-format on */

/* Each of these macros takes up to sixteen variables. */
#define LM_COMPUTE(device, text, ...) LM_FORMULA_SITE(lm_compute, device, text, __VA_ARGS__)
#define LM_LIST_FORMULA(list, text, ...) LM_FORMULA_SITE(lm_formula_list_add, list, text, __VA_ARGS__)
#endif
