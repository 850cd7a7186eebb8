//go:build linux

package network

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// settleDelay turns the many writes of an installation into few checks.
	settleDelay = 50 * time.Millisecond
	// rewatchDelay paces the checks while the host has no inotify watch to spare.
	rewatchDelay = 10 * time.Second
)

// followFolders checks the host again whenever the plugins or their configuration change, until ctx ends.
func (n *Network) followFolders(ctx context.Context) {
	dirs := slices.Clone(n.options.BinDirs)
	if !n.options.Bridge {
		dirs = append(dirs, string(n.options.ConfDir))
	}
	for i, dir := range dirs {
		dirs[i] = filepath.Clean(dir)
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := n.watch(ctx, dirs); err != nil {
			n.host.Log.Warn("cannot watch the CNI folders; check the fs.inotify limits", "error", err)
			n.checkHostAndNotify()
		}
	}, rewatchDelay)
}

func (n *Network) checkHostAndNotify() {
	if n.checkHost() {
		n.host.Changed()
	}
}

func (n *Network) watch(ctx context.Context, dirs []string) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	defer watcher.Close()
	due := time.After(0)
	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-watcher.Errors:
			return err
		case event := <-watcher.Events:
			if due == nil && slices.ContainsFunc(dirs, func(dir string) bool { return concerns(event.Name, dir) }) {
				due = time.After(settleDelay)
			}
		case <-due:
			due = nil
			for _, dir := range dirs {
				if err := watchPathTo(watcher, dir); err != nil {
					return err
				}
			}
			n.checkHostAndNotify()
		}
	}
}

// concerns reports whether path is in dir or on the way to it.
func concerns(path, dir string) bool {
	path = filepath.Clean(path)
	return filepath.Dir(path) == dir || strings.HasPrefix(dir+"/", path+"/")
}

// watchPathTo watches dir, or else the folder in which the next step to it will appear.
func watchPathTo(watcher *fsnotify.Watcher, dir string) error {
	absent := func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }
	if err := watcher.Add(dir); !absent(err) || filepath.Dir(dir) == dir {
		return err
	}
	if err := watchPathTo(watcher, filepath.Dir(dir)); err != nil {
		return err
	}
	// It may have appeared before its parent was watched.
	if err := watcher.Add(dir); !absent(err) {
		return err
	}
	return nil
}
