/* What the player needs of the system and C does not give portably: atomics, a clock and pauses.
   Every atomic is sequentially consistent, which the hand-shakes around sleeping rely on. */
#ifndef AIOGPU_SYSTEM_H
#define AIOGPU_SYSTEM_H

#include <stdint.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#define NOGDI
#include <windows.h>
#else
#include <sched.h>
#include <time.h>
#endif

#ifdef _MSC_VER
#define shared_get(p) InterlockedOr64((p), 0)
#define shared_add(p, n) InterlockedAdd64((p), (n))
#define shared_swap(p, n) InterlockedExchange64((p), (n))
#define shared_replace(p, old, n) (InterlockedCompareExchange64((p), (n), (old)) == (old))
#else
#define shared_get(p) __atomic_load_n((p), __ATOMIC_SEQ_CST)
#define shared_add(p, n) __atomic_add_fetch((p), (n), __ATOMIC_SEQ_CST)
#define shared_swap(p, n) __atomic_exchange_n((p), (n), __ATOMIC_SEQ_CST)
#define shared_replace(p, old, n) __sync_bool_compare_and_swap((p), (old), (n))
#endif

static inline double clock_seconds(void) {
#ifdef _WIN32
    LARGE_INTEGER count, rate;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&rate);
    return (double)count.QuadPart / (double)rate.QuadPart;
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
#endif
}

/* One round of a spin. A polite one lets any other thread have the core. */
static inline void spin_once(int polite) {
#ifdef _WIN32
    if (polite) SwitchToThread(); else YieldProcessor();
#else
    if (polite) sched_yield();
#if defined(__x86_64__) || defined(__i386__)
    __asm__ __volatile__("pause");
#elif defined(__aarch64__)
    __asm__ __volatile__("yield");
#endif
#endif
}

#endif
