// Package procio handles the descriptors that connect processes: pipes, FIFOs, terminals, Unix
// sockets and file locks.
package procio

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// CloseOnExecAll marks every descriptor above 2 close-on-exec, so that no child
// gets those that this process inherited.
func CloseOnExecAll() error {
	dir, err := os.Open(descriptorDir)
	if err != nil {
		return fmt.Errorf("list open descriptors: %w", err)
	}
	defer Close(dir)
	names, err := dir.Readdirnames(0)
	if err != nil {
		return fmt.Errorf("list open descriptors: %w", err)
	}
	for _, name := range names {
		if fd, err := strconv.Atoi(name); err == nil && fd > 2 {
			unix.CloseOnExec(fd)
		}
	}
	return nil
}

// Close closes files that hold no unwritten data. Any may be nil or already closed.
func Close(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// Pollable takes over fd as a file whose reads and writes block no thread.
func Pollable(fd int, name string) (*os.File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

// OpenFIFO opens a FIFO without waiting for its other end. The file is pollable, unless it is
// blocking, as one that a child inherits should be.
func OpenFIFO(path string, access int, blocking bool) (*os.File, error) {
	fd, err := unix.Open(path, access|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	if err := unix.SetNonblock(fd, !blocking); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), path), nil
}

// Flock calls flock(2), and retries if a signal interrupts it.
func Flock(file *os.File, how int) error {
	for {
		if err := unix.Flock(int(file.Fd()), how); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("flock", err)
		}
	}
}

// FlockWithin takes an exclusive lock, or returns EWOULDBLOCK after the timeout.
func FlockWithin(file *os.File, timeout time.Duration) (err error) {
	PollFor(timeout, func() bool {
		err = Flock(file, unix.LOCK_EX|unix.LOCK_NB)
		return !errors.Is(err, unix.EWOULDBLOCK)
	})
	return err
}

// IsLocked reports whether a process holds an exclusive lock on the file. A missing file is not locked.
func IsLocked(path string) (bool, error) {
	lock, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer Close(lock)
	if err := Flock(lock, unix.LOCK_SH|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return true, nil
	} else if err != nil {
		return false, err
	}
	// A child that is being forked shares the descriptor, so closing it may not unlock it.
	return false, Flock(lock, unix.LOCK_UN)
}

// Poll waits for something that offers no notification. It calls done at once, and then after
// pauses that double from a millisecond to maxPause. It reports whether done held before ctx ended.
func Poll(ctx context.Context, maxPause time.Duration, done func() bool) bool {
	backoff := wait.Backoff{Duration: time.Millisecond, Factor: 2, Cap: maxPause, Steps: math.MaxInt}
	return backoff.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) { return done(), nil }) == nil
}

// PollFor is Poll with a timeout in place of a context. It always calls done once more when the
// time is up, so that a caller that was paused does not act on an old answer.
func PollFor(timeout time.Duration, done func() bool) {
	deadline := time.Now().Add(timeout)
	Poll(context.Background(), 100*time.Millisecond, func() bool {
		late := time.Now().After(deadline)
		return done() || late
	})
}

// SocketPair returns two connected sockets. It holds ForkLock because macOS has no SOCK_CLOEXEC.
func SocketPair() (a, b *os.File, err error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	unix.CloseOnExec(ends[0])
	unix.CloseOnExec(ends[1])
	return os.NewFile(uintptr(ends[0]), "socket"), os.NewFile(uintptr(ends[1]), "socket"), nil
}
