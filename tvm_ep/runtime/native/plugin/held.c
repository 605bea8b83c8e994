/* The payloads that a session holds: finding them from its EPContext nodes, and noticing if their
 * files change. Python reads them from here too. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

OrtStatus *refuse(const Held *held, const Problem *problem) {
  const char *what = held ? held->description : "the context model";
  return failure(ORT_INVALID_GRAPH, "cannot use %s: %s", what, problem->text);
}

/* The start of one text and the whole of another, for the caller to free. NULL without memory. */
static char *join(const char *first, size_t length, const char *second) {
  char *joined = malloc(length + strlen(second) + 1);
  if (joined) strcpy((char *)memcpy(joined, first, length) + length, second);
  return joined;
}

/* Links are followed: model hubs' caches are made of them, and no model file can plant one. */
static Payload *map_beside(const char *model, const char *name, Problem *problem) {
  if (!model || !*model)
    return complain(problem, "the model was given as bytes; set ep.context_file_path to the path "
                             "that it had"), NULL;
  if (host_leaves_folder(name))
    return complain(problem, "its path leaves the model's folder"), NULL;
  char *path = join(model, host_folder_length(model), name);
  if (!path) return complain(problem, "there is no memory for its path"), NULL;
  Payload *payload = payload_map(path, problem);
  free(path);
  if (!payload && strcmp(problem->text, "it is missing") == 0)
    complain(problem, "it is missing; it belongs beside the model, and a group's is written with "
                      "the model that sets ep.stop_share_ep_contexts");
  return payload;
}

static OrtStatus *open_file(Provider *provider, const OrtGraph *graph, const OrtNode *node,
                            Held *held) {
  static const char WHAT[] = "the context file ";
  const HostChar *path;
  TRY(Graph_GetModelPath(graph, &path));
  char *model = host_path_as_text(path ? path : HOST_TEXT(""));
  char *name = read_string(node, "ep_cache_context");
  held->description = name ? join(WHAT, strlen(WHAT), name) : NULL;
  bool has_memory = model && held->description;
  Problem problem;
  if (has_memory) {
    const char *given = GetKeyValue(provider->config, "ep.context_file_path");
    held->payload = map_beside(*model ? model : given, name, &problem);
  }
  free(model);
  free(name);
  return held->payload ? NULL : has_memory ? refuse(held, &problem) : out_of_memory(sizeof *held);
}

static OrtStatus *open_embedded(const OrtNode *node, Held *held) {
  size_t size = 0;
  held->description = join("", 0, "the embedded context");
  if (!held->description) return out_of_memory(sizeof *held);
  char *pages = read_attribute(node, "ep_cache_context", tvm_ep_allocate_pages, &size);
  if (!pages) return out_of_memory(size);
  Problem problem;
  held->payload = payload_adopt(pages, size, &problem);
  return held->payload ? NULL : refuse(held, &problem);
}

static void free_held(Held *held) {
  if (held->payload) payload_release(held->payload);
  free(held->description);
  free(held);
}

static bool holds(const Provider *provider, const Payload *payload) {
  for (const Held *held = provider->payloads; held; held = held->next)
    if (held->payload == payload) return true;
  return false;
}

OrtStatus *tvm_ep_hold_payload(Provider *provider, const OrtGraph *graph, const OrtNode *node) {
  if (!read_switch(node, "main_context")) return NULL;
  Held *held = calloc(1, sizeof *held);
  if (!held) return out_of_memory(sizeof *held);
  host_lock();
  OrtStatus *status = read_switch(node, "embed_mode") ? open_embedded(node, held)
                                                      : open_file(provider, graph, node, held);
  if (status || holds(provider, held->payload)) {
    free_held(held);
  } else {
    held->bytes = payload_archive(held->payload)->file;
    held->next = provider->payloads;
    provider->payloads = held;
  }
  host_unlock();
  return status;
}

EXPORT const Held *tvm_ep_payloads(Provider *provider) { return provider->payloads; }

OrtStatus *check_payloads(Provider *provider) {
  for (Held *held = provider->payloads; held; held = held->next)
    if (!payload_is_intact(held->payload))
      return failure(ORT_FAIL,
                     "%s was overwritten or cut short while this session was using it, so "
                     "its weights are gone; create the session again. To replace such a "
                     "file safely, rename a new one over it",
                     held->description);
  return NULL;
}

void release_payloads(Provider *provider) {
  host_lock();
  for (Held *held; (held = provider->payloads); free_held(held)) provider->payloads = held->next;
  host_unlock();
}
