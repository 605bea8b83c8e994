/* A run of one fused node: find the variant whose guards hold, let it plan, get the outputs from
 * ORT, and call it. runtime/program.py gives the calling convention.
 *
 * A run takes no lock and makes no object. It calls Python only for something that is not there
 * yet (a variant, or a runner for one more concurrent run) and to word an error. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

/* As `Slot` in runtime/program.py. */
enum { TASKS = 0, FAULT = 1, FAULT_VALUE = 2, ARENA_BYTES = 3, OUTPUT_DIMS = 6 };
enum { ALIGNMENT = 64 };

/* A variant's functions and their arguments, for one run at a time. Python owns the objects. We
 * point the Tensors of the arena, the inputs and the outputs at each run's memory. */
typedef struct Runner {
  struct Runner *next;
  atomic_bool busy;
  TVMFFIObjectHandle plan, main;
  TVMFFISeqCell *plan_args; /* table, inputs */
  TVMFFISeqCell *main_args; /* table, arena, inputs, weights, outputs */
  int64_t *table;
} Runner;

/* The partition, compiled under one set of guards. */
typedef struct Variant {
  _Atomic(struct Variant *) next;
  _Atomic(Runner *) runners;
  bool *is_guard; /* for each fault */
  int in_place[]; /* for each output, the input whose memory it may have, or -1 */
} Variant;

/* An input or output. ORT numbers them in an order of its own. */
typedef struct {
  size_t ort_index;
  int onnx_type;
} Port;

typedef struct {
  OrtNodeComputeInfo ort;
  Provider *provider;
  int64_t number; /* by which Python knows it */
  bool zero_copy;
  size_t inputs, outputs;
  _Atomic(Variant *) variants; /* oldest first */
  _Atomic(int64_t *) latest_table;
  Port ports[]; /* our inputs, then our outputs */
} Node;

/* ---- Tensors ---- */

static DLTensor *tensor_at(TVMFFISeqCell *args, size_t index) {
  return FIELDS(DLTensor, ((TVMFFIAny *)args->data)[index].v_obj);
}

static DLTensor *input_of(Runner *runner, size_t i) { return tensor_at(runner->plan_args, 1 + i); }

static DLTensor *output_of(Node *node, Runner *runner, size_t i) {
  return tensor_at(runner->main_args, runner->main_args->size - node->outputs + i);
}

static void set_shape(DLTensor *tensor, const int64_t *shape) {
  uint64_t stride = 1;
  for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
    tensor->shape[axis] = shape[axis];
    if (tensor->strides) tensor->strides[axis] = stride;
    stride *= shape[axis];
  }
}

static size_t bytes_of(const DLTensor *tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

/* ---- The steps of a run ---- */

static OrtStatus *acquire_runner(Node *node, Variant *variant, int64_t variant_number,
                                 Runner **acquired) {
  for (;;) {
    for (Runner *runner = variant->runners; runner; runner = runner->next) {
      if (atomic_exchange(&runner->busy, true)) continue;
      *acquired = runner;
      return NULL;
    }
    TRY(CALL_PYTHON(node->provider, ADD_RUNNER, node->number, variant_number, (intptr_t)variant));
  }
}

static OrtStatus *bind_inputs(Node *node, Runner *runner, OrtKernelContext *context,
                              bool *ranks_match) {
  *ranks_match = false;
  for (size_t i = 0; i < node->inputs; i++) {
    OrtValue *value = NULL;
    int type;
    const int64_t *shape;
    size_t rank;
    TRY(KernelContext_GetInput(context, node->ports[i].ort_index, &value));
    if (!value) return CreateStatus(ORT_FAIL, "[tvm_ep] an input has no value");
    TRY(GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    if (type != node->ports[i].onnx_type)
      return CALL_PYTHON(node->provider, RAISE_WRONG_TYPE, node->number, i, (intptr_t)context);

    DLTensor *input = input_of(runner, i);
    if (rank != (size_t)input->ndim) return NULL;
    set_shape(input, shape);
    TRY(GetTensorData(value, &input->data));
  }
  *ranks_match = true;
  return NULL;
}

static OrtStatus *bind_outputs(Node *node, Runner *runner, OrtKernelContext *context) {
  const int64_t *shape = runner->table + OUTPUT_DIMS;
  for (size_t i = 0; i < node->outputs; i++) {
    DLTensor *output = output_of(node, runner, i);
    OrtValue *value = NULL;
    size_t index = node->ports[node->inputs + i].ort_index;
    TRY(KernelContext_GetOutput(context, index, shape, output->ndim, &value));
    TRY(GetTensorData(value, &output->data));
    set_shape(output, shape);
    shape += output->ndim;
  }
  return NULL;
}

/* IOBinding lets a caller bind one array as both an input and an output, such as an RNN's state.
 * A kernel could then overwrite what a later one reads. */
static bool outputs_overlap_inputs(Node *node, Variant *variant, Runner *runner) {
  uintptr_t starts[node->inputs + 1], ends[node->inputs + 1];
  for (size_t i = 0; i < node->inputs; i++) {
    starts[i] = (uintptr_t)input_of(runner, i)->data;
    ends[i] = starts[i] + bytes_of(input_of(runner, i));
  }
  for (size_t j = 0; j < node->outputs; j++) {
    DLTensor *output = output_of(node, runner, j);
    uintptr_t start = (uintptr_t)output->data, end = start + bytes_of(output);
    size_t overlaps = 0;
    for (size_t i = 0; i < node->inputs; i++) overlaps += (start < ends[i]) & (starts[i] < end);
    int twin = variant->in_place[j];
    bool is_in_place = twin >= 0 && starts[twin] == start && ends[twin] == end;
    if (overlaps > is_in_place) return true;
  }
  return false;
}

static OrtStatus *call_main(Runner *runner, Arena *arena, OrtKernelContext *context) {
  DLTensor *memory = tensor_at(runner->main_args, 1);
  memory->data = arena->data;
  memory->shape[0] = runner->table[ARENA_BYTES];

  threads_enter(context, (int)runner->table[TASKS]);
  OrtStatus *status =
      call_function(runner->main, runner->main_args->data, runner->main_args->size, NULL);
  threads_leave();
  return status;
}

/* Without zero copy, the kernels write behind the arena's planned part, and we copy from there. */
static OrtStatus *call_main_and_copy(Node *node, Runner *runner, Arena *arena,
                                     OrtKernelContext *context) {
  void *destinations[node->outputs + 1];
  char *staging = arena->data + aligned(runner->table[ARENA_BYTES]);
  for (size_t i = 0; i < node->outputs; i++) {
    DLTensor *output = output_of(node, runner, i);
    destinations[i] = output->data;
    output->data = staging;
    staging += aligned(bytes_of(output));
  }
  TRY(call_main(runner, arena, context));
  for (size_t i = 0; i < node->outputs; i++) {
    DLTensor *output = output_of(node, runner, i);
    if (bytes_of(output) > 0) memcpy(destinations[i], output->data, bytes_of(output));
  }
  return NULL;
}

static OrtStatus *execute(Node *node, Variant *variant, Runner *runner, OrtKernelContext *context) {
  if (runner->table[ARENA_BYTES] < 0) return out_of_memory(SIZE_MAX); /* the size overflowed */
  TRY(bind_outputs(node, runner, context));
  bool copy = !node->zero_copy || outputs_overlap_inputs(node, variant, runner);

  size_t bytes = aligned(runner->table[ARENA_BYTES]);
  for (size_t i = 0; copy && i < node->outputs; i++)
    bytes += aligned(bytes_of(output_of(node, runner, i)));
  Arena *arena = arena_acquire(&node->provider->arenas, bytes);
  if (!arena) return out_of_memory(bytes);

  OrtStatus *status =
      copy ? call_main_and_copy(node, runner, arena, context) : call_main(runner, arena, context);
  arena_release(arena);
  atomic_store_explicit(&node->latest_table, runner->table, memory_order_relaxed);
  return status;
}

/* Leaves `fits` false, and does nothing, if the inputs are not for this variant. */
static OrtStatus *try_variant(Node *node, Variant *variant, int64_t variant_number, Runner *runner,
                              OrtKernelContext *context, bool *fits) {
  TRY(bind_inputs(node, runner, context, fits));
  if (!*fits) return NULL;

  int64_t *table = runner->table;
  TRY(call_function(runner->plan, runner->plan_args->data, runner->plan_args->size, NULL));
  bool planned = table[FAULT] == 0;
  if (planned) TRY(execute(node, variant, runner, context));
  if (table[FAULT] == 0) return NULL;

  if (!planned && variant->is_guard[table[FAULT] - 1]) {
    *fits = false;
    return NULL;
  }
  return CALL_PYTHON(node->provider, RAISE_FAULT, node->number, variant_number, table[FAULT] - 1,
                     table[FAULT_VALUE], planned ? 0 : (intptr_t)context);
}

static OrtStatus *compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context) {
  Node *node = (Node *)info;
  _Atomic(Variant *) *link = &node->variants;
  for (int64_t number = 0;; number++) {
    /* Python either adds a variant or fails, so this loop ends. */
    if (!*link)
      TRY(CALL_PYTHON(node->provider, ADD_VARIANT, node->number, number, (intptr_t)context));
    Variant *variant = *link;
    if (!variant) return CreateStatus(ORT_FAIL, "[tvm_ep] loading a variant was interrupted");

    Runner *runner;
    bool fits;
    TRY(acquire_runner(node, variant, number, &runner));
    OrtStatus *status = try_variant(node, variant, number, runner, context, &fits);
    atomic_store_explicit(&runner->busy, false, memory_order_release);
    if (status || fits) return status;
    link = &variant->next;
  }
}

/* ---- Making and freeing nodes. What Python calls returns NULL if memory runs out. ---- */

/* By now ORT has freed its copy of the weights, but glibc would keep many of those pages. */
static void return_freed_memory(Provider *provider) {
#ifdef __GLIBC__
  if (!provider->has_trimmed) malloc_trim(0);
#endif
  provider->has_trimmed = true;
}

static OrtStatus *create_state(OrtNodeComputeInfo *info, void *context, void **state) {
  return_freed_memory(((Node *)info)->provider);
  *state = NULL;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *info, void *state) {}

EXPORT Node *tvm_ep_new_node(Provider *provider, int64_t number, bool zero_copy, size_t inputs,
                             size_t outputs, const Port *ports) {
  size_t port_bytes = (inputs + outputs) * sizeof *ports;
  Node *node = malloc(sizeof *node + port_bytes);
  if (!node) return NULL;
  OrtNodeComputeInfo ort = {ORT_API_VERSION, create_state, compute, release_state};
  *node = (Node){ort, provider, number, zero_copy, inputs, outputs};
  memcpy(node->ports, ports, port_bytes);
  return node;
}

/* Only one thread at a time may add to a node. */
EXPORT Variant *tvm_ep_add_variant(Node *node, const int *in_place, const bool *is_guard,
                                   size_t faults) {
  Variant *variant = calloc(1, sizeof *variant + node->outputs * sizeof *in_place + faults);
  if (!variant) return NULL;
  memcpy(variant->in_place, in_place, node->outputs * sizeof *in_place);
  variant->is_guard = memcpy(variant->in_place + node->outputs, is_guard, faults);

  _Atomic(Variant *) *link = &node->variants;
  while (*link) link = &(*link)->next;
  *link = variant;
  return variant;
}

EXPORT Runner *tvm_ep_add_runner(Variant *variant, TVMFFIObjectHandle plan, TVMFFIObjectHandle main,
                                 TVMFFIObjectHandle plan_args, TVMFFIObjectHandle main_args) {
  Runner *runner = calloc(1, sizeof *runner);
  if (!runner) return NULL;
  runner->plan = plan;
  runner->main = main;
  runner->plan_args = FIELDS(TVMFFISeqCell, plan_args);
  runner->main_args = FIELDS(TVMFFISeqCell, main_args);
  runner->table = tensor_at(runner->plan_args, 0)->data;
  while (!atomic_compare_exchange_weak(&variant->runners, &runner->next, runner)) continue;
  return runner;
}

EXPORT int64_t *tvm_ep_latest_table(Node *node) { return node->latest_table; }

static void free_variant(Variant *variant) {
  for (Runner *runner = variant->runners, *next; runner; runner = next) {
    next = runner->next;
    free(runner);
  }
  free(variant);
}

EXPORT void tvm_ep_free_node(Node *node) {
  for (Variant *variant = node->variants, *next; variant; variant = next) {
    next = variant->next;
    free_variant(variant);
  }
  free(node);
}
