package crilog

import (
	"path/filepath"
	"sync"

	"github.com/fsnotify/fsnotify"
)

// Followers share one watcher, as Linux gives a user only 128 by default. The zero
// value is ready, and holds nothing while no log is followed.
type Followers struct {
	// watching guards watcher, whose calls may wait for dispatch. It is taken before mu.
	watching sync.Mutex
	watcher  *fsnotify.Watcher

	mu       sync.Mutex
	byFolder map[string]map[chan struct{}]bool
}

// join returns a channel that is ready whenever the folder may have changed.
func (f *Followers) join(folder string) (changed <-chan struct{}, leave func(), err error) {
	wake := make(chan struct{}, 1)
	if err := f.add(folder, wake); err != nil {
		f.remove(folder, wake)
		return nil, nil, err
	}
	return wake, func() { f.remove(folder, wake) }, nil
}

func (f *Followers) add(folder string, wake chan struct{}) (err error) {
	f.watching.Lock()
	defer f.watching.Unlock()
	if f.watcher == nil {
		if f.watcher, err = fsnotify.NewWatcher(); err != nil {
			return err
		}
		go f.dispatch(f.watcher)
	}
	f.mu.Lock()
	if f.byFolder == nil {
		f.byFolder = map[string]map[chan struct{}]bool{}
	}
	if f.byFolder[folder] == nil {
		f.byFolder[folder] = map[chan struct{}]bool{}
	}
	f.byFolder[folder][wake] = true
	f.mu.Unlock()
	// Without its folder, the log was removed and has only its end left to report.
	return ignoreMissing(f.watcher.Add(folder))
}

func (f *Followers) remove(folder string, wake chan struct{}) {
	f.watching.Lock()
	defer f.watching.Unlock()
	f.mu.Lock()
	delete(f.byFolder[folder], wake)
	lastInFolder := len(f.byFolder[folder]) == 0
	if lastInFolder {
		delete(f.byFolder, folder)
	}
	lastOfAll := len(f.byFolder) == 0
	f.mu.Unlock()
	switch {
	case f.watcher == nil:
	case lastOfAll:
		_ = f.watcher.Close()
		f.watcher = nil
	case lastInFolder:
		_ = f.watcher.Remove(folder) // the watch may have gone with its folder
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
			wakeAll(f.byFolder[filepath.Dir(event.Name)])
			f.mu.Unlock()
		case <-watcher.Errors: // events were lost
			f.mu.Lock()
			for _, followers := range f.byFolder {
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
