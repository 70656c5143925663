/* gVisor 20240729 has no packet mode (TIOCPKT), without which VTE's terminals start no shell. Where
 * it is refused, this library gives each read from a terminal's master that mode's leading byte. */

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_bool is_emulated;

/* The programs in the terminal have no use for it. */
__attribute__((constructor)) static void keep_from_children(void) { unsetenv("LD_PRELOAD"); }

int ioctl(int descriptor, unsigned long request, ...) {
  va_list arguments;
  va_start(arguments, request);
  int result = syscall(SYS_ioctl, descriptor, request, va_arg(arguments, void *));
  va_end(arguments);
  if (result < 0 && request == TIOCPKT && errno == ENOTTY) {
    is_emulated = 1;
    return 0;
  }
  return result;
}

ssize_t read(int descriptor, void *buffer, size_t size) {
  unsigned number;
  if (!is_emulated || size < 2 || syscall(SYS_ioctl, descriptor, TIOCGPTN, &number) < 0) {
    return syscall(SYS_read, descriptor, buffer, size);
  }
  char *packet = buffer;
  ssize_t length = syscall(SYS_read, descriptor, packet + 1, size - 1);
  if (length <= 0) {
    return length;
  }
  packet[0] = TIOCPKT_DATA;
  return length + 1;
}
