/* The provider that each session gets. In a process that has imported tvm_ep, Python decides what
 * it claims. In any other, it claims trusted context models and nothing else. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

/* ---- Claiming and compiling ----
 * After an error from CreateEp or GetCapability, ORT quietly runs the model on the CPU. Only
 * Compile's errors reach the caller. So we keep the error, claim any node, and fail in Compile. */

static OrtStatus *claim_any_node(const OrtGraph *graph, void *support) {
  List nodes;
  OrtStatus *status = list_of(graph, GRAPH_NODES, &nodes);
  for (size_t i = 0; i < nodes.count && !status; i++) {
    const char *owner = NULL;
    status = Node_GetEpName(nodes.items[i], &owner);
    if (status || (owner && *owner)) continue;
    status = EpGraphSupportInfo_AddNodesToFuse(support, nodes.items + i, 1, NULL);
    break;
  }
  free(nodes.items);
  return status;
}

static OrtStatus *claim_without_python(Provider *provider, const OrtGraph *graph, void *support) {
  const OrtNode *parent;
  size_t claimed;
  TRY(Graph_GetParentNode(graph, &parent));
  TRY(tvm_ep_claim_contexts(provider, graph, support, &claimed));
  if (claimed || parent || provider->nodes || provider->has_warned) return NULL;
  provider->has_warned = true;
  return Logger_LogMessage(provider->logger, ORT_WARNING,
                           "[tvm_ep] this model is left to the other providers, as only a process "
                           "that has imported tvm_ep can compile. Run `tvm-ep compile MODEL.onnx "
                           "-o DIR`, and load the model that it writes with trust_context=true",
                           HOST_TEXT("provider.c"), __LINE__, __func__);
}

static OrtStatus *get_capability(OrtEp *ep, const OrtGraph *graph, void *support) {
  Provider *provider = (Provider *)ep;
  void **outer = ort_switch(provider->api);
  if (!provider->failure)
    provider->failure =
        provider->python ? CALL_PYTHON(provider, GET_CAPABILITY, (intptr_t)graph, (intptr_t)support)
                         : claim_without_python(provider, graph, support);
  OrtStatus *status = provider->failure ? claim_any_node(graph, support) : NULL;
  ort_switch(outer);
  return status;
}

static OrtStatus *compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **nodes, OrtNode **contexts) {
  Provider *provider = (Provider *)ep;
  void **outer = ort_switch(provider->api);
  OrtStatus *status = provider->failure;
  provider->failure = NULL;
  if (!status)
    status = provider->python
                 ? CALL_PYTHON(provider, COMPILE, count, (intptr_t)graphs, (intptr_t)fused,
                               (intptr_t)nodes, (intptr_t)contexts)
                 : tvm_ep_load_contexts(provider, graphs, fused, count, (Node **)nodes);
  ort_switch(outer);
  return status;
}

/* The nodes go with the provider, as a report may still read them. */
static void release_nodes(OrtEp *ep, OrtNodeComputeInfo **nodes, size_t count) {}

static const char *get_name(const OrtEp *ep) { return ((const Provider *)ep)->name; }

static const char *get_compatibility(OrtEp *ep, const OrtGraph *graph) {
  const char *text = ((Provider *)ep)->compatibility;
  return text ? text : "";
}

EXPORT void tvm_ep_set_compatibility(Provider *provider, const char *text) {
  free(provider->compatibility);
  provider->compatibility = malloc(strlen(text) + 1);
  if (provider->compatibility) strcpy(provider->compatibility, text);
}

EXPORT bool tvm_ep_is_overridden(Provider *provider, const char *name) {
  return is_overridden(provider->probed, name);
}

/* ---- Around each run ----
 * A file is checked before a run, so that no state is changed by other weights, and after it, so
 * that no answer comes from them. */

static OrtStatus *on_run_start(OrtEp *ep, const OrtRunOptions *options) {
  Provider *provider = (Provider *)ep;
  void **outer = ort_switch(provider->api);
  OrtStatus *status = check_payloads(provider);
  if (!status) controls_start_run(provider, options); /* ORT ends only a run that has started */
  ort_switch(outer);
  return status;
}

static OrtStatus *on_run_end(OrtEp *ep, const OrtRunOptions *options, bool synchronise) {
  Provider *provider = (Provider *)ep;
  void **outer = ort_switch(provider->api);
  controls_end_run(provider, options);
  OrtStatus *status = check_payloads(provider);
  ort_switch(outer);
  return status;
}

/* ---- Its life ---- */

static void lower(char *text) {
  for (; *text; text++) *text = (char)tolower((unsigned char)*text);
}

static OrtStatus *read_flag(Provider *provider, const char *option, bool *flag) {
  char key[128], word[8] = "";
  snprintf(key, sizeof key, "ep.%s.%s", provider->name, option);
  lower(key);
  const char *text = GetKeyValue(provider->config, key);
  if (!text || sscanf(text, "%7s", word) < 1) return NULL;
  lower(word);
  *flag = !strcmp(word, "true") || !strcmp(word, "1");
  if (*flag || !strcmp(word, "false") || !strcmp(word, "0")) return NULL;
  return failure(ORT_INVALID_ARGUMENT,
                 "provider option %s cannot be '%s': it must be true or false", option, text);
}

/* `threads` is the size of the session's pool, or 0 if that is not known. */
EXPORT void tvm_ep_configure(Provider *provider, int threads, bool zero_copy, bool is_trusting) {
  const char *entry = GetKeyValue(provider->config, "session.intra_op_num_threads");
  if (threads <= 0 && entry) threads = atoi(entry);
  provider->tasks = threads > 0 ? threads : tvm_ep_usable_cores("");
  /* The pool's threads run where this one may, unless they are given cores of their own. */
  bool is_pinned = GetKeyValue(provider->config, "session.intra_op_thread_affinities");
  provider->cores = is_pinned || host_allowed_cores() < 1 ? provider->tasks : host_allowed_cores();
  provider->zero_copy = zero_copy;
  provider->is_trusting = is_trusting;
}

static OrtStatus *set_up(Provider *provider, void *session_options) {
  TRY(CloneSessionOptions(session_options, &provider->options));
  TRY(CloneSessionOptions(session_options, &provider->probed));
  TRY(GetSessionOptionsConfigEntries(session_options, &provider->config));
  TRY(python_create(provider, session_options));
  if (provider->python) return NULL;

  bool zero_copy = true, is_trusting = false;
  TRY(read_flag(provider, "set_output_zero_copy", &zero_copy));
  TRY(read_flag(provider, "trust_context", &is_trusting));
  tvm_ep_configure(provider, 0, zero_copy, is_trusting);
  return NULL;
}

OrtStatus *create_provider(const char *name, void *session_options, void *logger, OrtEp **ep) {
  Provider *provider = calloc(1, sizeof *provider);
  if (!provider) return out_of_memory(sizeof *provider);
  provider->ort = (OrtEp){
      .version = ORT_API_VERSION,
      .get_name = get_name,
      .get_capability = get_capability,
      .compile = compile,
      .release_nodes = release_nodes,
      .on_run_start = on_run_start,
      .on_run_end = on_run_end,
      .get_compatibility = get_compatibility,
  };
  provider->api = ort_api;
  provider->name = name;
  provider->logger = logger;
  provider->owners = 1;
  provider->failure = set_up(provider, session_options);
  *ep = &provider->ort;
  return NULL;
}

EXPORT void tvm_ep_hold_provider(Provider *provider) { provider->owners++; }

EXPORT void tvm_ep_drop_provider(Provider *provider) {
  if (--provider->owners > 0) return;
  for (Node *node = provider->nodes, *next; node; node = next) {
    next = node->next;
    node_free(node);
  }
  release_payloads(provider);
  free(provider->compatibility);
  free(provider);
}

void release_provider(OrtEpFactory *factory, OrtEp *ep) {
  Provider *provider = (Provider *)ep;
  void **outer = ort_switch(provider->api);
  if (provider->failure) ReleaseStatus(provider->failure);
  if (provider->options) ReleaseSessionOptions(provider->options);
  if (provider->probed) ReleaseSessionOptions(provider->probed);
  if (provider->config) ReleaseKeyValuePairs(provider->config);
  python_release(provider);
  arena_free_all(&provider->arenas);
  tvm_ep_drop_provider(provider);
  ort_switch(outer);
}
