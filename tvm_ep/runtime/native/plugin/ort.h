/* The part of ONNX Runtime's C ABI that the plugin uses. ORT's wheel ships no headers.
 *
 * The structs below are those of API version 24: ORT reads no field that a later version added. */
#pragma once

#include "host/host.h"

enum { ORT_API_VERSION = 24 };

/* There is no ORT_EP_FAIL here: on that code, Python's run() quietly moves to the CPU provider. */
enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_INVALID_GRAPH = 10 };
enum { ORT_HARDWARE_CPU = 0 };
enum { ORT_WARNING = 2 };
enum { ORT_DEVICE_ALLOCATOR = 0, ORT_ARENA_ALLOCATOR = 1 };
enum { ORT_INT = 1, ORT_STRING = 5 }; /* kinds of attribute */

typedef struct OrtStatus OrtStatus; /* NULL means success */
typedef struct OrtValue OrtValue;
typedef struct OrtGraph OrtGraph;
typedef struct OrtNode OrtNode;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtEp OrtEp;
typedef struct OrtEpFactory OrtEpFactory;
typedef struct OrtNodeComputeInfo OrtNodeComputeInfo;

typedef struct {
  void **(*get_api)(uint32_t version);
  const char *(*get_version)(void);
} OrtApiBase;

struct OrtNodeComputeInfo {
  uint32_t version;
  OrtStatus *(*create_state)(OrtNodeComputeInfo *, void *context, void **state);
  OrtStatus *(*compute)(OrtNodeComputeInfo *, void *state, OrtKernelContext *);
  void (*release_state)(OrtNodeComputeInfo *, void *state);
};

struct OrtEp {
  uint32_t version;
  const char *(*get_name)(const OrtEp *);
  OrtStatus *(*get_capability)(OrtEp *, const OrtGraph *, void *support);
  OrtStatus *(*compile)(OrtEp *, const OrtGraph **, const OrtNode **fused, size_t count,
                        OrtNodeComputeInfo **, OrtNode **contexts);
  void (*release_nodes)(OrtEp *, OrtNodeComputeInfo **, size_t count);
  void *optional_before[3];
  OrtStatus *(*on_run_start)(OrtEp *, const OrtRunOptions *);
  OrtStatus *(*on_run_end)(OrtEp *, const OrtRunOptions *, bool synchronise);
  void *optional_between[2];
  const char *(*get_compatibility)(OrtEp *, const OrtGraph *);
  void *optional_after[19];
};

struct OrtEpFactory {
  uint32_t version;
  const char *(*get_name)(const OrtEpFactory *);
  const char *(*get_vendor)(const OrtEpFactory *);
  OrtStatus *(*get_devices)(OrtEpFactory *, void **hardware, size_t count, void **devices,
                            size_t room, size_t *used);
  OrtStatus *(*create_ep)(OrtEpFactory *, void **hardware, void **metadata, size_t count,
                          void *session_options, void *logger, OrtEp **);
  void (*release_ep)(OrtEpFactory *, OrtEp *);
  uint32_t (*get_vendor_id)(const OrtEpFactory *);
  const char *(*get_version)(const OrtEpFactory *);
  OrtStatus *(*validate_compatibility)(OrtEpFactory *, void **hardware, size_t count,
                                       const char *info, int *verdict);
  void *optional_before[2];
  OrtStatus *(*create_data_transfer)(OrtEpFactory *, void **transfer);
  bool (*is_stream_aware)(const OrtEpFactory *);
  void *optional_after[19];
};

enum {
#define ORT_FUNCTION(table, function, slot) SLOT_##function = slot,
#include "plugin/ort_functions.h"
#undef ORT_FUNCTION
};

/* The table of the ORT that has called us on this thread. A process may hold several copies of
 * ORT, so each way into the plugin switches to its own copy, and back before it returns. */
extern THREAD_LOCAL void **ort_api;
void **ort_switch(void **api); /* returns the table that was current */

#define TYPED(address, result, ...) ((result(*)(__VA_ARGS__))(address))
#define TABLE_OF_OrtApi ort_api
#define TABLE_OF_OrtEpApi TYPED(ort_api[SLOT_GetEpApi], void **, void)()
#define TABLE_OF_OrtModelEditorApi TYPED(ort_api[SLOT_GetModelEditorApi], void **, void)()

#define ORT_GETTER(name, result, ...) TYPED(ort_api[SLOT_##name], result, __VA_ARGS__)
#define ORT_CALL(name, ...) TYPED(ort_api[SLOT_##name], OrtStatus *, __VA_ARGS__)
#define ORT_RELEASE(name) TYPED(ort_api[SLOT_##name], void, void *)
#define ORT_EP_CALL(name, ...) TYPED(TABLE_OF_OrtEpApi[SLOT_##name], OrtStatus *, __VA_ARGS__)

#define CreateStatus ORT_CALL(CreateStatus, int, const char *)
#define CloneSessionOptions ORT_CALL(CloneSessionOptions, void *, void **)
#define CreateTensorWithDataAsOrtValue                                                           \
  ORT_CALL(CreateTensorWithDataAsOrtValue, void *, void *, size_t, const int64_t *, size_t, int, \
           void **)
#define CastTypeInfoToTensorInfo ORT_CALL(CastTypeInfoToTensorInfo, const void *, const void **)
#define GetTensorElementType ORT_CALL(GetTensorElementType, const void *, int *)
#define CreateCpuMemoryInfo ORT_CALL(CreateCpuMemoryInfo, int, int, void **)
#define MemoryInfoGetType ORT_CALL(MemoryInfoGetType, void *, int *)
#define AllocatorGetInfo ORT_CALL(AllocatorGetInfo, void *, void **)
#define FillStringTensor ORT_CALL(FillStringTensor, OrtValue *, const char **, size_t)
#define KernelContext_GetInput \
  ORT_CALL(KernelContext_GetInput, OrtKernelContext *, size_t, OrtValue **)
#define KernelContext_GetOutput                                                          \
  ORT_CALL(KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t, \
           OrtValue **)
#define ReleaseStatus ORT_RELEASE(ReleaseStatus)
#define ReleaseMemoryInfo ORT_RELEASE(ReleaseMemoryInfo)
#define ReleaseValue ORT_RELEASE(ReleaseValue)
#define ReleaseSessionOptions ORT_RELEASE(ReleaseSessionOptions)
#define ReleaseAllocator ORT_RELEASE(ReleaseAllocator)
#define AddInitializer ORT_CALL(AddInitializer, void *, const char *, void *)
#define Logger_LogMessage \
  ORT_CALL(Logger_LogMessage, void *, int, const char *, const HostChar *, int, const char *)
#define KernelContext_GetAllocator \
  ORT_CALL(KernelContext_GetAllocator, OrtKernelContext *, void *, void **)
#define ReadOpAttr ORT_CALL(ReadOpAttr, const void *, int, void *, size_t, size_t *)
#define KernelContext_ParallelFor                                                           \
  ORT_CALL(KernelContext_ParallelFor, OrtKernelContext *, void (*)(void *, size_t), size_t, \
           size_t, void *)
#define GetValueInfoName ORT_CALL(GetValueInfoName, const void *, const char **)
#define GetValueInfoTypeInfo ORT_CALL(GetValueInfoTypeInfo, const void *, const void **)
#define GetKeyValue ORT_GETTER(GetKeyValue, const char *, void *, const char *)
#define ReleaseKeyValuePairs ORT_RELEASE(ReleaseKeyValuePairs)
#define HardwareDevice_Type ORT_GETTER(HardwareDevice_Type, int, void *)
#define Graph_GetModelPath ORT_CALL(Graph_GetModelPath, const OrtGraph *, const HostChar **)
#define Graph_GetParentNode ORT_CALL(Graph_GetParentNode, const OrtGraph *, const OrtNode **)
#define Node_GetOperatorType ORT_CALL(Node_GetOperatorType, const OrtNode *, const char **)
#define Node_GetDomain ORT_CALL(Node_GetDomain, const OrtNode *, const char **)
#define Node_GetAttributeByName \
  ORT_CALL(Node_GetAttributeByName, const OrtNode *, const char *, const void **)
#define Node_GetEpName ORT_CALL(Node_GetEpName, const OrtNode *, const char **)
#define GetRunConfigEntry \
  ORT_GETTER(GetRunConfigEntry, const char *, const OrtRunOptions *, const char *)
#define GetTensorData ORT_CALL(GetTensorData, OrtValue *, void **)
#define GetSessionOptionsConfigEntries ORT_CALL(GetSessionOptionsConfigEntries, void *, void **)
#define GetTensorElementTypeAndShapeDataReference \
  ORT_CALL(GetTensorElementTypeAndShapeDataReference, OrtValue *, int *, const int64_t **, size_t *)

#define CreateEpDevice ORT_EP_CALL(CreateEpDevice, OrtEpFactory *, void *, void *, void *, void **)
#define EpGraphSupportInfo_AddNodesToFuse \
  ORT_EP_CALL(EpGraphSupportInfo_AddNodesToFuse, void *, const void **, size_t, void *)

/* For an error that needs no explaining. */
static inline bool succeeded(OrtStatus *status) {
  if (status) ReleaseStatus(status);
  return !status;
}

#define TRY(call)                  \
  do {                             \
    OrtStatus *failed_ = (call);   \
    if (failed_) return failed_;   \
  } while (0)
