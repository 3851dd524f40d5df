/* Mends faults of DMTCP 4.2. It is compiled when a job starts, and stored with each image. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#define DMTCP_PACKAGE_VERSION "4.2" /* or else it looks for a header that is not installed */
#include "dmtcp.h"

/* DMTCP makes each pipe a socket. At a checkpoint, one of the processes that share it reads it
 * empty. If the writer has gone, that process gets the data back in a new socket, and the others
 * find the end of their input: `cat list | while read ...` stops early. So DMTCP gets a copy to
 * read, and the process gets the original back as it goes on. */

enum { MOST_KEPT = 1024, FIRST_KEPT = 842 };

/* The C library's second names, which DMTCP does not intercept. */
int __close(int), __dup2(int, int), __fcntl(int, int, ...), __open(const char *, int, ...);

static struct { int fd, original, flags; } kept[MOST_KEPT];
static int kept_count, is_checkpointing;

static void keep(int fd) {
    int original = __fcntl(fd, F_DUPFD_CLOEXEC, FIRST_KEPT);
    if (original < 0 || kept_count == MOST_KEPT)
        abort(); /* going on would lose data */
    kept[kept_count].fd = fd;
    kept[kept_count].original = original;
    kept[kept_count++].flags = __fcntl(fd, F_GETFD);
}

static void swap_for_copy(int fd) {
    struct pollfd state = {.fd = fd};
    struct stat ours, other;
    int size, pair[2], room = 1 << 30;
    for (int i = 0; i < kept_count; i++)
        if (kept[i].fd == fd)
            return;
    if (fstat(fd, &ours) || !S_ISSOCK(ours.st_mode) || poll(&state, 1, 0) < 1 ||
        !(state.revents & POLLHUP) || ioctl(fd, FIONREAD, &size) || !size)
        return;
    for (int each = 0; each < FIRST_KEPT || each <= fd; each++)
        if (!fstat(each, &other) && other.st_ino == ours.st_ino && other.st_dev == ours.st_dev)
            keep(each);
    char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED || recv(fd, data, size, MSG_PEEK | MSG_DONTWAIT) != size ||
        socketpair(AF_UNIX, SOCK_STREAM, 0, pair) ||
        setsockopt(pair[1], SOL_SOCKET, SO_SNDBUF, &room, sizeof room) ||
        send(pair[1], data, size, MSG_DONTWAIT) != size)
        abort();
    __fcntl(pair[0], F_SETOWN, __fcntl(fd, F_GETOWN));
    __dup2(pair[0], fd);
    close(pair[0]);
    close(pair[1]);
    munmap(data, size);
}

/* A restart rewinds each open folder, so a program that works through one would meet its files
 * twice. */
static off_t positions[FIRST_KEPT];

static void note_positions(void) {
    struct stat file;
    for (int fd = 0; fd < FIRST_KEPT; fd++)
        positions[fd] = !fstat(fd, &file) && S_ISDIR(file.st_mode) ? lseek(fd, 0, SEEK_CUR) : 0;
}

/* A restart opens a named pipe for writing too, so its reader would never find the end. */
static char reads_fifo[FIRST_KEPT];

static void note_readers(void) {
    struct stat file;
    struct statfs system;
    for (int fd = 0; fd < FIRST_KEPT; fd++)
        reads_fifo[fd] = !fstat(fd, &file) && S_ISFIFO(file.st_mode) && !fstatfs(fd, &system) &&
                         system.f_type != PIPEFS_MAGIC &&
                         (__fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY;
}

static void reopen_for_reading(int fd) {
    char name[32];
    snprintf(name, sizeof name, "/proc/self/fd/%d", fd);
    int flags = __fcntl(fd, F_GETFD), reader = __open(name, O_RDONLY | O_NONBLOCK);
    if (reader < 0)
        return;
    __fcntl(reader, F_SETFL, __fcntl(fd, F_GETFL));
    __dup2(reader, fd);
    __fcntl(fd, F_SETFD, flags);
    __close(reader);
}

static void on_event(DmtcpEvent_t event, DmtcpEventData_t *data) {
    if (event == DMTCP_EVENT_PRECHECKPOINT) {
        note_positions();
        note_readers();
    }
    for (int fd = 0; event == DMTCP_EVENT_RESTART && fd < FIRST_KEPT; fd++)
        if (reads_fifo[fd])
            reopen_for_reading(fd);
    for (int fd = 0; event == DMTCP_EVENT_RESTART && fd < FIRST_KEPT; fd++)
        if (positions[fd] > 0)
            lseek(fd, positions[fd], SEEK_SET);
    if (event == DMTCP_EVENT_PRECHECKPOINT)
        is_checkpointing = 1;
    for (int i = 0; event == DMTCP_EVENT_RESUME && i < kept_count; i++) {
        __dup2(kept[i].original, kept[i].fd);
        __fcntl(kept[i].fd, F_SETFD, kept[i].flags);
        __close(kept[i].original);
    }
    if (event == DMTCP_EVENT_RESUME || event == DMTCP_EVENT_RESTART)
        is_checkpointing = kept_count = 0;
}

static DmtcpPluginDescriptor_t plugin = {
    DMTCP_PLUGIN_API_VERSION, DMTCP_PACKAGE_VERSION, "ckptserver", "", "", "", on_event,
};
DMTCP_DECL_PLUGIN(plugin)

/* A copy of stdin, stdout or stderr, such as a shell makes at each redirection, is restored only in
 * the process that was chosen to look after it. So each process is told that it was. */
static int is_stream(int fd) {
    struct statfs system;
    struct stat file;
    return (!fstatfs(fd, &system) && system.f_type == PIPEFS_MAGIC) ||
           (!fstat(fd, &file) && S_ISCHR(file.st_mode) && file.st_rdev == makedev(1, 3));
}

static int control(int fd, int command, void *argument) {
    int result = NEXT_FNC(fcntl)(fd, command, argument);
    /* This is how a process learns whether it was chosen. */
    if (!is_checkpointing || command != F_GETOWN)
        return result;
    if (is_stream(fd))
        return getpid();
    if (result == getpid())
        swap_for_copy(fd);
    return result;
}

#define DEFINE_CONTROL(name)                   \
    int name(int fd, int command, ...) {       \
        va_list rest;                          \
        va_start(rest, command);               \
        void *argument = va_arg(rest, void *); \
        va_end(rest);                          \
        return control(fd, command, argument); \
    }

DEFINE_CONTROL(fcntl)

/* DMTCP restores only the descriptors that it saw being made. It overlooks tmpfile, shm_open, and
 * the names for large files, which Python, Perl and gfortran call. */

DEFINE_CONTROL(fcntl64)

int mkstemp64(char *name) { return mkstemp(name); }
int mkostemp64(char *name, int flags) { return mkostemp(name, flags); }
int mkstemps64(char *name, int suffix) { return mkstemps(name, suffix); }
int mkostemps64(char *name, int suffix, int flags) { return mkostemps(name, suffix, flags); }

int shm_open(const char *name, int flags, mode_t mode) {
    char path[4096];
    snprintf(path, sizeof path, "/dev/shm/%s", name + strspn(name, "/"));
    return open(path, flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

FILE *tmpfile(void) {
    char name[4096];
    snprintf(name, sizeof name, "%s/tmpfXXXXXX", getenv("TMPDIR") ?: "/tmp");
    int fd = mkstemp(name);
    if (fd < 0)
        return NULL;
    unlink(name);
    return fdopen(fd, "w+");
}

FILE *tmpfile64(void) { return tmpfile(); }

/* A socket cannot be opened by its name in /dev/fd, as the pipe that it stands for could. Shells do
 * that for `<(...)`, and programs for /dev/stdin and /dev/stdout. A copy serves as well. */
static int copy_named(const char *path, int flags) {
    static const char *streams[] = {"/dev/stdin", "/dev/stdout", "/dev/stderr"};
    int fd = -1;
    if (errno != ENXIO)
        return -1;
    if (sscanf(path, "/dev/fd/%d", &fd) < 1 && sscanf(path, "/proc/self/fd/%d", &fd) < 1)
        for (fd = 2; fd >= 0 && strcmp(path, streams[fd]);)
            fd--;
    return fd < 0 ? -1 : fcntl(fd, flags & O_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD, 0);
}

#define DEFINE_OPEN(name)                                                        \
    int name(const char *path, int flags, ...) {                                 \
        va_list rest;                                                            \
        va_start(rest, flags);                                                   \
        int fd = NEXT_FNC(name)(path, flags, va_arg(rest, mode_t));              \
        va_end(rest);                                                            \
        return fd < 0 ? copy_named(path, flags) : fd;                            \
    }                                                                            \
    FILE *f##name(const char *path, const char *mode) {                          \
        FILE *file = NEXT_FNC(f##name)(path, mode);                              \
        int fd = file ? -1 : copy_named(path, strchr(mode, 'e') ? O_CLOEXEC : 0); \
        return fd < 0 ? file : fdopen(fd, mode);                                 \
    }

DEFINE_OPEN(open)
DEFINE_OPEN(open64)
