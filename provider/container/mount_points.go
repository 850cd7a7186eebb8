//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// makeMountPoints makes the mount points that lie inside read-only volumes, which
// runc cannot do. The mounts are in the order in which the runtime makes them.
func (b *builder) makeMountPoints(ctx context.Context, mounts []mount) error {
	// One folder may have two names, as /run and /var/run.
	earlier := make(map[string]*mount, len(mounts))
	for i := range mounts {
		inner := &mounts[i]
		if inner.Type != "bind" {
			earlier[inner.Destination] = inner
			continue
		}
		resolved := b.inImage(inner.Destination)
		outer, inside := enclosing(earlier, inner.Destination)
		if outer == nil {
			outer, inside = enclosing(earlier, resolved)
		}
		earlier[inner.Destination], earlier[resolved] = inner, inner
		if outer == nil || outer.origin == "" || outer.isFile || !slices.Contains(outer.Options, access(true)) {
			continue
		}
		err := b.mountCalls.run(ctx, outer.origin, volumeTimeout, func(ctx context.Context, _ func()) error {
			if outer.updated {
				return volume.MakeMountPoint(ctx, outer.Source, inside, inner.isFile)
			}
			return makeMountPoint(ctx, outer.Source, inside, inner.isFile)
		})
		if err != nil {
			if b.env.SecretSubPath {
				err = provider.Withhold(err)
			}
			return fmt.Errorf("making the mount point %s inside the read-only %s: %w", inner.Destination, outer.Destination, err)
		}
	}
	return nil
}

// enclosing returns the nearest mount above a path, if any, and the path inside it.
func enclosing(mounts map[string]*mount, name string) (*mount, string) {
	for dir := path.Dir(name); dir != "/"; dir = path.Dir(dir) {
		if outer := mounts[dir]; outer != nil {
			return outer, strings.TrimPrefix(name, dir+"/")
		}
	}
	return nil, ""
}

// makeMountPoint leaves a path that leads out of the volume to the runtime, which
// knows where it ends in the container.
func makeMountPoint(ctx context.Context, dir, name string, isFile bool) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Lstat(name); !errors.Is(err, fs.ErrNotExist) || ctx.Err() != nil {
		return ctx.Err()
	}
	if err := volume.MakeFolders(root, path.Dir(name), 0o755); err != nil {
		return err
	}
	if !isFile {
		return volume.MakeFolders(root, name, 0o755)
	}
	parent, err := root.OpenFile(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer parent.Close()
	return makeFile(int(parent.Fd()), path.Base(name))
}
