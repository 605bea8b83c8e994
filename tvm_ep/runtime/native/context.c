/* Running the stored code of EPContext nodes. Their inputs and outputs count by position, so a
 * model may be renamed, merged or pruned. */
#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

static OrtStatus *refuse(const Held *held, const Problem *problem) {
  const char *what = held ? held->description : "the context model";
  return failure(ORT_INVALID_GRAPH, "cannot use %s: %s", what, problem->text);
}

/* ---- Payloads ---- */

static bool leaves_folder(const char *name) {
  char padded[PATH_MAX + 2];
  snprintf(padded, sizeof padded, "/%s/", name);
  return !*name || *name == '/' || strlen(name) >= PATH_MAX || strstr(padded, "/../");
}

static Payload *map_beside(const char *model, const char *name, Problem *problem) {
  if (!model || !*model)
    return complain(problem, "the model was given as bytes; set ep.context_file_path to the path "
                             "that it had"), NULL;
  if (leaves_folder(name)) return complain(problem, "its path leaves the model's folder"), NULL;
  const char *slash = strrchr(model, '/');
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - model) : 0, model, name);
  return payload_map(path, problem);
}

static OrtStatus *open_payload(Provider *provider, const OrtGraph *graph, const OrtNode *node) {
  const char *model;
  TRY(Graph_GetModelPath(graph, &model));
  if (!model || !*model) model = GetKeyValue(provider->config, "ep.context_file_path");
  size_t size;
  char *content = read_string(node, "ep_cache_context", &size);
  Held *held = malloc(sizeof *held + PATH_MAX);
  if (!content || !held) return free(content), free(held), out_of_memory(size);

  Problem problem;
  if (read_switch(node, "embed_mode")) {
    snprintf(held->description, PATH_MAX, "the embedded context");
    held->payload = payload_adopt(content, size, &problem);
  } else {
    snprintf(held->description, PATH_MAX, "the context file %s", content);
    held->payload = map_beside(model, content, &problem);
    free(content);
  }
  OrtStatus *status = held->payload ? NULL : refuse(held, &problem);
  if (status) return free(held), status;
  held->next = provider->payloads;
  provider->payloads = held;
  return NULL;
}

void release_payloads(Provider *provider) {
  for (Held *held; (held = provider->payloads); free(held)) {
    provider->payloads = held->next;
    payload_release(held->payload);
  }
}

/* ---- One node ---- */

typedef struct {
  Manifest manifest;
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
  if (lists[0].count != entry->input_count || lists[1].count > entry->output_count)
    return complain(problem,
                    "its EPContext node has other inputs or outputs than it was made with");
  for (size_t i = 0; i < lists[0].count + lists[1].count; i++) {
    bool is_input = i < lists[0].count;
    const void *info = is_input ? lists[0].items[i] : lists[1].items[i - lists[0].count];
    int type = info ? element_type_of(info) : 0;
    if (is_input && !info) return complain(problem, "its EPContext node lacks an input");
    if (type != entry->ports[i].onnx_type && type != 0) /* a run checks an unknown one */
      return complain(problem, "the model gives '%s' another type than it was made with",
                      name_of(info));
  }
  return true;
}

/* ORT no longer knows these names, and would ignore an override without a word. It has no getter
 * for overrides, but a copy of the options refuses to be given the same name again. */
static OrtStatus *refuse_overrides(Provider *provider, Reader names) {
  enum { UINT8 = 2 };
  void *options = NULL, *cpu = NULL, *probe = NULL;
  char byte = 0;
  OrtStatus *status = CloneSessionOptions(provider->options, &options);
  if (!status) status = CreateCpuMemoryInfo(ORT_DEVICE_ALLOCATOR, 0, &cpu);
  if (!status) status = CreateTensorWithDataAsOrtValue(cpu, &byte, 1, NULL, 0, UINT8, &probe);
  for (size_t left = read_count(&names); left > 0 && !status; left--) {
    const char *name = read_text(&names);
    if (*name && !succeeded(AddInitializer(options, name, probe)))
      status = failure(ORT_INVALID_ARGUMENT, "AddInitializer cannot override '%s', which is packed "
                                             "into the context model", name);
  }
  if (options) ReleaseSessionOptions(options);
  if (probe) ReleaseValue(probe);
  if (cpu) ReleaseMemoryInfo(cpu);
  return status;
}

/* `notes` has two names with a space between: of Python's record, and of our manifest. */
static OrtStatus *load_notes(Provider *provider, const char *notes, Context *context) {
  const char *space = strchr(notes, ' '), *name = space ? space + 1 : "";
  Held *held = provider->payloads;
  while (held && !archive_has(payload_archive(held->payload), name)) held = held->next;
  if (!held)
    return refuse(provider->payloads, &(Problem){"it lacks this model's partitions, so it is from "
                                                 "another model or group, or was rebuilt since"});
  Archive *archive = payload_archive(held->payload);
  Problem problem;
  if (!manifest_load(archive, name, &context->manifest, &problem) ||
      !check_ports(context, &problem))
    return refuse(held, &problem);
  context->origin = (Origin){archive->file, context->manifest.target};
  snprintf(context->origin.record, sizeof context->origin.record, "%s", notes);
  return NULL;
}

static OrtStatus *read_context(Provider *provider, const OrtNode *node, Context *context) {
  TRY(list_of(node, NODE_INPUTS, context->ports));
  TRY(list_of(node, NODE_OUTPUTS, context->ports + 1));
  size_t size;
  char *notes = read_string(node, "notes", &size);
  OrtStatus *status = notes ? load_notes(provider, notes, context) : out_of_memory(size);
  free(notes);
  return status;
}

/* ORT numbers a fused node's inputs and outputs in its own order, and drops unread outputs. */
static OrtStatus *find_indexes(const List *ours, size_t count, const OrtNode *fused,
                               enum ListKind kind, int64_t *indexes) {
  List theirs;
  OrtStatus *status = list_of(fused, kind, &theirs);
  for (size_t i = 0; i < count && !status; i++) {
    const char *name = i < ours->count ? name_of(ours->items[i]) : "";
    indexes[i] = -1;
    for (size_t j = 0; j < theirs.count && *name; j++)
      if (strcmp(name_of(theirs.items[j]), name) == 0) indexes[i] = j;
  }
  free(theirs.items);
  return status;
}

static OrtStatus *make_node(Provider *provider, Context *context, const OrtNode *fused,
                            Node **made) {
  Manifest *manifest = &context->manifest;
  size_t inputs = manifest->entries[0]->input_count, outputs = manifest->entries[0]->output_count;
  int64_t indexes[inputs + outputs + 1];
  TRY(find_indexes(context->ports, inputs, fused, NODE_INPUTS, indexes));
  TRY(find_indexes(context->ports + 1, outputs, fused, NODE_OUTPUTS, indexes + inputs));
  int64_t number = provider->nodes ? provider->nodes->number + 1 : 0;
  Node *node = *made = tvm_ep_new_node(provider, number, inputs, outputs, indexes);
  if (!node) return out_of_memory(sizeof *node);
  node->origin = context->origin;
  node->origin.input_count = inputs;
  node->origin.ort_indexes = node->ort_indexes;

  bool are_added = true;
  for (size_t i = 0; i < manifest->count; i++)
    are_added &= node_add_variant(node, manifest->entries[i], NULL, &(int64_t){0});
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
    if (read_switch(nodes->items[i], "main_context"))
      TRY(open_payload(provider, graph, nodes->items[i]));

  for (size_t i = 0; i < nodes->count; i++) {
    Context context = {0};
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

  payloads_lock();
  if (!status && nodes.count > 0) status = check_all(provider, graph, &nodes);
  if (status && !provider->nodes) release_payloads(provider);
  payloads_unlock();

  for (size_t i = 0; i < nodes.count && !status; i++)
    status = EpGraphSupportInfo_AddNodesToFuse(support, nodes.items + i, 1, NULL);
  free(nodes.items);
  return status;
}

OrtStatus *tvm_ep_load_contexts(Provider *provider, const OrtGraph **graphs, const OrtNode **fused,
                                size_t count, Node **nodes) {
  OrtStatus *status = NULL;
  payloads_lock();
  for (size_t i = 0; i < count && !status; i++) {
    Context context = {0};
    List inside;
    status = list_of(graphs[i], GRAPH_NODES, &inside);
    if (!status) status = read_context(provider, inside.items[0], &context);
    if (!status) status = make_node(provider, &context, fused[i], nodes + i);
    free(inside.items);
    free_context(&context);
  }
  payloads_unlock();
  return status;
}
