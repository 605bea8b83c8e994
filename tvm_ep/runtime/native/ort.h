/* The part of ONNX Runtime's C ABI that the plugin uses. ORT's wheel ships no headers.
 *
 * ORT's API is a table of function pointers which only ever grows, so a slot's number is stable.
 * The structs below are those of API version 24: ORT reads no field that a later version added. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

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

extern void **ort_api;

#define ORT_FUNCTION(table, slot, result, ...) ((result(*)(__VA_ARGS__))(table)[slot])
#define ORT_CALL(slot, ...) ORT_FUNCTION(ort_api, slot, OrtStatus *, __VA_ARGS__)
#define ORT_EP_CALL(slot, ...) ORT_FUNCTION(GetEpApi(), slot, OrtStatus *, __VA_ARGS__)
#define ORT_RELEASE(slot) ORT_FUNCTION(ort_api, slot, void, void *)

#define CreateStatus ORT_CALL(0, int, const char *)
#define CloneSessionOptions ORT_CALL(12, void *, void **)
#define CreateTensorWithDataAsOrtValue \
  ORT_CALL(49, void *, void *, size_t, const int64_t *, size_t, int, void **)
#define CastTypeInfoToTensorInfo ORT_CALL(55, const void *, const void **)
#define GetTensorElementType ORT_CALL(60, const void *, int *)
#define CreateCpuMemoryInfo ORT_CALL(69, int, int, void **)
#define MemoryInfoGetType ORT_CALL(74, void *, int *)
#define AllocatorGetInfo ORT_CALL(77, void *, void **)
#define KernelContext_GetInput ORT_CALL(90, OrtKernelContext *, size_t, OrtValue **)
#define KernelContext_GetOutput \
  ORT_CALL(91, OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **)
#define ReleaseStatus ORT_RELEASE(93)
#define ReleaseMemoryInfo ORT_RELEASE(94)
#define ReleaseValue ORT_RELEASE(96)
#define ReleaseSessionOptions ORT_RELEASE(100)
#define ReleaseAllocator ORT_RELEASE(132)
#define AddInitializer ORT_CALL(150, void *, const char *, void *)
#define Logger_LogMessage ORT_CALL(247, void *, int, const char *, const char *, int, const char *)
#define KernelContext_GetAllocator ORT_CALL(253, OrtKernelContext *, void *, void **)
#define ReadOpAttr ORT_CALL(272, const void *, int, void *, size_t, size_t *)
#define KernelContext_ParallelFor \
  ORT_CALL(274, OrtKernelContext *, void (*)(void *, size_t), size_t, size_t, void *)
#define GetValueInfoName ORT_CALL(289, const void *, const char **)
#define GetValueInfoTypeInfo ORT_CALL(290, const void *, const void **)
#define GetKeyValue ORT_FUNCTION(ort_api, 297, const char *, void *, const char *)
#define ReleaseKeyValuePairs ORT_RELEASE(300)
#define HardwareDevice_Type ORT_FUNCTION(ort_api, 307, int, void *)
#define GetEpApi ORT_FUNCTION(ort_api, 317, void **, void)
#define Graph_GetModelPath ORT_CALL(334, const OrtGraph *, const char **)
#define Graph_GetParentNode ORT_CALL(346, const OrtGraph *, const OrtNode **)
#define Node_GetOperatorType ORT_CALL(350, const OrtNode *, const char **)
#define Node_GetDomain ORT_CALL(351, const OrtNode *, const char **)
#define Node_GetAttributeByName ORT_CALL(361, const OrtNode *, const char *, const void **)
#define Node_GetEpName ORT_CALL(368, const OrtNode *, const char **)
#define GetRunConfigEntry \
  ORT_FUNCTION(ort_api, 373, const char *, const OrtRunOptions *, const char *)
#define GetTensorData ORT_CALL(378, OrtValue *, void **)
#define GetSessionOptionsConfigEntries ORT_CALL(379, void *, void **)
#define GetTensorElementTypeAndShapeDataReference \
  ORT_CALL(414, OrtValue *, int *, const int64_t **, size_t *)

#define CreateEpDevice ORT_EP_CALL(0, OrtEpFactory *, void *, void *, void *, void **)
#define EpGraphSupportInfo_AddNodesToFuse ORT_EP_CALL(2, void *, const void **, size_t, void *)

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
