package keeper

import (
	"log/slog"
	"os"

	"golang.org/x/sys/unix"
)

// A FIFO loses what it holds when nobody has it open. So a keeper that lingers keeps
// its tasks' FIFOs open, and logs the last output of one that ends while none serves.

// heldOutput is descriptors that are never read or closed.
type heldOutput []int

func (d taskDir) holdOutput() (held heldOutput) {
	for _, name := range []string{stdoutFile, stderrFile} {
		if fd, err := unix.Open(d.path(name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			held = append(held, fd)
		}
	}
	return held
}

// keepAcrossExec is for a process that will not fork again.
func (h heldOutput) keepAcrossExec() {
	for _, fd := range h {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFD, 0)
	}
}

// awaitLoggedOutput returns once the keeper that serves, or else the caller, has
// logged the last output of a task that has ended.
func (s store) awaitLoggedOutput(dir taskDir, run *runRecord) {
	poll(lingerTimeout, func() bool {
		if dir.has(exitFile) || !dir.has(stdoutFile) {
			return true
		}
		lock, err := os.Open(s.path(lockFile))
		if err != nil {
			return true
		}
		defer closeFiles(lock)
		if flock(lock, unix.LOCK_EX|unix.LOCK_NB) != nil {
			return false
		}
		dir.logUnreadOutput(run)
		return true
	})
}

// logUnreadOutput needs the store's lock, as a log has one writer.
func (d taskDir) logUnreadOutput(run *runRecord) {
	c := &console{dir: d, chunks: new(chunkPool), rests: make(chan struct{}, 1), log: slog.Default()}
	if run.LogPath != "" && c.connect() == nil && c.openLog(run) == nil {
		c.begin()
	}
	c.flush()
}
