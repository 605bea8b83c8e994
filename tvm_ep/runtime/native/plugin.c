/* ORT's plugin entry points: the factories, and the provider that each session gets. All the
 * decisions are Python's. */
#include <stdio.h>
#include <stdlib.h>

#include "shim.h"

void **ort_api;

/* A Function(name, session options, native provider) that returns the provider's Function. It is
 * cleared as Python exits, after which no Python object may be touched. */
static _Atomic(TVMFFIObjectHandle) create_provider;

EXPORT void tvm_ep_set_factory(TVMFFIObjectHandle function) { create_provider = function; }

EXPORT void **tvm_ep_ort_api(void) { return ort_api; }

/* ---- Calls and their errors ---- */

OrtStatus *out_of_memory(size_t bytes) {
  char text[96];
  snprintf(text, sizeof text, "[tvm_ep] out of memory: could not allocate %zu bytes", bytes);
  return CreateStatus(ORT_FAIL, text);
}

OrtStatus *call_function(TVMFFIObjectHandle function, TVMFFIAny *args, int count,
                         TVMFFIAny *result) {
  TVMFFIAny value = {0};
  if (TVMFFIFunctionCall(function, args, count, &value) == 0) {
    if (result)
      *result = value;
    else if (value.type_index >= kTVMFFIStaticObjectBegin)
      TVMFFIObjectDecRef(value.v_obj);
    return NULL;
  }

  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return CreateStatus(ORT_FAIL, "[tvm_ep] compiled code failed");
  TVMFFIErrorCell *fields = FIELDS(TVMFFIErrorCell, error);
  char text[2048];
  snprintf(text, sizeof text, "[tvm_ep] %.*s: %.*s", (int)fields->kind.size, fields->kind.data,
           (int)fields->message.size, fields->message.data);
  TVMFFIObjectDecRef(error);
  return CreateStatus(ORT_FAIL, text);
}

static TVMFFIAny integer(int64_t value) {
  return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value};
}

OrtStatus *call_python(Provider *provider, enum Method method, const int64_t *args, int count) {
  if (!create_provider) return CreateStatus(ORT_FAIL, "[tvm_ep] Python is exiting");
  TVMFFIAny packed[1 + count], status;
  packed[0] = integer(method);
  for (int i = 0; i < count; i++) packed[1 + i] = integer(args[i]);
  TRY(call_function(provider->python, packed, 1 + count, &status));
  return (OrtStatus *)(intptr_t)status.v_int64; /* Python chooses the code for its own errors */
}

/* ---- OrtEp ----
 * After an error from CreateEp or GetCapability, ORT quietly runs the model on the CPU. Only
 * Compile's errors reach the caller. So we keep the error, claim any node, and fail in Compile. */

static OrtStatus *claim_any_node(const OrtGraph *graph, void *support) {
  size_t count = 0;
  TRY(Graph_GetNumNodes(graph, &count));
  if (count == 0) return NULL;
  const OrtNode **nodes = calloc(count, sizeof *nodes);
  if (!nodes) return out_of_memory(count * sizeof *nodes);

  OrtStatus *status = Graph_GetNodes(graph, nodes, count);
  for (size_t i = 0; i < count && !status; i++) {
    const char *owner = NULL;
    status = Node_GetEpName(nodes[i], &owner);
    if (status || (owner && *owner)) continue;
    status = EpGraphSupportInfo_AddNodesToFuse(support, nodes + i, 1, NULL);
    break;
  }
  free(nodes);
  return status;
}

static OrtStatus *get_capability(OrtEp *ep, const OrtGraph *graph, void *support) {
  Provider *provider = (Provider *)ep;
  if (!provider->failure)
    provider->failure = CALL_PYTHON(provider, GET_CAPABILITY, (intptr_t)graph, (intptr_t)support);
  return provider->failure ? claim_any_node(graph, support) : NULL;
}

static OrtStatus *compile(OrtEp *ep, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **nodes, OrtNode **contexts) {
  Provider *provider = (Provider *)ep;
  OrtStatus *failure = provider->failure;
  provider->failure = NULL;
  if (failure) return failure;
  return CALL_PYTHON(provider, COMPILE, count, (intptr_t)graphs, (intptr_t)fused, (intptr_t)nodes,
                     (intptr_t)contexts);
}

/* Python frees the nodes, as a report may still read them. */
static void release_nodes(OrtEp *ep, OrtNodeComputeInfo **nodes, size_t count) {}

static const char *get_ep_name(const OrtEp *ep) { return ((const Provider *)ep)->name; }

/* ---- OrtEpFactory ---- */

typedef struct {
  OrtEpFactory ort;
  const char *name;
} Factory;

static OrtStatus *create_ep(OrtEpFactory *factory, void **hardware, void **metadata, size_t count,
                            void *session_options, void *logger, OrtEp **ep) {
  TVMFFIObjectHandle create = create_provider;
  if (!create) return CreateStatus(ORT_FAIL, "[tvm_ep] Python is exiting");
  Provider *provider = calloc(1, sizeof *provider);
  if (!provider) return out_of_memory(sizeof *provider);
  provider->ort = (OrtEp){ORT_API_VERSION, get_ep_name, get_capability, compile, release_nodes};
  provider->name = ((Factory *)factory)->name;

  TVMFFIAny python = {0};
  TVMFFIAny args[] = {{.type_index = kTVMFFIRawStr, .v_c_str = provider->name},
                      integer((intptr_t)session_options),
                      integer((intptr_t)provider)};
  provider->failure = call_function(create, args, 3, &python);
  provider->python = python.v_obj;
  *ep = &provider->ort;
  return NULL;
}

static void release_ep(OrtEpFactory *factory, OrtEp *ep) {
  Provider *provider = (Provider *)ep;
  if (provider->failure) ReleaseStatus(provider->failure);
  if (create_provider) TVMFFIObjectDecRef(provider->python);
  arena_free_all(&provider->arenas);
  free(provider);
}

static OrtStatus *get_devices(OrtEpFactory *factory, void **hardware, size_t count, void **devices,
                              size_t room, size_t *used) {
  *used = 0;
  for (size_t i = 0; i < count && room > 0; i++) {
    if (HardwareDevice_Type(hardware[i]) != ORT_HARDWARE_CPU) continue;
    TRY(CreateEpDevice(factory, hardware[i], NULL, NULL, devices));
    *used = 1;
    break;
  }
  return NULL;
}

static const char *get_name(const OrtEpFactory *factory) { return ((Factory *)factory)->name; }
static const char *get_vendor(const OrtEpFactory *factory) { return "tvm_ep"; }
static const char *get_version(const OrtEpFactory *factory) { return TVM_EP_VERSION; }
static uint32_t get_vendor_id(const OrtEpFactory *factory) { return 0; }
static bool is_stream_aware(const OrtEpFactory *factory) { return false; }

static OrtStatus *create_data_transfer(OrtEpFactory *factory, void **transfer) {
  *transfer = NULL; /* our memory is the CPU's */
  return NULL;
}

static const OrtEpFactory FACTORY = {
    .version = ORT_API_VERSION,
    .get_name = get_name,
    .get_vendor = get_vendor,
    .get_devices = get_devices,
    .create_ep = create_ep,
    .release_ep = release_ep,
    .get_vendor_id = get_vendor_id,
    .get_version = get_version,
    .create_data_transfer = create_data_transfer,
    .is_stream_aware = is_stream_aware,
};

EXPORT OrtStatus *CreateEpFactories(const char *registered_as, const OrtApiBase *base, void *logger,
                                    OrtEpFactory **factories, size_t room, size_t *used) {
  static Factory names[] = {{.name = "tvm"}, {.name = "TvmExecutionProvider"}};

  if (!(ort_api = base->get_api(ORT_API_VERSION))) {
    ort_api = base->get_api(1); /* enough to make a status */
    return CreateStatus(ORT_FAIL, "[tvm_ep] onnxruntime is too old: upgrade it");
  }
  if (!create_provider)
    return CreateStatus(ORT_FAIL, "[tvm_ep] works only in Python, through the tvm_ep package");

  for (*used = 0; *used < room && *used < sizeof names / sizeof *names; ++*used) {
    names[*used].ort = FACTORY;
    factories[*used] = &names[*used].ort;
  }
  return NULL;
}

EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) { return NULL; }
