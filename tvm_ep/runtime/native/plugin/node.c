/* A fused node, as ORT sees it. */
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

/* By now ORT has freed its copy of the weights, but the C library would keep many of its pages. */
static OrtStatus *create_state(OrtNodeComputeInfo *info, void *context, void **state) {
  Provider *provider = ((Node *)info)->provider;
  if (!provider->has_trimmed) host_trim_heap();
  provider->has_trimmed = true;
  *state = NULL;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *info, void *state) {}

static OrtStatus *run_node(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context) {
  Node *node = (Node *)info;
  void **outer = ort_switch(node->provider->api);
  OrtStatus *status = compute(node, context);
  ort_switch(outer);
  return status;
}

Node *tvm_ep_new_node(Provider *provider, int64_t number, size_t input_count, size_t output_count,
                      const int64_t *ort_indexes, size_t index_count) {
  Node *node = calloc(1, sizeof *node + index_count * sizeof *ort_indexes);
  if (!node) return NULL;
  node->ort = (OrtNodeComputeInfo){ORT_API_VERSION, create_state, run_node, release_state};
  node->next = provider->nodes;
  node->provider = provider;
  node->number = number;
  node->input_count = input_count;
  node->output_count = output_count;
  memcpy(node->ort_indexes, ort_indexes, index_count * sizeof *ort_indexes);
  return provider->nodes = node;
}

EXPORT Origin *tvm_ep_origin(Node *node) { return &node->origin; }

void node_free(Node *node) {
  for (size_t i = 0; i < MOST_VARIANTS; i++) variant_empty(node->variants + i);
  free(node);
}
