/* A run of one fused node: find the variant whose guards hold, let it plan, get the outputs from
 * ORT, and call it. runtime/program/program.py gives the calling convention.
 *
 * A run takes no lock. It calls Python only for something that is not there yet: a variant, or a
 * VM or late weights for one more concurrent run. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "plugin/plugin.h"

typedef struct {
  Node *node;
  Variant *variant;
  Runner *runner;
  OrtKernelContext *context;
  uint32_t options_number; /* see controls.c */
} Run;

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
static size_t bytes_in(struct Span span) { return span.end - span.start; }

static struct Span span_of(void *data, const Port *port, const int64_t *shape) {
  size_t bytes = port->item_bytes;
  for (size_t axis = 0; axis < port->rank; axis++) bytes *= shape[axis];
  return (struct Span){data, (char *)((uintptr_t)data + bytes)};
}

static OrtStatus *read_input(Node *node, OrtKernelContext *context, size_t i, int *type,
                             size_t *rank, Argument *input) {
  OrtValue *value = NULL;
  TRY(KernelContext_GetInput(context, node->ort_indexes[i], &value));
  if (!value) return failure(ORT_FAIL, "an input has no value");
  TRY(GetTensorElementTypeAndShapeDataReference(value, type, &input->shape, rank));
  return GetTensorData(value, &input->data);
}

/* ---- Errors ---- */

typedef struct {
  char text[4096];
} Shapes;

#define APPEND(text, ...) snprintf(text + strlen(text), sizeof text - strlen(text), __VA_ARGS__)

static Shapes describe_inputs(Node *node, const Entry *entry, OrtKernelContext *context) {
  Shapes shapes = {" (with the shapes "};
  for (size_t i = 0, rank; i < node->input_count; i++) {
    Argument input;
    if (!succeeded(read_input(node, context, i, &(int){0}, &rank, &input))) break;
    APPEND(shapes.text, "%s%s: [", i ? ", " : "", entry->ports[i].name);
    for (size_t axis = 0; axis < rank; axis++)
      APPEND(shapes.text, "%s%" PRId64, axis ? ", " : "", input.shape[axis]);
    APPEND(shapes.text, "]");
  }
  APPEND(shapes.text, ")");
  return shapes;
}

/* A fault of the plan is about the inputs' shapes, so its message lists them. */
static OrtStatus *report_fault(Run *run, const Fault *fault, bool is_of_plan) {
  char value[24] = "";
  if (fault->has_value) APPEND(value, "%" PRId64, run->runner->table[FAULT_VALUE]);
  Shapes shapes = {""};
  if (is_of_plan) shapes = describe_inputs(run->node, run->variant->entry, run->context);
  return failure(ORT_INVALID_ARGUMENT, "%s%s%s%s", fault->before_value, value, fault->after_value,
                 shapes.text);
}

static const char *type_name(size_t onnx_type) {
  static const char *const NAMES[] = {
      "undefined", "float32", "uint8",   "int8",    "uint16", "int16",  "int32",
      "int64",     "string",  "bool",    "float16", "double", "uint32", "uint64"};
  return onnx_type < COUNT(NAMES) ? NAMES[onnx_type] : "another type";
}

static OrtStatus *report_no_variant(Node *node, OrtKernelContext *context) {
  return failure(ORT_INVALID_ARGUMENT,
                 "the context model has no code for these inputs%s, and this process cannot "
                 "compile. If they are valid, run `tvm-ep compile MODEL.onnx -o DIR "
                 "-O input_names=NAMES -O input_shapes=SHAPES` for them",
                 describe_inputs(node, node->variants[0].entry, context).text);
}

/* ---- The stages of a run ---- */

static OrtStatus *bind_inputs(Run *run, bool *ranks_match) {
  *ranks_match = false;
  for (size_t i = 0, rank; i < run->node->input_count; i++) {
    const Port *port = run->variant->entry->ports + i;
    Argument *input = run->runner->arguments + FIRST_INPUT + i;
    int type;
    TRY(read_input(run->node, run->context, i, &type, &rank, input));
    if (type != port->onnx_type) /* ORT checks a run's inputs, but not add_initializer's */
      return failure(ORT_INVALID_ARGUMENT, "'%s' is %s, and the model has it as %s", port->name,
                     type_name(type), type_name(port->onnx_type));
    if (rank != port->rank) return NULL;
    run->runner->spans[i] = span_of(input->data, port, input->shape);
  }
  *ranks_match = true;
  return NULL;
}

static OrtStatus *get_outputs(Run *run) {
  Node *node = run->node;
  const int64_t *shape = run->runner->table + OUTPUT_DIMS;
  for (size_t i = node->input_count; i < node->input_count + node->output_count; i++) {
    const Port *port = run->variant->entry->ports + i;
    OrtValue *value = NULL;
    void *data = NULL;
    if (node->ort_indexes[i] >= 0) {
      TRY(KernelContext_GetOutput(run->context, node->ort_indexes[i], shape, port->rank, &value));
      if (!port->texts) TRY(GetTensorData(value, &data)); /* strings are always staged */
    }
    run->runner->spans[i] = span_of(data, port, shape);
    shape += port->rank;
  }
  return NULL;
}

/* Whether kernels must write an output apart from ORT's memory.
 *
 * IOBinding lets a caller bind one array as both an input and an output, such as an RNN's state.
 * A kernel could then overwrite what a later one reads, unless the code was made for that. */
static bool must_stage(Run *run, size_t output) {
  const struct Span *spans = run->runner->spans;
  size_t inputs = run->node->input_count, port = inputs + output;
  uintptr_t start = (uintptr_t)spans[port].start, end = (uintptr_t)spans[port].end;
  if (!start || !run->node->provider->zero_copy) return true;
  size_t overlaps = 0, twin = run->variant->entry->ports[port].in_place;
  for (size_t i = 0; i < inputs; i++)
    overlaps += (start < (uintptr_t)spans[i].end) & ((uintptr_t)spans[i].start < end);
  bool is_in_place = twin && memcmp(spans + twin - 1, spans + port, sizeof *spans) == 0;
  return overlaps > is_in_place;
}

static bool run_on_pool(void *run, void (*worker)(void *, size_t), size_t count, void *argument) {
  return succeeded(KernelContext_ParallelFor(((Run *)run)->context, worker, count, 0, argument));
}

static bool should_stop(void *run) { return controls_should_stop(((Run *)run)->options_number); }

static OrtStatus *call_main(Run *run) {
  Provider *provider = run->node->provider;
  Services services = {run, run_on_pool, should_stop, provider->cores};
  run->options_number = controls_enter(provider, run->context);
  Outcome outcome =
      entry_run(run->variant->entry, &run->runner->vm, run->runner->arguments, &services);
  if (outcome == STOPPED)
    return failure(ORT_FAIL, "Exiting due to terminate flag being set to true.");
  return outcome == FINISHED ? NULL : failure(ORT_FAIL, "a kernel could not be launched");
}

/* Gives ORT the outputs that are strings. Each staged position becomes the address of its text. */
static OrtStatus *fill_strings(Run *run, const Argument *outputs) {
  const Entry *entry = run->variant->entry;
  const int64_t *shape = run->runner->table + OUTPUT_DIMS;
  for (size_t i = entry->input_count; i < entry->input_count + entry->output_count; i++) {
    const Port *port = entry->ports + i;
    if (port->texts && run->node->ort_indexes[i] >= 0) {
      union { uint64_t position; const char *text; } *items = outputs[i - entry->input_count].data;
      size_t count = bytes_in(run->runner->spans[i]) / sizeof *items;
      for (size_t k = 0; k < count; k++)
        items[k].text = items[k].position < port->text_count ? port->texts[items[k].position] : "";
      OrtValue *value = NULL;
      TRY(KernelContext_GetOutput(run->context, run->node->ort_indexes[i], shape, port->rank,
                                  &value));
      TRY(FillStringTensor(value, &items->text, count));
    }
    shape += port->rank;
  }
  return NULL;
}

/* An output that kernels may not write in ORT's memory is staged behind the planned arena. */
static OrtStatus *execute(Run *run) {
  const Entry *entry = run->variant->entry;
  Runner *runner = run->runner;
  if (runner->table[ARENA_BYTES] < 0) return out_of_memory(SIZE_MAX); /* the size overflowed */
  TRY(get_outputs(run));

  const struct Span *spans = runner->spans + entry->input_count;
  Argument *outputs = runner->arguments + FIRST_INPUT + entry->input_count + entry->weight_count;
  size_t planned = aligned(runner->table[ARENA_BYTES]), bytes = planned;
  for (size_t i = 0; i < entry->output_count; i++) {
    outputs[i].data = must_stage(run, i) ? NULL : spans[i].start;
    size_t staged = outputs[i].data ? 0 : aligned(bytes_in(spans[i]));
    if (staged > SIZE_MAX - bytes) return out_of_memory(SIZE_MAX);
    bytes += staged;
  }
  Arena *arena = arena_acquire(&run->node->provider->arenas, bytes);
  if (!arena) return out_of_memory(bytes);

  char *staging = arena->data + planned;
  runner->arguments[ARENA].data = arena->data;
  for (size_t i = 0; i < entry->output_count; i++) {
    if (outputs[i].data) continue;
    outputs[i].data = staging;
    staging += aligned(bytes_in(spans[i]));
  }
  OrtStatus *status = call_main(run);
  bool has_results = !status && runner->table[FAULT] == 0;
  for (size_t i = 0; has_results && i < entry->output_count; i++)
    if (spans[i].start && outputs[i].data != spans[i].start)
      memcpy(spans[i].start, outputs[i].data, bytes_in(spans[i]));
  if (has_results) status = fill_strings(run, outputs);
  arena_release(arena);

  atomic_store_explicit(&run->variant->latest, runner, memory_order_release);
  atomic_store_explicit(&run->variant->last_run, ++run->node->runs, memory_order_relaxed);
  return status;
}

/* Leaves `fits` false, and does nothing, if the inputs are not for this variant. */
static OrtStatus *plan_and_execute(Run *run, bool *fits) {
  TRY(bind_inputs(run, fits));
  if (!*fits) return NULL;

  const Entry *entry = run->variant->entry;
  const int64_t *table = run->runner->table;
  entry_plan(entry, run->runner->arguments);
  bool planned = table[FAULT] == 0;
  if (planned) TRY(execute(run));
  if (table[FAULT] == 0) return NULL;

  if ((size_t)table[FAULT] > entry->fault_count) return failure(ORT_FAIL, "compiled code failed");
  const Fault *fault = entry->faults + table[FAULT] - 1;
  *fits = planned || !fault->is_guard;
  return *fits ? report_fault(run, fault, !planned) : NULL;
}

static OrtStatus *try_variant(Node *node, Variant *variant, OrtKernelContext *context, bool *fits) {
  Run run = {node, variant, NULL, context};
  bool is_open = variant->users++ >= 0;
  OrtStatus *status =
      is_open ? variant_acquire_runner(node, variant, context, &run.runner) : NULL;
  if (run.runner) {
    status = plan_and_execute(&run, fits);
    atomic_store_explicit(&run.runner->busy, false, memory_order_release);
  }
  variant->users--;
  return status;
}

OrtStatus *compute(Node *node, OrtKernelContext *context) {
  for (;;) { /* Python either adds a variant or fails, so this ends */
    int64_t added = node->added;
    for (int64_t i = 0; i < added && i < MOST_VARIANTS; i++) {
      bool fits = false;
      TRY(try_variant(node, node->variants + i, context, &fits));
      if (fits) return NULL;
    }
    if (!node->provider->python) return report_no_variant(node, context);
    TRY(CALL_PYTHON(node->provider, ADD_VARIANT, node->number, added, (intptr_t)context));
    if (node->added == added) return failure(ORT_FAIL, "loading a variant was interrupted");
  }
}
