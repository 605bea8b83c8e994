/* The part of ONNX Runtime's C ABI that the shim uses. ORT's wheel ships no headers.
 *
 * ORT's API is a table of function pointers which only ever grows, so a slot's number is stable.
 * The structs below are those of API version 24: ORT reads no field that a later version added. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ORT_API_VERSION = 24 };

/* There is no ORT_EP_FAIL here: on that code, Python's run() quietly moves to the CPU provider. */
enum { ORT_FAIL = 1 };
enum { ORT_HARDWARE_CPU = 0 };

typedef struct OrtStatus OrtStatus; /* NULL means success */
typedef struct OrtValue OrtValue;
typedef struct OrtGraph OrtGraph;
typedef struct OrtNode OrtNode;
typedef struct OrtKernelContext OrtKernelContext;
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
  void *optional[27];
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
  void *optional_before[3];
  OrtStatus *(*create_data_transfer)(OrtEpFactory *, void **transfer);
  bool (*is_stream_aware)(const OrtEpFactory *);
  void *optional_after[19];
};

extern void **ort_api;

#define ORT_FUNCTION(table, slot, result, ...) ((result(*)(__VA_ARGS__))(table)[slot])
#define ORT_CALL(slot, ...) ORT_FUNCTION(ort_api, slot, OrtStatus *, __VA_ARGS__)
#define ORT_EP_CALL(slot, ...) ORT_FUNCTION(GetEpApi(), slot, OrtStatus *, __VA_ARGS__)

#define CreateStatus ORT_CALL(0, int, const char *)
#define KernelContext_GetInput ORT_CALL(90, OrtKernelContext *, size_t, OrtValue **)
#define KernelContext_GetOutput \
  ORT_CALL(91, OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **)
#define ReleaseStatus ORT_FUNCTION(ort_api, 93, void, OrtStatus *)
#define KernelContext_ParallelFor \
  ORT_CALL(274, OrtKernelContext *, void (*)(void *, size_t), size_t, size_t, void *)
#define HardwareDevice_Type ORT_FUNCTION(ort_api, 307, int, void *)
#define GetEpApi ORT_FUNCTION(ort_api, 317, void **, void)
#define Graph_GetNumNodes ORT_CALL(344, const OrtGraph *, size_t *)
#define Graph_GetNodes ORT_CALL(345, const OrtGraph *, const OrtNode **, size_t)
#define Node_GetEpName ORT_CALL(368, const OrtNode *, const char **)
#define GetTensorData ORT_CALL(378, OrtValue *, void **)
#define GetTensorElementTypeAndShapeDataReference \
  ORT_CALL(414, OrtValue *, int *, const int64_t **, size_t *)

#define CreateEpDevice ORT_EP_CALL(0, OrtEpFactory *, void *, void *, void *, void **)
#define EpGraphSupportInfo_AddNodesToFuse ORT_EP_CALL(2, void *, const OrtNode **, size_t, void *)

#define TRY(call)                  \
  do {                             \
    OrtStatus *failed_ = (call);   \
    if (failed_) return failed_;   \
  } while (0)
