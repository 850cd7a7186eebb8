package keeper

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"strconv"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
)

func takeLock(store store, wait bool) (*os.File, error) {
	how := unix.LOCK_EX
	if !wait {
		how |= unix.LOCK_NB
	}
	for {
		if err := store.create(); err != nil {
			return nil, err
		}
		lock, err := os.OpenFile(store.path(lockFile), os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		if err := flock(lock, how); err != nil {
			closeFiles(lock)
			return nil, err
		}
		if held, err := lock.Stat(); err != nil || isAt(held, lock.Name()) {
			// The PID is for people, and a full disk must not keep the keeper from starting.
			_ = lock.Truncate(0)
			_, _ = lock.WriteString(strconv.Itoa(os.Getpid()) + "\n")
			return lock, err
		}
		// The file was deleted during the wait, so its lock excludes nobody.
		closeFiles(lock)
	}
}

// kept reports whether a keeper holds the store's lock.
func (s store) kept() (bool, error) { return isLocked(s.path(lockFile)) }

func isLocked(path string) (bool, error) {
	lock, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer closeFiles(lock)
	if err := flock(lock, unix.LOCK_SH|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return true, nil
	} else if err != nil {
		return false, err
	}
	// A child that is being forked shares the descriptor, so closing it may not unlock it.
	return false, flock(lock, unix.LOCK_UN)
}

// watchDisplacement returns a channel that is closed when the lock or the socket
// is deleted: the keeper is then either not the only one, or out of reach.
func watchDisplacement(store store, log *slog.Logger) <-chan struct{} {
	lock, lockErr := os.Stat(store.path(lockFile))
	socket, socketErr := os.Stat(store.path(socketFile))
	displaced := make(chan struct{})
	if lockErr != nil || socketErr != nil {
		close(displaced)
		return displaced
	}
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		err = watcher.Add(store.dir)
	}
	if err != nil {
		log.Warn("Will not notice if the state directory is deleted", "err", err)
		return nil
	}
	go func() {
		defer close(displaced)
		for isAt(lock, store.path(lockFile)) && isAt(socket, store.path(socketFile)) {
			select {
			case <-watcher.Events:
			case <-watcher.Errors:
			}
		}
	}()
	return displaced
}

func isAt(file os.FileInfo, path string) bool {
	now, err := os.Stat(path)
	return err == nil && os.SameFile(file, now)
}

// flockWithin takes an exclusive lock, or returns EWOULDBLOCK.
func flockWithin(file *os.File, patience time.Duration) (err error) {
	poll(patience, func() bool {
		err = flock(file, unix.LOCK_EX|unix.LOCK_NB)
		return !errors.Is(err, unix.EWOULDBLOCK)
	})
	return err
}

// poll waits, for no longer than patience, on something that offers no watch.
func poll(patience time.Duration, done func() bool) {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; !done() && time.Now().Before(deadline); pause = min(2*pause, 100*time.Millisecond) {
		time.Sleep(pause)
	}
}

func flock(file *os.File, how int) error {
	for {
		if err := unix.Flock(int(file.Fd()), how); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("flock", err)
		}
	}
}
