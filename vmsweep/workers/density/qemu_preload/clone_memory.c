/*
 * Let a clone of a snapshot cost the host only the memory that its guest is using.
 *
 * QEMU maps a snapshot's sealed memory file privately, so that all clones share the pages that they have not written.
 * That has two faults, which no option of QEMU's cures. This library is loaded into QEMU with LD_PRELOAD, and cures
 * each by wrapping one function of the C library. It changes nothing for a file that is not sealed against writing.
 */

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Each replaced hole is a mapping of its own, and Linux allows a process about 65,000 of those. */
#define MOST_HOLES 8192
#define SMALLEST_HOLE (256 * 1024)

static bool is_sealed(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_WRITE);
}

static void *system_mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    return (void *)syscall(SYS_mmap, address, length, (long)protection, (long)flags, (long)fd, offset);
}

/*
 * When a guest first touches a hole of the file, Linux adds a page to the file as well as to the clone, and the file
 * never shrinks again. So map ordinary zeroed memory over the holes. The guest sees the same bytes.
 */
void *mmap64(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
    char *start = system_mmap(address, length, protection, flags, fd, offset);
    if (start == MAP_FAILED || fd < 0 || offset != 0 || !(flags & MAP_PRIVATE) || !is_sealed(fd)) {
        return start;
    }
    int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    off_t end = length;
    off_t hole = lseek(fd, 0, SEEK_HOLE);
    for (int replaced = 0; hole >= 0 && hole < end && replaced < MOST_HOLES;) {
        off_t data = lseek(fd, hole, SEEK_DATA);
        if (data < 0 || data > end) {
            data = end; /* The file has no more data. */
        }
        if (data - hole >= SMALLEST_HOLE) {
            if (system_mmap(start + hole, data - hole, protection, anonymous, -1, 0) == MAP_FAILED) {
                return MAP_FAILED;
            }
            replaced++;
        }
        hole = lseek(fd, data, SEEK_HOLE);
    }
    return start;
}

/*
 * When a guest reports free pages, QEMU first punches a hole in the file, and drops the clone's own copies only if that
 * works. The seal forbids the hole, so report success without making one. The guest does not care what a free page holds.
 */
int fallocate64(int fd, int mode, off_t offset, off_t length)
{
    if ((mode & FALLOC_FL_PUNCH_HOLE) && is_sealed(fd)) {
        return 0;
    }
    return syscall(SYS_fallocate, (long)fd, (long)mode, offset, length);
}
