package process

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"
)

const (
	// resolveTimeout is how long after the agent's start a caller waits for the allowed folders.
	resolveTimeout = 2 * time.Second
	// maxLinks is the most that Linux follows in one path.
	maxLinks = 40
)

var errUnresolved = errors.New("the file system of a folder in VKUBELET_ALLOWED_HOST_PATHS does not answer")

// allowedFolder is one in which a hostPath may lie. A pod may spell it either way.
type allowedFolder struct{ configured, resolved string }

// allowedFolders are resolved once, and in the background. So a file server that hangs
// holds up neither the agent's start nor the admission of pods.
type allowedFolders struct {
	deadline time.Time
	done     chan struct{}
	folders  []allowedFolder
}

func resolveAllowed(paths []string) *allowedFolders {
	a := &allowedFolders{deadline: time.Now().Add(resolveTimeout), done: make(chan struct{})}
	go func() {
		defer close(a.done)
		resolved := make([]string, len(paths))
		for i, path := range paths {
			resolved[i] = realPath(path)
		}
		for i, path := range paths {
			// Of two folders, the outer one counts, as a pod may replace the inner one by a link.
			if !leadsThrough(path, resolved, maxLinks) {
				a.folders = append(a.folders, allowedFolder{filepath.Clean(path), resolved[i]})
			}
		}
	}()
	return a
}

func (a *allowedFolders) list() ([]allowedFolder, error) {
	select {
	case <-a.done:
	case <-time.After(time.Until(a.deadline)):
	}
	select {
	case <-a.done:
		return a.folders, nil
	default:
		return nil, errUnresolved
	}
}

// leadsThrough reports whether the way to a path passes through one of these real folders.
// It follows so many links at most, as they may form a loop.
func leadsThrough(path string, folders []string, links int) bool {
	for path = filepath.Clean(path); path != "/"; path = filepath.Dir(path) {
		above := realPath(filepath.Dir(path))
		if slices.Contains(folders, above) {
			return true
		}
		target, err := os.Readlink(path)
		if !filepath.IsAbs(target) {
			target = filepath.Join(above, target)
		}
		if err == nil && links > 0 && leadsThrough(target, folders, links-1) {
			return true
		}
	}
	return false
}

// realPath resolves the links in as much of an absolute path as exists.
func realPath(path string) string {
	path = filepath.Clean(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return filepath.Join(realPath(filepath.Dir(path)), filepath.Base(path))
}
