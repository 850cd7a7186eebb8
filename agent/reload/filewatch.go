package reload

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fsnotify/fsnotify"
)

const maxLinks = 40

// fileWatch waits for one change to some files, or to the links that lead to them.
type fileWatch struct {
	watcher *fsnotify.Watcher
	names   []string
}

func watchFiles(files []string) (*fileWatch, error) {
	for {
		watcher, err := fsnotify.NewWatcher()
		if err != nil {
			return nil, err
		}
		names := resolvedNames(files)
		for _, name := range names {
			err = errors.Join(err, watcher.Add(filepath.Dir(name)))
			// A change to a bind-mounted file raises no event in its folder.
			if info, statErr := os.Lstat(name); statErr == nil && info.Mode().IsRegular() {
				_ = watcher.Add(name)
			}
		}
		moved := !slices.Equal(names, resolvedNames(files))
		if err == nil && !moved {
			return &fileWatch{watcher, names}, nil
		}
		_ = watcher.Close()
		if !moved {
			return nil, err
		}
	}
}

func (w *fileWatch) awaitChange(ctx context.Context) {
	defer w.watcher.Close()
	for {
		select {
		case event := <-w.watcher.Events:
			changed := filepath.Clean(event.Name)
			if slices.ContainsFunc(w.names, func(name string) bool { return changed == name || changed == filepath.Dir(name) }) {
				return
			}
		case <-w.watcher.Errors: // events were lost
			return
		case <-ctx.Done():
			return
		}
	}
}

// resolvedNames lists each link on the paths to the files, and where each path ends: at the
// file, or at the first name that is missing.
func resolvedNames(files []string) (names []string) {
	for _, file := range files {
		file, _ = filepath.Abs(file)
		at, rest := "/", strings.Split(file, "/")
		for links := 0; len(rest) > 0 && links < maxLinks; {
			at, rest = filepath.Join(at, rest[0]), rest[1:]
			if _, err := os.Lstat(at); err != nil {
				break
			}
			if target, err := os.Readlink(at); err == nil {
				links++
				names = append(names, at)
				at, rest = filepath.Dir(at), append(strings.Split(target, "/"), rest...)
				if filepath.IsAbs(target) {
					at = "/"
				}
			}
		}
		names = append(names, at)
	}
	return names
}
