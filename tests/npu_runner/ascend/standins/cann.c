/* CANN's runtime and aclnnFlashAttn on the CPU, from their documented C interface.
 *
 * Build with -DABI=A, A2, B or C. aclFinalize writes the number of handles that are still
 * alive to the file $STANDIN_LEAKS. $STANDIN_FAIL names a call that fails.
 */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define A 0
#define A2 1
#define B 2
#define C 3

typedef int64_t i64;
typedef struct { i64 shape[5], size; int rank, dtype; void *data; } Tensor;
typedef const Tensor *T;
typedef const char *Text;
typedef struct {
  T q, k, v, table, cu_q, cu_kv, used_q, used_kv, sinks, metadata, out, lse;
  double scale;
  i64 mode, left, right, batch, digest;
  Text layout_q, layout_kv, layout_out;
  bool repeatable;
} Executor;
enum { FLOAT = 0, FLOAT16 = 1, INT8 = 2, INT32 = 3, BF16 = 27, WORKSPACE = 4321 };

static int alive;
static Text message;
#define CHECK(rule) if (!(rule)) return message = "EZ1001: the stand-in needs " #rule, 161002
#define IS(a, b) (!strcmp(a, b))
static bool fails(Text name) { return getenv("STANDIN_FAIL") && IS(getenv("STANDIN_FAIL"), name); }
static void *hold(size_t size) { return ++alive, memset(malloc(size), 0xff, size); }
static int release(const void *handle) { return --alive, free((void *)handle), 0; }

int aclInit(Text config) { return config != NULL; }
int aclFinalize(void) {
  FILE *file = fopen(getenv("STANDIN_LEAKS"), "w");
  fprintf(file, "%d", alive);
  return fclose(file);
}
int aclrtGetDeviceCount(uint32_t *count) { return *count = fails("count") ? 0 : 2, 0; }
int aclrtSetDevice(int32_t index) { return ++alive, index > 1; }
int aclrtResetDevice(int32_t index) { return --alive, 0; }
Text aclrtGetSocName(void) { return "CPU stand-in for a 950"; }
Text aclGetRecentErrMsg(void) { return message; }
int aclrtCreateStream(void **stream) { return *stream = hold(1), 0; }
int aclrtDestroyStream(void *stream) { return release(stream); }
int aclrtSynchronizeStream(void *stream) { return !stream; }
int aclrtCreateEvent(void **event) { return *event = hold(1), 0; }
int aclrtDestroyEvent(void *event) { return release(event); }
int aclrtRecordEvent(void *event, void *stream) { return !event || !stream; }
int aclrtEventElapsedTime(float *ms, void *start, void *end) { return *ms = 0.25f, start == end; }
int aclrtMalloc(void **pointer, size_t size, int policy) {
  CHECK(size > 0 && policy == 0 && !(size == WORKSPACE && fails("workspace")));
  return *pointer = hold(size), 0;
}
int aclrtFree(void *pointer) { return release(pointer); }
int aclrtMemcpy(void *target, size_t room, const void *source, size_t size, int kind) {
  CHECK(size <= room && (kind == 1 || kind == 2));
  return memcpy(target, source, size), 0;
}
Tensor *aclCreateTensor(const i64 *shape, uint64_t rank, int dtype, const i64 *strides, i64 offset,
                        int format, const i64 *storage, uint64_t storage_rank, void *data) {
  Tensor tensor = {.size = 1, .rank = rank, .dtype = dtype, .data = data};
  for (int axis = rank - 1; axis >= 0; tensor.size *= shape[axis--])
    if (strides[axis] != tensor.size || storage[axis] != (tensor.shape[axis] = shape[axis])) return NULL;
  if (offset || format != 2 || storage_rank != rank) return NULL;
  return memcpy(hold(sizeof tensor), &tensor, sizeof tensor);
}
int aclDestroyTensor(T tensor) { return release(tensor); }
int aclSetAclOpExecutorRepeatable(Executor *e) { return e->repeatable = true, 0; }
int aclDestroyAclOpExecutor(Executor *e) { return e->repeatable ? release(e) : 1; }

static int *ints(T x) { return x->data; }

static double load(T x, i64 at) {
  int bits = ((uint16_t *)x->data)[at], digits = x->dtype == BF16 ? 7 : 10;
  int bias = x->dtype == BF16 ? 127 : 15, exponent = (bits & 0x7fff) >> digits;
  int whole = (bits & ((1 << digits) - 1)) | (exponent > 0) << digits;
  if (exponent == 2 * bias + 1) return NAN;
  return ldexp(bits >> 15 ? -whole : whole, (exponent ? exponent : 1) - bias - digits);
}

static void save(T x, i64 at, double value) {
  int digits = x->dtype == BF16 ? 7 : 10, least = x->dtype == BF16 ? -126 : -14;
  int exponent = value && ilogb(value) > least ? ilogb(value) : least;
  long bits = ((long)(exponent - least) << digits) + lrint(ldexp(fabs(value), digits - exponent));
  ((uint16_t *)x->data)[at] = isnan(value) ? 0x7fff : bits | (value < 0) << 15;
}

static i64 heads(T x, Text layout) { return x->shape[1 + (IS(layout, "BSND") || IS(layout, "PA_BBND"))]; }
static i64 dim(T x) { return x->rank == 5 ? x->shape[2] * 16 : x->shape[x->rank - 1]; }
static i64 extent(T x, Text layout) { return x->size / x->shape[0] / heads(x, layout) / dim(x); }

static i64 place(T x, Text layout, T totals, T table, i64 b, i64 head, i64 token, i64 d) {
  i64 n = heads(x, layout), s = extent(x, layout), width = dim(x);
  if (totals) return ((ints(totals)[b] + token) * n + head) * width + d;
  if (table) b = ints(table)[b * table->shape[1] + token / s], token %= s;
  if (x->rank == 5) return (((b * n + head) * (width / 16) + d / 16) * s + token) * 16 + d % 16;
  bool tokens_first = IS(layout, "BSND") || IS(layout, "PA_BBND");
  return (tokens_first ? (b * s + token) * n + head : (b * n + head) * s + token) * width + d;
}

static i64 length(T x, Text layout, T totals, T used, i64 b) {
  return used ? ints(used)[b] : totals ? ints(totals)[b + 1] - ints(totals)[b] : extent(x, layout);
}

/* Of the arguments that both ops take: the real ones cannot tell that they differ. */
static i64 digest(Executor *e, i64 max_q, i64 max_kv, i64 heads_q, i64 heads_kv, i64 d, i64 dv) {
  i64 values[] = {e->batch, max_q, max_kv, heads_q, heads_kv, d, dv, e->mode, e->left, e->right,
                  (i64)e->cu_q, (i64)e->cu_kv, (i64)e->used_q, (i64)e->used_kv,
                  e->layout_q[1], e->layout_kv[strlen(e->layout_kv) - 2], e->layout_out[1]};
  uint64_t sum = 0;
  for (size_t i = 0; i < sizeof values / sizeof *values; i++) sum = sum * 31 + values[i];
  return sum % 1000000007;
}

int aclnnFlashAttnMetadataGetWorkspaceSize(
    T cu_q, T cu_kv, T used_q, T used_kv, i64 batch, i64 max_q, i64 max_kv, i64 heads_q,
    i64 heads_kv, i64 d,
#if ABI >= A2
    i64 dv,
#endif
    i64 mode, i64 left, i64 right, Text layout_q, Text layout_kv, Text layout_out,
#if ABI >= B
    bool is_grad_enabled,
#endif
#if ABI == C
    double dropout,
#endif
    T metadata, uint64_t *workspace, Executor **executor) {
#if ABI == A
  i64 dv = -1;
  CHECK(d != 72);
#elif ABI >= B
  CHECK(!is_grad_enabled);
#endif
  i64 words = 16 * (1 + 108 * batch * heads_kv) + (ABI == C) * (930 + 32 * batch);
  CHECK(metadata->dtype == INT32 && metadata->size >= words && metadata->size % 4096 == 0);
  Executor e = {.cu_q = cu_q, .cu_kv = cu_kv, .used_q = used_q, .used_kv = used_kv,
                .metadata = metadata, .mode = mode, .left = left, .right = right, .batch = batch,
                .layout_q = layout_q, .layout_kv = layout_kv, .layout_out = layout_out};
  e.digest = digest(&e, max_q, max_kv, heads_q, heads_kv, d, dv == -1 ? d : dv);
  return *workspace = 0, *executor = memcpy(hold(sizeof e), &e, sizeof e), 0;
}

int aclnnFlashAttnMetadata(void *workspace, uint64_t size, Executor *e, void *stream) {
  ints(e->metadata)[e->metadata->size - 1] = e->digest;
  return release(e) || workspace || size || !stream;
}

int aclnnFlashAttnGetWorkspaceSize(
    T q, T k, T v, T table, T cu_q, T cu_kv, T used_q, T used_kv, T sinks, T mask, T metadata,
#if ABI == C
    T seed, T offset,
#endif
    double scale, i64 mode, i64 left, i64 right, i64 max_q, i64 max_kv, Text layout_q,
    Text layout_kv, Text layout_out, i64 return_lse,
#if ABI == C
    double dropout,
#endif
    T out, T lse, uint64_t *workspace, Executor **executor) {
#if ABI == C
  CHECK(!seed && !offset && dropout == 0);
#endif
  i64 d = dim(q), dv = dim(v);
  CHECK(!fails("tiling"));
  CHECK((q->dtype == FLOAT16 || q->dtype == BF16) && k->dtype == q->dtype && out->dtype == q->dtype);
  CHECK(d == dv ? d == 64 || d == 72 || d == 128 || d == 256 : d == 192 && dv == 128);
  CHECK(table ? used_kv && table->dtype == INT32 : IS(layout_q, layout_kv));
  CHECK(IS(layout_q, layout_out) || (IS(layout_q, "BNSD") && IS(layout_out, "BSND")));
  CHECK(mode == 4 || ((mode == 0 || mode == 3) && left == -1 && right == -1));
  CHECK(mode ? mask && mask->dtype == INT8 && mask->size == 2048 * 2048 : !mask);
  CHECK((!sinks || sinks->dtype == FLOAT) && (!return_lse || (lse && lse->dtype == FLOAT)));
  CHECK(out->size * d == q->size * dv && (!return_lse || lse->size * d == q->size));
  Executor e = {q, k, v, table, cu_q, cu_kv, used_q, used_kv, sinks, metadata, out,
                return_lse ? lse : NULL, scale, mode, left, mode == 3 ? 0 : right,
                cu_q ? cu_q->size - 1 : q->shape[0], 0, layout_q, layout_kv, layout_out};
  Executor stated = e;
  stated.right = right;
  i64 expected = digest(&stated, max_q, max_kv, heads(q, layout_q), heads(k, layout_kv), d, dv);
  CHECK(ints(metadata)[metadata->size - 1] == expected);
  return *workspace = WORKSPACE, *executor = memcpy(hold(sizeof e), &e, sizeof e), 0;
}

static void attend(Executor *e, i64 b, i64 head, i64 row, i64 position, i64 keys) {
  i64 heads_q = heads(e->q, e->layout_q), dv = dim(e->v);
  i64 key_head = head / (heads_q / heads(e->k, e->layout_kv));
  double most = e->sinks ? ((float *)e->sinks->data)[head] : -INFINITY, sum = !!e->sinks;
  double query[256], values[256] = {0};
  bool seen = false;
  for (i64 d = 0; d < dim(e->q); d++)
    query[d] = load(e->q, place(e->q, e->layout_q, e->cu_q, NULL, b, head, row, d));
  for (i64 j = 0; j < keys; j++) {
    if ((e->left >= 0 && j < position - e->left) || (e->right >= 0 && j > position + e->right)) continue;
    double score = 0;
    for (i64 d = 0; d < dim(e->q); d++)
      score += e->scale * query[d] * load(e->k, place(e->k, e->layout_kv, e->cu_kv, e->table, b, key_head, j, d));
    double next = fmax(most, score), decay = exp(most - next), weight = exp(score - next);
    for (i64 d = 0; d < dv; d++)
      values[d] = values[d] * decay + weight * load(e->v, place(e->v, e->layout_kv, e->cu_kv, e->table, b, key_head, j, d));
    sum = sum * decay + weight, most = next, seen = true;
  }
  for (i64 d = 0; d < dv; d++)
    save(e->out, place(e->out, e->layout_out, e->cu_q, NULL, b, head, row, d), seen ? values[d] / sum : 0);
  if (!e->lse) return;
  i64 rows = e->lse->shape[e->lse->rank - 1];
  i64 at = e->cu_q ? head * rows + ints(e->cu_q)[b] + row : (b * heads_q + head) * rows + row;
  ((float *)e->lse->data)[at] = seen ? most + log(sum) : INFINITY;
}

int aclnnFlashAttn(void *workspace, uint64_t size, Executor *e, void *stream) {
  for (i64 b = 0; b < e->batch; b++) {
    i64 rows = length(e->q, e->layout_q, e->cu_q, e->used_q, b);
    i64 keys = length(e->k, e->layout_kv, e->cu_kv, e->used_kv, b);
    for (i64 head = 0; head < heads(e->q, e->layout_q); head++)
      for (i64 row = 0; row < rows; row++) attend(e, b, head, row, row + keys - rows, keys);
  }
  return release(e) || !workspace || size != WORKSPACE || !stream;
}
