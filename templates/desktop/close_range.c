/* gVisor 20240729 refuses close_range(2) with an end above INT_MAX. GLib passes UINT_MAX whenever it
 * starts a program, so without this library Xfce could start none. No descriptor is that high. */

#include <limits.h>
#include <sys/syscall.h>
#include <unistd.h>

int close_range(unsigned first, unsigned last, int flags) {
  if (first <= INT_MAX && last > INT_MAX) {
    last = INT_MAX;
  }
  return syscall(SYS_close_range, first, last, flags);
}
