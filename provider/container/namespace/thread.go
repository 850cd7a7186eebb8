//go:build linux

package namespace

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

// Pinned tells a pin from a missing file, and from the bare file that a crash or an unmount leaves.
func Pinned(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.NSFS_MAGIC
}

// ofThread is the calling thread's namespace of the pin's kind. Pins in a Set's folder are named as in /proc.
func ofThread(pin string) string {
	if filepath.Dir(pin) == netnsDir {
		return "/proc/thread-self/ns/net"
	}
	return "/proc/thread-self/ns/" + filepath.Base(pin)
}

// inside runs work on a thread that has joined the pinned namespace.
func inside(pin string, work func() error) error {
	return borrowThread(pin, func() error {
		target, err := os.Open(pin)
		if err != nil {
			return err
		}
		defer target.Close()
		if err := unix.Setns(int(target.Fd()), 0); err != nil {
			return fmt.Errorf("enter the namespace %s: %w", pin, err)
		}
		return work()
	})
}

// borrowThread runs work, which may move its thread to another namespace of the
// pin's kind, and moves the thread back.
func borrowThread(pin string, work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread stands for the process in /proc. While it is
			// held here, the second attempt cannot land on it.
			defer runtime.UnlockOSThread()
			done <- borrowThread(pin, work)
			return
		}
		home, err := os.Open(ofThread(pin))
		if err != nil {
			runtime.UnlockOSThread()
			done <- err
			return
		}
		defer home.Close()
		err = work()
		if stuck := unix.Setns(int(home.Fd()), 0); stuck != nil {
			// A thread that is still locked ends with its goroutine.
			done <- errors.Join(err, fmt.Errorf("leave the namespace %s: %w", pin, stuck))
			return
		}
		runtime.UnlockOSThread()
		done <- err
	}()
	return <-done
}
