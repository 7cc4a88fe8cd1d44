/* The library's mutex, which stays usable across fork. See lock.h. */
#include "lock.h"

#include <pthread.h>
#include <time.h>

#include "holds.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock(void) {
    pthread_mutex_lock(&mutex);
}

bool lock_at_exit(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    return pthread_mutex_timedlock(&mutex, &deadline) == 0;
}

void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static void in_child(void) {
    holds_after_fork();
    unlock();
}

/* The mutex is held during a fork, so that the child never inherits a half-changed list. */
__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(lock, unlock, in_child);
}
