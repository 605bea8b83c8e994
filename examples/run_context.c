/* Runs a context model through ORT's C API, with no Python and no TVM. docs/deployment.md says how
 * to build it. The model has one float input, which is filled with ones.
 *
 *     run_context libtvm_ep.so model_ctx.onnx 2 512      (the last arguments are the input's shape)
 */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32 /* where ORT's paths, and so the arguments, are wide strings */
#define main wmain
#define atoll _wtoi64
#endif

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (status) fprintf(stderr, "%s\n", ort->GetErrorMessage(status)), exit(1);
}

int main(int argc, ORTCHAR_T **argv) {
  int64_t shape[8], elements = 1;
  int rank = argc - 3;
  if (rank < 1 || rank > 8) return fputs("usage: run_context PLUGIN MODEL SIZE...\n", stderr), 2;
  if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) return 1;
  OrtEnv *env;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));

  /* These steps are all that differs from a program that runs on ORT's own CPU provider. */
  const OrtEpDevice *const *devices;
  size_t count, tvm = 0;
  check(ort->RegisterExecutionProviderLibrary(env, "tvm_ep", argv[1]));
  check(ort->GetEpDevices(env, &devices, &count));
  while (tvm < count && strcmp(ort->EpDevice_EpName(devices[tvm]), "tvm") != 0) tvm++;
  if (tvm == count) return fputs("that library is not tvm_ep's plugin\n", stderr), 1;
  OrtSessionOptions *options;
  const char *keys[] = {"trust_context"}, *values[] = {"true"}; /* the file holds native code */
  check(ort->CreateSessionOptions(&options));
  check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, devices + tvm, 1, keys, values,
                                                      1));

  OrtSession *session;
  OrtAllocator *allocator;
  char *input_name, *output_name;
  check(ort->CreateSession(env, argv[2], options, &session));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));

  for (int axis = 0; axis < rank; axis++) elements *= shape[axis] = atoll(argv[3 + axis]);
  OrtValue *input, *output = NULL;
  float *data;
  check(ort->CreateTensorAsOrtValue(allocator, shape, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                    &input));
  check(ort->GetTensorMutableData(input, (void **)&data));
  for (int64_t i = 0; i < elements; i++) data[i] = 1;
  check(ort->Run(session, NULL, (const char **)&input_name, (const OrtValue **)&input, 1,
                 (const char **)&output_name, 1, &output));

  check(ort->GetTensorSizeInBytes(output, &count));
  check(ort->GetTensorMutableData(output, (void **)&data));
  for (size_t i = 0; i < count / sizeof *data; i++) printf("%.7g\n", data[i]);

  allocator->Free(allocator, input_name), allocator->Free(allocator, output_name);
  ort->ReleaseValue(input), ort->ReleaseValue(output);
  ort->ReleaseSession(session), ort->ReleaseSessionOptions(options), ort->ReleaseEnv(env);
  return 0;
}
