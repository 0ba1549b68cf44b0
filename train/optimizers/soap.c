/* SOAP (Vyas et al., 2024) is Adam in the eigenbases of the running Gram matrices L = E[G G^T] and R = E[G^T G]. Every
 * matrix takes part, the embedding and the head included, but a side longer than --max_precond_dim has no basis.
 *
 * A Gram matrix says nothing about the directions in its null space, and Adam is not invariant to their choice. So
 * wherever rounding would choose a vector, a seeded draw takes its place, and all devices and rank counts agree. */
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/projector.h"

/* Below these fractions of the largest, a singular value of the gradient and an eigenvalue of a Gram matrix are too
 * near fp32's rounding to determine their vectors. */
#define NEGLIGIBLE_SINGULAR_VALUE 1e-4
#define NEGLIGIBLE_EIGENVALUE 1e-5
/* Below this fraction an eigenvalue is rounding alone. Until two are, the authors' refresh has one result, and no
 * vector counts as negligible. */
#define NULL_EIGENVALUE 1e-6

static struct soap_options {
    int64_t precondition_frequency, max_precond_dim;
    double shampoo_beta;
} options;

#define OPTION(field, type) LM_OPTION(struct soap_options, field, type)

static const lm_option option_table[] = {
    {OPTION(precondition_frequency, LM_OPT_COUNT), "10", "steps between refreshes of the eigenbases", .min = 1,
     .shapes_result = true},
    {OPTION(max_precond_dim, LM_OPT_COUNT), "10000",
     "a matrix dimension that is larger than this gets no preconditioner", .shapes_result = true},
    {OPTION(shampoo_beta, LM_OPT_REAL), "-1",
     "the decay rate of Shampoo's preconditioners; a negative value uses --adam_beta2", .min = -1, .max = 0.999999,
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"SOAP", option_table, &options};

/* The eigenvectors are the columns of a left basis and the rows of a right one. */
typedef struct {
    lm_basis basis; /* [n, n] */
    lm_tensor gram; /* [n, n] */
} preconditioner;

typedef struct {
    lm_moments moments; /* These are in the rotated coordinates. */
    preconditioner sides[2];
    int side_count;

    /* The rest is scratch. The sides take turns in the last four, which are sized for the longer one. */
    lm_tensor spare;       /* This has the weight's shape. */
    lm_tensor power, work; /* [n, n] */
    lm_tensor values;      /* [2, n] */
    lm_tensor largest;     /* [1, 1] */
} state;

static bool has_side(const lm_slot *slot, int64_t length) {
    return !slot->parameter->is_vector && !slot->is_excluded && length <= options.max_precond_dim;
}

/* In bf16 the bases would not be orthogonal, and the Gram matrices would lose all but their largest eigenvalues. */
static void declare(lm_slot *slot) {
    state *s = slot->own;
    const lm_setup *setup = slot->setup;
    int64_t rows = slot->weight.rows, cols = slot->weight.cols, longest = 0;
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, slot->weight);
    for (lm_side side = LM_LEFT; side <= LM_RIGHT; side++) {
        int64_t n = side == LM_LEFT ? rows : cols;
        if (!has_side(slot, n)) continue;
        preconditioner *p = &s->sides[s->side_count++];
        p->basis.side = side;
        lm_declare_state(slot, &p->basis.vectors, side == LM_LEFT ? "left_basis" : "right_basis", LM_F32, n, n);
        lm_declare_state(slot, &p->gram, side == LM_LEFT ? "left_gram" : "right_gram", LM_F32, n, n);
        lm_keep_fp32(slot, &p->basis.vectors);
        lm_keep_fp32(slot, &p->gram);
        longest = lm_max(longest, n);
    }
    if (s->side_count == 0) return;
    lm_declare_scratch(setup, &s->spare, rows, cols);
    lm_declare_scratch(setup, &s->power, longest, longest);
    lm_declare_scratch(setup, &s->work, longest, longest);
    lm_declare_scratch(setup, &s->values, 2, longest);
    lm_declare_scratch(setup, &s->largest, 1, 1);
    lm_workspace_reserve_svd(setup->workspace, rows, cols, lm_min(rows, cols), 1);
    lm_workspace_reserve_qr(setup->workspace, longest, longest);
}

static lm_tensor square_like(lm_tensor scratch, lm_basis basis) {
    return lm_cols(lm_rows(scratch, 0, basis.vectors.rows), 0, basis.vectors.cols);
}

/* This views `row` as one number for each vector of a basis on this side, so that a formula broadcasts it along them.
 */
static lm_tensor per_vector(lm_tensor row, lm_side side) {
    return side == LM_LEFT ? row : lm_column(row);
}

static lm_tensor values_row(const state *s, int64_t row, int64_t count) {
    return lm_cols(lm_rows(s->values, row, 1), 0, count);
}

static void orthonormalize(lm_tensor q, lm_basis x, const lm_step *step) {
    lm_qr(step->workspace, (lm_qr_job){.q = q, .x = x.vectors, .transposed = x.side == LM_RIGHT});
}

/* This replaces each vector whose strength is below `fraction` of the largest by standard normal draws, and makes the
 * basis orthonormal by QR. The draws depend only on the seed, the tensor's name, the side and the step. */
static void complete(const lm_slot *slot, const lm_step *step, lm_basis basis, lm_tensor strength, double fraction) {
    const state *s = slot->own;
    lm_device *device = step->device;
    lm_tensor vectors = basis.vectors, draws = square_like(s->work, basis), largest = s->largest;
    device->summarize(device, largest, strength, LM_LARGEST_MAGNITUDE);
    device->fill_normal(device, draws, lm_projector_key(step->setup->model->seed, slot->parameter->name, step, basis),
                        1);
    LM_COMPUTE(device, "vectors = strength < fraction * largest ? draws : vectors", vectors, draws, strength, fraction,
               largest);
    orthonormalize(vectors, basis, step);
}

static lm_basis leading_vectors(lm_basis basis, int64_t count) {
    return (lm_basis){basis.side, (basis.side == LM_LEFT ? lm_cols : lm_rows)(basis.vectors, 0, count)};
}

/* The eigenvectors of the first Gram matrices are the gradient's singular vectors. An SVD resolves the small ones far
 * better than an eigendecomposition in fp32, and costs only what the shorter side does. */
static void find_first_bases(const lm_slot *slot, const lm_step *step) {
    const state *s = slot->own;
    lm_device *device = step->device;
    lm_tensor g = slot->raw_gradient;
    int64_t count = lm_min(g.rows, g.cols);
    lm_svd_job job = {.x = g};
    for (const preconditioner *p = s->sides; p < s->sides + s->side_count; p++) {
        device->fill(device, p->basis.vectors, 0);
        *(p->basis.side == LM_LEFT ? &job.left : &job.right) = leading_vectors(p->basis, count).vectors;
    }
    lm_svd(step->workspace, job);

    /* The singular values are the norms of the rows of P^T G, or of the columns of G Q^T. */
    lm_basis first = leading_vectors(s->sides[0].basis, count);
    lm_tensor projected = (first.side == LM_LEFT ? lm_rows : lm_cols)(s->spare, 0, count);
    lm_basis_down(first, device, projected, g, 1);
    device->fill(device, s->values, 0);
    device->summarize(device, per_vector(values_row(s, 0, count), lm_other_side(first.side)), projected, LM_NORM);
    for (const preconditioner *p = s->sides; p < s->sides + s->side_count; p++)
        complete(slot, step, p->basis, per_vector(values_row(s, 0, p->gram.rows), p->basis.side),
                 NEGLIGIBLE_SINGULAR_VALUE);
}

/* This sets `dots` to the dot product of each vector of the basis with its counterpart in s->power, and leaves them in
 * the first row of s->values too. A negligible one is 0 in `dots`, unless all are 0. It returns how many there are. */
static int64_t download_dots(const state *s, lm_device *device, float *dots, lm_basis basis) {
    int64_t n = basis.vectors.rows, negligible = 0;
    lm_tensor vectors = basis.vectors, power = square_like(s->power, basis), work = square_like(s->work, basis);
    LM_COMPUTE(device, "work = vectors * power", work, vectors, power);
    device->summarize(device, per_vector(values_row(s, 0, n), basis.side), work, LM_SUM);
    device->download(device, dots, values_row(s, 0, n));
    float largest = 0;
    for (int64_t i = 0; i < n; i++)
        largest = fmaxf(largest, dots[i]);
    int64_t nullity = 0;
    for (int64_t i = 0; i < n; i++)
        nullity += !(dots[i] >= (float)NULL_EIGENVALUE * largest);
    for (int64_t i = 0; i < n && nullity >= 2; i++)
        if (!(dots[i] >= (float)NEGLIGIBLE_EIGENVALUE * largest)) {
            dots[i] = 0;
            negligible++;
        }
    return negligible;
}

/* This returns the permutation matrix, in s->work, that sorts the vectors by falling eigenvalue, with ties in their old
 * order. Vector i goes to the position that counts the vectors ahead of it. */
static lm_basis sorting_permutation(const state *s, lm_device *device, const float *eigenvalues, lm_basis basis) {
    int64_t n = basis.vectors.rows;
    float *host = lm_alloc(2 * n, sizeof *host);
    for (int64_t i = 0; i < n; i++) {
        int64_t ahead = 0;
        for (int64_t j = 0; j < n; j++)
            ahead += eigenvalues[j] > eigenvalues[i] || (eigenvalues[j] == eigenvalues[i] && j < i);
        host[i] = (float)ahead;
        host[n + i] = (float)i;
    }
    device->upload(device, lm_cols(s->values, 0, n), host);
    free(host);
    lm_tensor position = per_vector(values_row(s, 0, n), lm_other_side(basis.side));
    lm_tensor index = per_vector(values_row(s, 1, n), basis.side), permutation = square_like(s->work, basis);
    LM_COMPUTE(device, "permutation = position == index", permutation, position, index);
    return (lm_basis){basis.side, permutation};
}

/* One step of orthogonal iteration sorts P by the diagonal of P^T L P, and replaces it by the Q of L P = Q R. The first
 * moment is rotated into the new basis, and the second is only sorted. R's diagonal shows which columns of L P add
 * nothing but rounding to those before them. */
static void refresh_basis(const lm_slot *slot, const lm_step *step, const preconditioner *p) {
    const state *s = slot->own;
    lm_device *device = step->device;
    lm_basis basis = p->basis;
    lm_tensor vectors = basis.vectors, power = square_like(s->power, basis), spare = s->spare, v = s->moments.v;
    float *dots = lm_alloc(vectors.rows, sizeof *dots);

    lm_basis_down((lm_basis){basis.side, p->gram}, device, power, vectors, 1);
    download_dots(s, device, dots, basis);
    lm_basis permutation = sorting_permutation(s, device, dots, basis);
    lm_basis_down(permutation, device, spare, v, 1);
    LM_COMPUTE(device, "v = spare", v, spare);
    lm_basis_up(basis, device, spare, s->moments.m, 1, 0);

    lm_basis_up((lm_basis){lm_other_side(basis.side), permutation.vectors}, device, vectors, power, 1, 0);
    orthonormalize(power, basis, step);
    if (download_dots(s, device, dots, basis) > 0)
        complete(slot, step, basis, per_vector(values_row(s, 0, vectors.rows), basis.side), NEGLIGIBLE_EIGENVALUE);
    else
        LM_COMPUTE(device, "vectors = power", vectors, power);
    lm_basis_down(basis, device, s->moments.m, spare, 1);
    free(dots);
}

/* slot->steps counts the first step too, which moves nothing, so Adam's t is one less. The authors refresh at the end
 * of a step whose t is a multiple of the period, which is the same as at the start of the next. A dry run takes both
 * kinds of refresh, so that the plan has their memory. */
static bool refresh_is_due(const lm_slot *slot, const lm_step *step) {
    const state *s = slot->own;
    int64_t t = slot->steps - 1;
    return s->side_count > 0 && (t < 0 || step->is_dry_run || (t > 0 && t % options.precondition_frequency == 0));
}

static void refresh(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    bool is_first = slot->steps == 0;
    if (lm_take_turn(step->workspace)) {
        if (is_first) find_first_bases(slot, step);
        for (int i = 0; i < s->side_count && !is_first; i++)
            refresh_basis(slot, step, &s->sides[i]);
    }
    for (int i = 0; i < s->side_count; i++)
        lm_share(step->workspace, s->sides[i].basis.vectors);
    if (is_first) return;
    lm_share(step->workspace, s->moments.m);
    lm_share(step->workspace, s->moments.v);
}

static void accumulate_grams(const state *s, const lm_step *step, lm_tensor g) {
    double beta = options.shampoo_beta >= 0 ? options.shampoo_beta : step->options->adam_beta2;
    for (const preconditioner *p = s->sides; p < s->sides + s->side_count; p++) {
        bool left = p->basis.side == LM_LEFT;
        lm_product product = {
            .transpose_a = !left, .transpose_b = left, .alpha = (float)(1 - beta), .beta = (float)beta};
        step->device->matmul(step->device, p->gram, g, g, product);
    }
}

/* Each rotation goes from the gradient's memory to the scratch or back, so the last one ends in the gradient's. */
static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_device *device = step->device;
    if (s->side_count > 0) accumulate_grams(s, step, lm_slot_gradient(slot, step));
    double t = (double)slot->steps++, decay = step->decay;
    if (t == 0) return;
    double h = step->lr * sqrt(1 - pow(step->options->adam_beta2, t)) / (1 - pow(step->options->adam_beta1, t));
    if (s->side_count == 0) {
        lm_moments_move(&s->moments, slot, step, decay, decay * h);
        return;
    }
    lm_tensor buffers[2] = {slot->raw_gradient, s->spare};
    for (int i = 0; i < s->side_count; i++)
        lm_basis_down(s->sides[i].basis, device, buffers[1 - i], buffers[i], 1);
    lm_tensor rotated = buffers[s->side_count % 2];
    lm_moments_direction(&s->moments, slot, step, rotated, rotated);
    for (int i = s->side_count - 1; i >= 0; i--)
        lm_basis_up(s->sides[i].basis, device, buffers[i], buffers[1 - i], 1, 0);
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), u = buffers[0];
    LM_COMPUTE(device, "w = decay * (w - h * u);  rounded = w", w, rounded, u, decay, h);
}

const lm_method lm_method_soap = {.name = "soap",
                                  .summary = "Adam in the eigenbases of Shampoo's two Gram matrices",
                                  .default_lr = 3e-3,
                                  .default_weight_decay = 0.01,
                                  .default_eps = 1e-8,
                                  .default_beta1 = 0.95,
                                  .default_beta2 = 0.95,
                                  .option_groups = {&option_group},
                                  .own_bytes = sizeof(state),
                                  .declare = declare,
                                  .refresh_is_due = refresh_is_due,
                                  .refresh = refresh,
                                  .update = update};
