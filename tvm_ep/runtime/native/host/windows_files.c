/* Windows' paths, mapped files and access lists. */
#include <stdlib.h>
#include <string.h>

#include "host/windows_api.h"

#include <aclapi.h>

static const char SEPARATORS[] = "/\\";

/* ---- Paths ---- */

wchar_t *wide_path(const char *path) {
  int length = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
  wchar_t *wide = length > 0 ? malloc(length * sizeof *wide) : NULL;
  if (wide) MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
  return wide;
}

char *host_path_as_text(const HostChar *path) {
  int length = WideCharToMultiByte(CP_UTF8, 0, path, -1, NULL, 0, NULL, NULL);
  char *text = length > 0 ? malloc(length) : NULL;
  if (text) WideCharToMultiByte(CP_UTF8, 0, path, -1, text, length, NULL, NULL);
  return text;
}

size_t host_folder_length(const char *path) {
  size_t length = strlen(path);
  while (length > 0 && !strchr(SEPARATORS, path[length - 1])) length--;
  bool has_only_a_drive = length == 0 && path[0] && path[1] == ':';
  return has_only_a_drive ? 2 : length;
}

/* A colon names a drive or a stream. Windows drops spaces and dots at the end of a name, so
 * whatever is only those, and begins with two dots, may mean the parent. */
bool host_leaves_folder(const char *name) {
  for (const char *part = name; *part; part += strspn(part, SEPARATORS)) {
    size_t length = strcspn(part, SEPARATORS);
    if (strncmp(part, "..", 2) == 0 && strspn(part, ". ") >= length) return true;
    part += length;
  }
  return !*name || strchr(SEPARATORS, *name) || strchr(name, ':');
}

/* ---- Mapping ---- */

static bool map_open_file(MappedFile *file) {
  HANDLE handle = (HANDLE)file->handle;
  BY_HANDLE_FILE_INFORMATION status;
  if (!GetFileInformationByHandle(handle, &status)) return false;
  FILE_ID_INFO id; /* ReFS needs all its 128 bits, and FAT has only the older number */
  if (GetFileInformationByHandleEx(handle, FileIdInfo, &id, sizeof id)) {
    file->identity[0] = id.VolumeSerialNumber;
    memcpy(file->identity + 1, &id.FileId, sizeof id.FileId);
  } else {
    file->identity[0] = status.dwVolumeSerialNumber;
    file->identity[1] = (uint64_t)status.nFileIndexHigh << 32 | status.nFileIndexLow;
  }
  size_t size = (uint64_t)status.nFileSizeHigh << 32 | status.nFileSizeLow;
  if (size == 0) return true;
  HANDLE section = CreateFileMappingW(handle, NULL, PAGE_READONLY, 0, 0, NULL);
  if (!section) return false;
  char *data = MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0);
  if (data) file->bytes = (Bytes){data, size};
  CloseHandle(section);
  return data != NULL;
}

/* While the file is open, others may rename it but not write to it. So it needs no watching. */
bool tvm_ep_map_file(const char *path, bool is_watched, MappedFile *file, Problem *problem) {
  wchar_t *wide = wide_path(path);
  if (!wide) return complain(problem, "there is no memory for its path");
  HANDLE handle = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                              OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
  *file = (MappedFile){.bytes = {""}, .handle = (intptr_t)handle};
  bool is_mapped = handle != INVALID_HANDLE_VALUE && map_open_file(file);
  if (!is_mapped) {
    DWORD error = GetLastError();
    bool is_missing = error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND;
    *problem = is_missing ? (Problem){"it is missing"} : last_error();
    tvm_ep_unmap_file(file);
  }
  free(wide);
  return is_mapped;
}

void tvm_ep_unmap_file(MappedFile *file) {
  if (file->bytes.size > 0) UnmapViewOfFile(file->bytes.data);
  if ((HANDLE)file->handle != INVALID_HANDLE_VALUE) CloseHandle((HANDLE)file->handle);
}

void tvm_ep_drop_file_pages(const char *start, size_t bytes) {
  VirtualUnlock((void *)start, bytes); /* unlocked pages leave the working set */
}

FileState host_file_state(const MappedFile *file) {
  return (FileState){file->bytes.size, .is_settled = true};
}

/* ---- Who may write to a file ---- */

/* Whether it is this process's user, or one who could change the user's programs anyway. */
static bool is_trusted(PSID who) {
  static const WELL_KNOWN_SID_TYPE TRUSTED[] = {WinLocalSystemSid, WinBuiltinAdministratorsSid,
                                                WinCreatorOwnerSid, WinCreatorOwnerRightsSid};
  for (size_t i = 0; i < COUNT(TRUSTED); i++)
    if (IsWellKnownSid(who, TRUSTED[i])) return true;
  union {
    TOKEN_USER token;
    char room[sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE];
  } user;
  HANDLE token;
  DWORD size;
  if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token)) return false;
  bool is_user = GetTokenInformation(token, TokenUser, &user, sizeof user, &size) &&
                 EqualSid(who, user.token.User.Sid);
  CloseHandle(token);
  return is_user;
}

static bool lets_only_trusted_write(ACL *list) {
  const DWORD writing = FILE_WRITE_DATA | FILE_APPEND_DATA | FILE_DELETE_CHILD | DELETE |
                        WRITE_DAC | WRITE_OWNER | GENERIC_WRITE | GENERIC_ALL;
  for (DWORD i = 0; i < list->AceCount; i++) {
    ACCESS_ALLOWED_ACE *rule;
    if (!GetAce(list, i, (void **)&rule)) return false;
    if (rule->Header.AceType == ACCESS_DENIED_ACE_TYPE || !(rule->Mask & writing)) continue;
    if (rule->Header.AceType != ACCESS_ALLOWED_ACE_TYPE || !is_trusted(&rule->SidStart))
      return false;
  }
  return true;
}

/* Whether only this user and the administrators could have written a file or a folder. */
EXPORT bool tvm_ep_is_private(const wchar_t *path) {
  PSID owner;
  ACL *list;
  PSECURITY_DESCRIPTOR descriptor;
  DWORD parts = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;
  if (GetNamedSecurityInfoW((wchar_t *)path, SE_FILE_OBJECT, parts, &owner, NULL, &list, NULL,
                            &descriptor) != ERROR_SUCCESS)
    return false;
  bool is_private = owner && is_trusted(owner) && list && lets_only_trusted_write(list);
  LocalFree(descriptor);
  return is_private;
}
