package crilog

import (
	"path/filepath"
	"runtime"
	"sync"

	"github.com/fsnotify/fsnotify"
)

// Followers share one watcher, as Linux gives a user only 128 by default. The zero
// value is ready, and holds nothing while no log is followed.
type Followers struct {
	// watching guards watcher, whose calls may wait for dispatch. It is taken before mu.
	watching sync.Mutex
	watcher  *fsnotify.Watcher

	mu    sync.Mutex
	byDir map[string]map[chan struct{}]bool
}

// join returns a channel that is ready whenever the directory may have changed.
// Unless watched, it may stay silent, and the follower must poll.
func (f *Followers) join(dir string) (changed <-chan struct{}, watched bool, leave func()) {
	wake := make(chan struct{}, 1)
	// With kqueue, a write to a new file can come before the watch on it.
	watched = f.add(dir, wake) == nil && runtime.GOOS == "linux"
	return wake, watched, func() { f.remove(dir, wake) }
}

func (f *Followers) add(dir string, wake chan struct{}) error {
	f.watching.Lock()
	defer f.watching.Unlock()
	if f.watcher == nil {
		watcher, err := fsnotify.NewWatcher()
		if err != nil {
			return err
		}
		f.watcher = watcher
		go f.dispatch(f.watcher)
	}
	f.mu.Lock()
	if f.byDir == nil {
		f.byDir = map[string]map[chan struct{}]bool{}
	}
	if f.byDir[dir] == nil {
		f.byDir[dir] = map[chan struct{}]bool{}
	}
	f.byDir[dir][wake] = true
	f.mu.Unlock()
	return f.watcher.Add(dir)
}

func (f *Followers) remove(dir string, wake chan struct{}) {
	f.watching.Lock()
	defer f.watching.Unlock()
	f.mu.Lock()
	delete(f.byDir[dir], wake)
	lastInDir := len(f.byDir[dir]) == 0
	if lastInDir {
		delete(f.byDir, dir)
	}
	lastOfAll := len(f.byDir) == 0
	f.mu.Unlock()
	switch {
	case f.watcher == nil:
	case lastOfAll:
		_ = f.watcher.Close()
		f.watcher = nil
	case lastInDir:
		_ = f.watcher.Remove(dir) // the watch may have gone with its directory
	}
}

// dispatch never waits for a follower, so one that is stalled holds up no other.
func (f *Followers) dispatch(watcher *fsnotify.Watcher) {
	for {
		select {
		case event, open := <-watcher.Events:
			if !open {
				return
			}
			f.mu.Lock()
			wakeAll(f.byDir[filepath.Dir(event.Name)])
			f.mu.Unlock()
		case <-watcher.Errors: // events were lost
			f.mu.Lock()
			for _, followers := range f.byDir {
				wakeAll(followers)
			}
			f.mu.Unlock()
		}
	}
}

func wakeAll(followers map[chan struct{}]bool) {
	for wake := range followers {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
}
