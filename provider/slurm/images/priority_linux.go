package images

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// niceness yields to a login node's other users. It is not the highest, as the agent's garbage
// collector has to wait for every thread.
const niceness = 10

// goAtLowPriority runs work on a thread of its own, since Linux keeps a priority for each thread.
func goAtLowPriority(work func()) {
	go func() {
		// The thread stays locked and so ends with work: an ordinary user cannot raise its priority again.
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread never ends. It is held until another has been chosen.
			started := make(chan struct{})
			goAtLowPriority(func() {
				close(started)
				work()
			})
			<-started
			runtime.UnlockOSThread()
			return
		}
		_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), niceness) // It fails if the priority is lower already.
		work()
	}()
}
