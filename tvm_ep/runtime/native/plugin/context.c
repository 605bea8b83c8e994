/* Running the stored code of EPContext nodes. Their inputs and outputs count by position, so a
 * model may be renamed, merged or pruned. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

/* ---- One node ---- */

typedef struct {
  int64_t target; /* the one that is asked for, or ANY_TARGET */
  Manifest manifest;
  Problem problem;
  Origin origin;
  List ports[2]; /* the EPContext node's inputs and outputs */
} Context;

static void free_context(Context *context) {
  for (size_t i = 0; i < context->manifest.count; i++) entry_free(context->manifest.entries[i]);
  free(context->ports[0].items);
  free(context->ports[1].items);
}

/* Kernels trust their tensors' types, so the model must have those of the stored code. */
static bool check_ports(const Context *context, Problem *problem) {
  const Entry *entry = context->manifest.entries[0];
  const List *lists = context->ports;
  size_t input_count = entry->input_count;
  if (lists[0].count != input_count + context->manifest.late_count ||
      lists[1].count > entry->output_count)
    return complain(problem,
                    "its EPContext node has other inputs or outputs than it was made with");
  for (size_t i = 0; i < lists[0].count + lists[1].count; i++) {
    bool is_input = i < lists[0].count;
    const void *info = is_input ? lists[0].items[i] : lists[1].items[i - lists[0].count];
    if (is_input && !info) return complain(problem, "its EPContext node lacks an input");
    if (is_input && i >= input_count) continue; /* Python checks a late weight */
    const Port *port = entry->ports + (is_input ? i : i - lists[0].count + input_count);
    int type = info ? element_type_of(info) : 0;
    if (type != port->onnx_type && type != 0) /* a run checks an unknown one */
      return complain(problem, "the model gives '%s' another type than it was made with",
                      name_of(info));
  }
  return true;
}

/* ORT no longer knows these names, and would ignore an override without a word. */
static OrtStatus *refuse_overrides(Provider *provider, Reader names) {
  void *options;
  TRY(CloneSessionOptions(provider->options, &options));
  OrtStatus *status = NULL;
  for (size_t left = read_count(&names); left > 0 && !status; left--) {
    const char *name = read_text(&names);
    if (*name && is_overridden(options, name))
      status = failure(ORT_INVALID_ARGUMENT, "AddInitializer cannot override '%s', which is packed "
                                             "into the context model", name);
  }
  ReleaseSessionOptions(options);
  return status;
}

/* Format 1 has no manifests, so an archive of it is taken to be the one, and is then refused. */
static bool has_manifest(const Held *held, const char *name) {
  const Archive *archive = payload_archive(held->payload);
  return *name ? archive_has(archive, name) : archive->version == 1;
}

/* `notes` has two names with a space between: of Python's record, and of our manifest. */
static OrtStatus *load_notes(Provider *provider, const char *notes, Context *context) {
  const char *space = strchr(notes, ' '), *name = space ? space + 1 : "";
  Held *held = provider->payloads;
  while (held && !has_manifest(held, name)) held = held->next;
  if (!held)
    return refuse(provider->payloads, &(Problem){"it lacks this model's partitions, so it is from "
                                                 "another model or group, or was rebuilt since"});
  Manifest *manifest = &context->manifest;
  Problem *problem = &context->problem;
  host_lock();
  bool is_loaded =
      manifest_load(payload_archive(held->payload), name, context->target, manifest, problem);
  host_unlock();
  if (is_loaded && *manifest->needs_python && !provider->python)
    is_loaded = complain(problem, "%s", manifest->needs_python);
  if (!is_loaded || !check_ports(context, problem)) return refuse(held, problem);
  context->origin = (Origin){manifest->target};
  snprintf(context->origin.record, sizeof context->origin.record, "%s", notes);
  return NULL;
}

static OrtStatus *read_context(Provider *provider, const OrtNode *node, Context *context) {
  TRY(list_of(node, NODE_INPUTS, context->ports));
  TRY(list_of(node, NODE_OUTPUTS, context->ports + 1));
  char *notes = read_string(node, "notes");
  OrtStatus *status = notes ? load_notes(provider, notes, context) : out_of_memory(NAME_BYTES);
  free(notes);
  return status;
}

/* ORT numbers a fused node's inputs and outputs in its own order, and drops unread outputs. */
static OrtStatus *find_indexes(const List *ours, size_t first, size_t count, const OrtNode *fused,
                               enum ListKind kind, int64_t *indexes) {
  List theirs;
  OrtStatus *status = list_of(fused, kind, &theirs);
  for (size_t i = 0; i < count && !status; i++) {
    const char *name = first + i < ours->count ? name_of(ours->items[first + i]) : "";
    indexes[i] = -1;
    for (size_t j = 0; j < theirs.count && *name; j++)
      if (strcmp(name_of(theirs.items[j]), name) == 0) indexes[i] = j;
  }
  free(theirs.items);
  return status;
}

static OrtStatus *make_node(Provider *provider, Context *context, const OrtNode *fused,
                            int64_t number, Node **made) {
  Manifest *manifest = &context->manifest;
  size_t inputs = manifest->entries[0]->input_count, outputs = manifest->entries[0]->output_count;
  size_t late = manifest->late_count, count = inputs + outputs + late;
  int64_t *indexes = calloc(count + 1, sizeof *indexes);
  if (!indexes) return out_of_memory(count * sizeof *indexes);
  const List *ports = context->ports;
  OrtStatus *status = find_indexes(ports, 0, inputs, fused, NODE_INPUTS, indexes);
  if (!status) status = find_indexes(ports + 1, 0, outputs, fused, NODE_OUTPUTS, indexes + inputs);
  if (!status)
    status = find_indexes(ports, inputs, late, fused, NODE_INPUTS, indexes + count - late);
  Node *node = status ? NULL : tvm_ep_new_node(provider, number, inputs, outputs, indexes, count);
  free(indexes);
  if (!node) return status ? status : out_of_memory(sizeof *node);
  node->origin = context->origin;
  node->origin.ort_indexes = node->ort_indexes;
  *made = node;

  bool are_added = true, needs_python = *manifest->needs_python;
  for (size_t i = 0; i < manifest->count; i++)
    are_added &= variant_add(node, manifest->entries[i], needs_python, &(int64_t){0});
  manifest->count = 0;
  return are_added ? NULL : failure(ORT_INVALID_GRAPH, "the context model is malformed");
}

/* ---- ORT's two calls ---- */

static OrtStatus *check_all(Provider *provider, const OrtGraph *graph, const List *nodes) {
  if (!provider->is_trusting)
    return failure(ORT_INVALID_GRAPH,
                   "a context model holds native code, and this process cannot compile its graph "
                   "instead. If you trust it, set the provider option trust_context=true; or make "
                   "your own with `tvm-ep compile MODEL.onnx -o DIR`");
  for (size_t i = 0; i < nodes->count; i++)
    TRY(tvm_ep_hold_payload(provider, graph, nodes->items[i]));

  for (size_t i = 0; i < nodes->count; i++) {
    Context context = {ANY_TARGET};
    OrtStatus *status = read_context(provider, nodes->items[i], &context);
    if (!status) status = refuse_overrides(provider, context.manifest.packed_weights);
    free_context(&context);
    TRY(status);
  }
  return NULL;
}

OrtStatus *tvm_ep_claim_contexts(Provider *provider, const OrtGraph *graph, void *support,
                                 size_t *claimed) {
  List nodes;
  OrtStatus *status = list_of(graph, GRAPH_NODES, &nodes);
  *claimed = 0;
  for (size_t i = 0; i < nodes.count && !status; i++)
    if (is_our_context(nodes.items[i])) nodes.items[(*claimed)++] = nodes.items[i];
  nodes.count = *claimed;

  if (!status && nodes.count > 0) status = check_all(provider, graph, &nodes);
  for (size_t i = 0; i < nodes.count && !status; i++)
    status = EpGraphSupportInfo_AddNodesToFuse(support, nodes.items + i, 1, NULL);
  free(nodes.items);
  return status;
}

/* Loads the one EPContext node in `graph`. With `why_stale`, code that cannot run here is no error:
 * that says why, and `made` is left as it is. */
EXPORT OrtStatus *tvm_ep_load_context(Provider *provider, const OrtGraph *graph,
                                      const OrtNode *fused, int64_t number, int64_t target,
                                      Node **made, Problem *why_stale) {
  Context context = {target};
  List inside;
  OrtStatus *status = list_of(graph, GRAPH_NODES, &inside);
  if (!status) status = read_context(provider, inside.items[0], &context);
  if (!status) status = make_node(provider, &context, fused, number, made);
  if (status && why_stale && context.manifest.is_stale) {
    ReleaseStatus(status);
    status = NULL;
    *why_stale = context.problem;
  }
  free(inside.items);
  free_context(&context);
  return status;
}

OrtStatus *tvm_ep_load_contexts(Provider *provider, const OrtGraph **graphs, const OrtNode **fused,
                                size_t count, Node **nodes) {
  for (size_t i = 0; i < count; i++) {
    int64_t number = provider->nodes ? provider->nodes->number + 1 : 0;
    TRY(tvm_ep_load_context(provider, graphs[i], fused[i], number, ANY_TARGET, nodes + i, NULL));
  }
  return NULL;
}
