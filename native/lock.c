/* The library's mutex, which stays usable across fork. See lock.h. */
#include "lock.h"

#include <pthread.h>

#include "holds.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void lock(void) {
    pthread_mutex_lock(&mutex);
}

bool try_lock(void) {
    return pthread_mutex_trylock(&mutex) == 0;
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
