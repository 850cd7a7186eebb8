package daemon

import (
	"log/slog"
	"os"
	"strconv"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// takeLock takes the lock that makes this process the store's only keeper. Unless block is set, it
// returns EWOULDBLOCK if another keeper holds it.
func takeLock(store keeper.TaskStore, block bool) (*os.File, error) {
	how := unix.LOCK_EX
	if !block {
		how |= unix.LOCK_NB
	}
	for {
		if err := store.Create(); err != nil {
			return nil, err
		}
		lock, err := os.OpenFile(store.Path(keeper.LockFile), os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		if err := procio.Flock(lock, how); err != nil {
			procio.Close(lock)
			return nil, err
		}
		if held, err := lock.Stat(); err != nil || isAt(held, lock.Name()) {
			// The PID is for people, and a full disk must not keep the keeper from starting.
			_ = lock.Truncate(0)
			_, _ = lock.WriteString(strconv.Itoa(os.Getpid()) + "\n")
			return lock, err
		}
		// The file was deleted during the wait, so its lock excludes nobody.
		procio.Close(lock)
	}
}

// watchDeletion returns a channel that is closed when the lock or the socket is deleted. The keeper
// is then either not the only one, or unreachable.
func watchDeletion(store keeper.TaskStore, log *slog.Logger) <-chan struct{} {
	lock, lockErr := os.Stat(store.Path(keeper.LockFile))
	socket, socketErr := os.Stat(store.Path(keeper.SocketFile))
	deleted := make(chan struct{})
	if lockErr != nil || socketErr != nil {
		close(deleted)
		return deleted
	}
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		err = watcher.Add(store.Dir)
	}
	if err != nil {
		log.Warn("will not notice if the state directory is deleted", "error", err)
		return nil
	}
	go func() {
		defer close(deleted)
		for isAt(lock, store.Path(keeper.LockFile)) && isAt(socket, store.Path(keeper.SocketFile)) {
			select {
			case <-watcher.Events:
			case <-watcher.Errors:
			}
		}
	}()
	return deleted
}

func isAt(file os.FileInfo, path string) bool {
	now, err := os.Stat(path)
	return err == nil && os.SameFile(file, now)
}
