package hostpath

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

const (
	// resolveTimeout is how long after the agent's start a caller waits for the allowed folders.
	resolveTimeout = 2 * time.Second
	// maxLinks is the most that Linux follows in one path.
	maxLinks = 40
)

// ErrUnresolved may pass, unlike the other errors of Find.
var ErrUnresolved = errors.New("the file system of a folder in VKUBELET_ALLOWED_HOST_PATHS does not answer")

// allowedFolder is one in which a hostPath may lie. A pod may spell it either way.
type allowedFolder struct{ configured, resolved string }

// Allowed holds the allowed folders, which are resolved once, and in the background. So a file server that hangs
// holds up neither the agent's start nor the admission of pods.
type Allowed struct {
	deadline time.Time
	done     chan struct{}
	folders  []allowedFolder
}

// Resolve returns at once.
func Resolve(paths []string) *Allowed {
	a := &Allowed{deadline: time.Now().Add(resolveTimeout), done: make(chan struct{})}
	go func() {
		defer close(a.done)
		resolved := make([]string, len(paths))
		for i, path := range paths {
			resolved[i] = RealPath(path)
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

// Find does not touch the path, which must not overlap with any of the real paths in private.
// Any error but ErrUnresolved is a reason to refuse the pod.
func (a *Allowed) Find(spec *v1.HostPathVolumeSource, private []string) (Path, error) {
	if slices.Contains(strings.Split(spec.Path, "/"), "..") {
		return Path{}, errors.New("must not contain '..'")
	}
	asked := filepath.Join("/", spec.Path)
	folders, err := a.list()
	if err != nil {
		return Path{}, err
	}
	var found Path
	for _, folder := range folders {
		for _, spelling := range []string{folder.configured, folder.resolved} {
			if below, _ := filepath.Rel(spelling, asked); volume.Within(asked, spelling) {
				found = Path{allowed: folder.resolved, below: below, kind: ptr.Deref(spec.Type, v1.HostPathUnset)}
			}
		}
	}
	if found.allowed == "" {
		return Path{}, fmt.Errorf("%s is in none of the folders of this node's VKUBELET_ALLOWED_HOST_PATHS", asked)
	}
	for _, own := range private {
		if volume.Within(found.String(), own) || volume.Within(own, found.String()) {
			return Path{}, OverlapError(asked, own)
		}
	}
	return found, nil
}

// OverlapError refuses a hostPath that holds a private path, or lies in one.
func OverlapError(asked, private string) error {
	return fmt.Errorf("%s overlaps with the agent's own folders or the system's (%s), which VKUBELET_ALLOWED_HOST_PATHS cannot open", asked, private)
}

func (a *Allowed) list() ([]allowedFolder, error) {
	select {
	case <-a.done:
	case <-time.After(time.Until(a.deadline)):
	}
	select {
	case <-a.done:
		return a.folders, nil
	default:
		return nil, ErrUnresolved
	}
}

// leadsThrough reports whether the way to a path passes through one of these real folders.
// It follows so many links at most, as they may form a loop.
func leadsThrough(path string, folders []string, links int) bool {
	for path = filepath.Clean(path); path != "/"; path = filepath.Dir(path) {
		above := RealPath(filepath.Dir(path))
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

// RealPath resolves the links in as much of an absolute path as exists.
func RealPath(path string) string {
	path = filepath.Clean(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return filepath.Join(RealPath(filepath.Dir(path)), filepath.Base(path))
}
