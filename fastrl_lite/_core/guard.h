/* Surviving a bus error, which is how a mapped file reports that it was cut short, or that its disk is full or broken.

   Other code replaces signal handlers without telling us: faulthandler does, and so do DataLoader workers and Ray.
   So each guarded call checks that ours is in place. A bus error anywhere else goes to the handler that we displaced. */
#pragma once
#include <setjmp.h>
#include <signal.h>

static __thread sigjmp_buf *volatile guard_exit; /* set while this thread is in a guarded call */
static struct sigaction displaced_action;

static void on_bus_error(int number) {
    if (guard_exit)
        siglongjmp(*guard_exit, 1);
    sigaction(number, &displaced_action, NULL);
    displaced_action.sa_flags = 0;
    displaced_action.sa_handler = SIG_DFL; /* that handler may pass the signal back to ours */
    raise(number);
}

/* Call with the GIL, before `run_guarded`. */
static void install_guard(void) {
    struct sigaction found, own = {0};
    sigaction(SIGBUS, NULL, &found);
    if (found.sa_handler == on_bus_error)
        return;
    displaced_action = found;
    own.sa_handler = on_bus_error;
    own.sa_flags = SA_NODEFER; /* so that the jump out of the handler leaves the signal unblocked */
    sigaction(SIGBUS, &own, NULL);
}

/* 1 if `task` ran to its end, and 0 if a bus error cut it short. It must take no lock and allocate nothing. */
static int run_guarded(void (*task)(void *), void *arguments) {
    sigjmp_buf exit;
    if (sigsetjmp(exit, 0)) {
        guard_exit = NULL;
        return 0;
    }
    guard_exit = &exit;
    task(arguments);
    guard_exit = NULL;
    return 1;
}
