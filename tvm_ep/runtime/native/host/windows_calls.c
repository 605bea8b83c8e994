/* Running generated code on Windows, whose calling convention is not the System V one that the code
 * follows. The bridges between the two are written as bytes, since Microsoft's compiler has neither
 * an attribute for that convention nor inline assembly. */
#include <string.h>

#include "host/windows_api.h"

#define EMIT(at, bytes) (memcpy(at, bytes, sizeof bytes - 1), at += sizeof bytes - 1)

enum { PAGE = 4096, FIRST_SAVED_VECTOR = 6, VECTORS = 16, VECTOR_BYTES = 16 };

static bool make_executable(char *pages, size_t bytes) {
  DWORD before;
  return VirtualProtect(pages, bytes, PAGE_EXECUTE_READ, &before) &&
         FlushInstructionCache(GetCurrentProcess(), pages, bytes);
}

/* ---- From generated code to C ---- */

const size_t BRIDGE_BYTES = 48;

/* Windows keeps every register that System V keeps, and floats stay where they are. */
void *host_bridge(char *room, void *function, Signature signature) {
  char *at = room;
  EMIT(at, "\x48\x83\xec\x28"); /* sub rsp, 40: the callee's four words, and alignment */
  if (signature == UNIFORM) {
    EMIT(at, "\x49\x89\xc9"); /* mov r9, rcx */
    EMIT(at, "\x49\x89\xd0"); /* mov r8, rdx */
    EMIT(at, "\x48\x89\xf2"); /* mov rdx, rsi */
    EMIT(at, "\x48\x89\xf9"); /* mov rcx, rdi */
  } else {                    /* on Windows the float takes the first integer's place too */
    EMIT(at, "\x49\x89\xf0"); /* mov r8, rsi */
    EMIT(at, "\x48\x89\xfa"); /* mov rdx, rdi */
  }
  EMIT(at, "\x48\xb8"); /* mov rax, function */
  memcpy(at, &function, sizeof function);
  at += sizeof function;
  EMIT(at, "\xff\xd0");         /* call rax */
  EMIT(at, "\x48\x83\xc4\x28"); /* add rsp, 40 */
  EMIT(at, "\xc3");             /* ret */
  return room;
}

/* ---- From C to generated code ---- */

static int (*enter)(intptr_t a, intptr_t b, intptr_t c, intptr_t d, const void *function);

/* movaps between the stack and each of xmm6 to xmm15, in the direction that the opcode gives. */
static char *move_saved_vectors(char *at, char opcode) {
  for (int number = FIRST_SAVED_VECTOR; number < VECTORS; number++) {
    int32_t offset = (number - FIRST_SAVED_VECTOR) * VECTOR_BYTES;
    if (number >= 8) EMIT(at, "\x44"); /* the register's fourth bit */
    char instruction[] = {0x0f, opcode, (char)(0x84 | (number & 7) << 3), 0x24};
    memcpy(at, instruction, sizeof instruction);
    memcpy(at + sizeof instruction, &offset, sizeof offset);
    at += sizeof instruction + sizeof offset;
  }
  return at;
}

/* It saves what Windows expects a function to keep, and System V does not. */
static BOOL CALLBACK write_enter(INIT_ONCE *once, void *parameter, void **context) {
  enum { LOAD = 0x28, STORE = 0x29 };
  char *page = tvm_ep_allocate_pages(PAGE), *at = page;
  if (!page) return FALSE;
  EMIT(at, "\x48\x8b\x44\x24\x28");         /* mov rax, [rsp + 40]: the fifth argument */
  EMIT(at, "\x57\x56");                     /* push rdi; push rsi */
  EMIT(at, "\x48\x81\xec\xa8\x00\x00\x00"); /* sub rsp, 168: ten vectors, and alignment */
  at = move_saved_vectors(at, STORE);
  EMIT(at, "\x48\x89\xcf"); /* mov rdi, rcx */
  EMIT(at, "\x48\x89\xd6"); /* mov rsi, rdx */
  EMIT(at, "\x4c\x89\xc2"); /* mov rdx, r8 */
  EMIT(at, "\x4c\x89\xc9"); /* mov rcx, r9 */
  EMIT(at, "\xff\xd0");     /* call rax */
  at = move_saved_vectors(at, LOAD);
  EMIT(at, "\x48\x81\xc4\xa8\x00\x00\x00"); /* add rsp, 168 */
  EMIT(at, "\x5e\x5f\xc3");                 /* pop rsi; pop rdi; ret */
  if (!make_executable(page, PAGE)) return tvm_ep_free_pages(page, PAGE), FALSE;
  memcpy((void *)&enter, &page, sizeof page);
  return TRUE;
}

int host_call(const void *function, intptr_t a, intptr_t b, intptr_t c, intptr_t d) {
  return enter(a, b, c, d, function);
}

bool host_seal_code(char *pages, size_t bytes, Problem *problem) {
  static INIT_ONCE once = INIT_ONCE_STATIC_INIT;
  if (make_executable(pages, bytes) && InitOnceExecuteOnce(&once, write_enter, NULL, NULL))
    return true;
  Problem cause = last_error();
  return complain(problem, "the system does not let this process make memory executable (%s), as "
                           "under Arbitrary Code Guard", cause.text);
}
