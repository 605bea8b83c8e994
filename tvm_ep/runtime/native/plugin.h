/* What the plugin's files share: ORT's structs, and everything that happens on each run.
 * `provider/shim.py` declares the exported functions to Python. */
#pragma once

#include <stdatomic.h>

#include "ort.h"
#include "stored.h"

typedef struct Provider Provider;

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

/* ---- cores.c ---- */

/* Those that this process may keep busy. `root` is "", except in tests. */
EXPORT int tvm_ep_usable_cores(const char *root);

/* ---- threads.c ---- */

/* Until `threads_leave`, this thread's parallel launches run that many tasks on ORT's pool. */
void threads_enter(OrtKernelContext *context, int tasks);
/* Returns false if a launch failed. */
bool threads_leave(void);

/* ---- controls.c ---- */

OrtStatus *on_run_start(OrtEp *ep, const OrtRunOptions *options);
OrtStatus *on_run_end(OrtEp *ep, const OrtRunOptions *options, bool synchronise);
/* Between these two, `stop_requested` follows the current run. The second says if it stopped. */
void controls_enter(Provider *provider, OrtKernelContext *context);
bool controls_leave(void);

/* ---- node.c ---- */

/* A variant's arguments, for one run at a time. */
typedef struct Runner {
  struct Runner *next;
  atomic_bool busy;
  void *machine;       /* its VM's main function, which Python owns; NULL for the graph executor */
  Argument *arguments; /* the table, the arena, the inputs, the weights and the outputs */
  int64_t *table;
  struct Span {
    char *start, *end;
  } spans[]; /* ORT's memory for the inputs, then for the outputs */
} Runner;

/* tvm-ffi's TVMFFIAny, and its TVMFFIFunctionCall. */
typedef struct {
  int64_t kind, value;
} FfiValue;
typedef int (*FfiCall)(void *function, FfiValue *arguments, int32_t count, FfiValue *result);

/* The partition, compiled under one set of guards. Once evicted, its place holds another. */
typedef struct {
  atomic_int users; /* negative while it is being replaced */
  int64_t number;   /* by which Python knows it */
  Entry *entry;
  FfiCall call_machine; /* NULL for the graph executor */
  _Atomic(Runner *) runners, latest;
  _Atomic(uint64_t) last_run; /* by the node's count of runs */
} Variant;

/* Where the code of a context's node came from. As `Origin` in shim.py. */
typedef struct {
  Bytes archive;
  size_t target, input_count;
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
  int64_t ort_indexes[]; /* of our inputs, then of our outputs; -1 for an output that none reads */
} Node;

/* The provider owns it. NULL if memory runs out. */
EXPORT Node *tvm_ep_new_node(Provider *provider, int64_t number, size_t input_count,
                             size_t output_count, const int64_t *ort_indexes);
/* Takes the entry over, and may evict a variant. For one thread at a time. */
bool node_add_variant(Node *node, Entry *entry, FfiCall call_machine, int64_t *evicted);
OrtStatus *node_acquire_runner(Node *node, Variant *variant, Runner **runner);
void node_free(Node *node);

/* ---- compute.c ---- */

OrtStatus *compute(OrtNodeComputeInfo *info, void *state, OrtKernelContext *context);

/* ---- payload.c ---- */

/* An archive in memory. All the sessions that use it share it. */
typedef struct Payload Payload;

/* One lock guards all payloads, and whatever is read from their archives. */
void payloads_lock(void);
void payloads_unlock(void);
Payload *payload_map(const char *path, Problem *problem);
Payload *payload_adopt(char *data, size_t size, Problem *problem); /* takes over the allocation */
Archive *payload_archive(Payload *payload);
void payload_release(Payload *payload);

/* ---- graph.c ---- */

/* Handles of ORT's. The caller frees `items`, even after a failure. */
typedef struct {
  const void **items;
  size_t count;
} List;

enum ListKind { GRAPH_NODES = 344, NODE_INPUTS = 353, NODE_OUTPUTS = 355 }; /* slots of ORT's API */

OrtStatus *list_of(const void *owner, enum ListKind kind, List *list);
/* An attribute in aligned memory, for the caller to free. Empty if missing; NULL without memory. */
char *read_string(const OrtNode *node, const char *name, size_t *size);
/* An integer attribute that is on by default, as both of the EPContext operator's are. */
bool read_switch(const OrtNode *node, const char *name);
const char *name_of(const void *value_info);
int element_type_of(const void *value_info); /* 0 if it is not known */
bool is_our_context(const OrtNode *node);

/* ---- context.c ---- */

/* A payload that a session uses. */
typedef struct Held {
  struct Held *next;
  Payload *payload;
  char description[]; /* for errors */
} Held;

/* The caller holds the payloads' lock. */
void release_payloads(Provider *provider);

/* Claims our EPContext nodes if the stored code of them all can run, and says how many. */
EXPORT OrtStatus *tvm_ep_claim_contexts(Provider *provider, const OrtGraph *graph, void *support,
                                        size_t *claimed);
EXPORT OrtStatus *tvm_ep_load_contexts(Provider *provider, const OrtGraph **graphs,
                                       const OrtNode **fused, size_t count, Node **nodes);

/* ---- compatibility.c ---- */

OrtStatus *validate_compatibility(OrtEpFactory *factory, void **hardware, size_t count,
                                  const char *info, int *verdict);

/* ---- python.c ---- */

/* As `Method` in shim.py. */
enum Method { GET_CAPABILITY, COMPILE, ADD_VARIANT, ADD_MACHINE };

/* Whether this process has imported tvm_ep. */
bool python_is_attached(void);
OrtStatus *python_create(Provider *provider, void *session_options);
void python_release(Provider *provider);

/* Calls a method of the Python provider, with at most five integers or addresses. */
OrtStatus *call_python(Provider *provider, enum Method method, const int64_t *args, int count);
#define CALL_PYTHON(provider, method, ...)                \
  call_python(provider, method, (int64_t[]){__VA_ARGS__}, \
              sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* ---- provider.c ---- */

/* One session's provider. */
struct Provider {
  OrtEp ort;
  const char *name;
  atomic_int owners;  /* ORT, and Python, whose report may outlive the session */
  void *python;       /* the function that answers for it; NULL in a process without tvm_ep */
  void *options;      /* a copy of the session's */
  void *config;       /* their entries */
  void *logger;
  OrtStatus *failure; /* an error that ORT would have swallowed, kept for Compile */
  char *compatibility;
  int tasks;
  bool zero_copy, is_trusting, has_trimmed, has_warned;
  Node *nodes;
  struct Held *payloads;
  ArenaPool arenas;
  atomic_int arena_policy;
  _Atomic(uint64_t) active_runs;
};

OrtStatus *create_provider(const char *name, void *session_options, void *logger, OrtEp **ep);
void release_provider(OrtEpFactory *factory, OrtEp *ep);

/* ---- plugin.c ---- */

OrtStatus *failure(int code, const char *format, ...) __attribute__((format(printf, 2, 3)));
OrtStatus *out_of_memory(size_t bytes);
