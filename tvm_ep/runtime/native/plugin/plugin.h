/* What the plugin's files share. Each file calls only those that stand above it here.
 * `provider/shim.py` declares the exported functions to Python. */
#pragma once

#include <stdatomic.h>

#include "loader/loader.h"
#include "plugin/ort.h"

typedef struct Provider Provider;

/* ---- status.c ---- */

OrtStatus *failure(int code, const char *format, ...) FORMAT_AT(2);
OrtStatus *out_of_memory(size_t bytes);

/* ---- graph.c ---- */

/* Handles of ORT's. The caller frees `items`, even after a failure. */
typedef struct {
  const void **items;
  size_t count;
} List;

enum ListKind {
  GRAPH_NODES = SLOT_Graph_GetNumNodes,
  NODE_INPUTS = SLOT_Node_GetNumInputs,
  NODE_OUTPUTS = SLOT_Node_GetNumOutputs,
};

OrtStatus *list_of(const void *owner, enum ListKind kind, List *list);
/* A string attribute in `size + 1` zeros from `allocate`. Empty if missing; NULL without memory. */
char *read_attribute(const OrtNode *node, const char *name, char *(*allocate)(size_t),
                     size_t *size);
/* The same as a text, for the caller to free. */
char *read_string(const OrtNode *node, const char *name);
/* An integer attribute that is on by default, as both of the EPContext operator's are. */
bool read_switch(const OrtNode *node, const char *name);
const char *name_of(const void *value_info);
int element_type_of(const void *value_info); /* 0 if it is not known */
bool is_our_context(const OrtNode *node);
/* Whether the name was given to AddInitializer. `options` is a copy, and answers only once. */
bool is_overridden(void *options, const char *name);

/* ---- arena.c ---- */

/* Memory that serves one run at a time. A session has one for each run that was ever concurrent. */
typedef struct Arena {
  struct Arena *next;
  atomic_bool busy;
  char *data;
  size_t capacity;
} Arena;

typedef _Atomic(Arena *) ArenaPool;

/* An idle arena of at least that size, or NULL if there is no memory. */
Arena *arena_acquire(ArenaPool *pool, size_t bytes);
void arena_release(Arena *arena);
/* Gives the memory of large idle arenas back to the system. */
void arena_shrink(ArenaPool *pool);
void arena_free_all(ArenaPool *pool);

/* ---- python.c ---- */

/* As `Method` in shim.py. */
enum Method { GET_CAPABILITY, COMPILE, ADD_VARIANT, EQUIP_RUNNER };

/* Whether this process has imported tvm_ep. */
bool python_is_attached(void);
OrtStatus *python_create(Provider *provider, void *session_options);
void python_release(Provider *provider);

/* Calls a method of the Python provider, with at most five integers or addresses. */
OrtStatus *call_python(Provider *provider, enum Method method, const int64_t *args, int count);
#define CALL_PYTHON(provider, method, ...)                \
  call_python(provider, method, (int64_t[]){__VA_ARGS__}, \
              sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* ---- controls.c ---- */

void controls_start_run(Provider *provider, const OrtRunOptions *options);
void controls_end_run(Provider *provider, const OrtRunOptions *options);
/* Returns the number of the current run's options, by which any thread can ask whether to stop. */
uint32_t controls_enter(Provider *provider, OrtKernelContext *context);
bool controls_should_stop(uint32_t number);

/* ---- variants.c ---- */

/* A variant's arguments, for one run at a time. */
typedef struct Runner {
  struct Runner *next;
  atomic_bool busy;
  Vm vm;               /* which Python owns */
  Argument *arguments; /* the table, the arena, the inputs, the weights and the outputs */
  int64_t *table;
  struct Span {
    char *start, *end;
  } spans[]; /* ORT's memory for the inputs, then for the outputs */
} Runner;

/* The partition, compiled under one set of guards. Once evicted, its place holds another. */
typedef struct {
  atomic_int users; /* negative while it is being replaced */
  int64_t number;   /* by which Python knows it */
  Entry *entry;
  bool needs_python; /* to give each new runner a VM, or weights that show only in a run */
  _Atomic(Runner *) runners, latest;
  _Atomic(uint64_t) last_run; /* by the node's count of runs */
} Variant;

/* Where the code of a context's node came from. As `Origin` in shim.py. */
typedef struct {
  size_t target;
  const int64_t *ort_indexes;
  char record[NAME_BYTES + 1];
} Origin;

/* A fused node. */
typedef struct Node {
  OrtNodeComputeInfo ort;
  struct Node *next;
  Provider *provider;
  int64_t number; /* by which Python knows it */
  size_t input_count, output_count;
  Origin origin;
  _Atomic(uint64_t) runs;
  _Atomic(int64_t) added; /* variants, the evicted ones too */
  Variant variants[MOST_VARIANTS];
  /* Of our inputs, our outputs and any late weights; -1 for an output that nothing reads. */
  int64_t ort_indexes[];
} Node;

/* Takes the entry over, and may evict a variant. For one thread at a time. */
bool variant_add(Node *node, Entry *entry, bool needs_python, int64_t *evicted);
OrtStatus *variant_acquire_runner(Node *node, Variant *variant, OrtKernelContext *context,
                                  Runner **runner);
void variant_empty(Variant *variant);

/* ---- compute.c ---- */

OrtStatus *compute(Node *node, OrtKernelContext *context);

/* ---- node.c ---- */

/* The provider owns it. NULL if memory runs out. */
EXPORT Node *tvm_ep_new_node(Provider *provider, int64_t number, size_t input_count,
                             size_t output_count, const int64_t *ort_indexes, size_t index_count);
void node_free(Node *node);

/* ---- held.c ---- */

/* A payload that a session uses. As `Held` in shim.py. */
typedef struct Held {
  struct Held *next;
  Bytes bytes;
  char *description; /* for errors */
  Payload *payload;
} Held;

OrtStatus *refuse(const Held *held, const Problem *problem);
/* Has the provider hold the payload that an EPContext node names, if it names one. */
EXPORT OrtStatus *tvm_ep_hold_payload(Provider *provider, const OrtGraph *graph,
                                      const OrtNode *node);
/* An error if a file that the provider holds has been written over. */
OrtStatus *check_payloads(Provider *provider);
void release_payloads(Provider *provider);

/* ---- context.c ---- */

/* Claims our EPContext nodes if the stored code of them all can run, and says how many. */
EXPORT OrtStatus *tvm_ep_claim_contexts(Provider *provider, const OrtGraph *graph, void *support,
                                        size_t *claimed);
EXPORT OrtStatus *tvm_ep_load_contexts(Provider *provider, const OrtGraph **graphs,
                                       const OrtNode **fused, size_t count, Node **nodes);

/* ---- compatibility.c ---- */

OrtStatus *judge_compatibility(const char *info, int *verdict);

/* ---- provider.c ---- */

/* One session's provider. */
struct Provider {
  OrtEp ort;
  void **api; /* of the copy of ORT that made it */
  const char *name;
  atomic_int owners;      /* ORT, and Python, whose report may outlive the session */
  void *python;           /* the function that answers for it; NULL in a process without tvm_ep */
  void *options, *probed; /* copies of the session's; Python asks the second about overrides */
  void *config;           /* their entries */
  void *logger;
  OrtStatus *failure; /* an error that ORT would have swallowed, kept for Compile */
  char *compatibility;
  int tasks, cores;
  bool zero_copy, is_trusting, has_trimmed, has_warned;
  Node *nodes;
  Held *payloads;
  ArenaPool arenas;
  atomic_int arena_policy;
  _Atomic(uint64_t) active_runs;
};

OrtStatus *create_provider(const char *name, void *session_options, void *logger, OrtEp **ep);
void release_provider(OrtEpFactory *factory, OrtEp *ep);
