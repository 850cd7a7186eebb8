//go:build linux

package container

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/util/sets"
)

// imageVolumes gives each VOLUME of the image a folder on disk for this run, which
// starts as a copy of what the image has there. As under containerd, only a
// volumeMount at the very same path takes its place.
func (b *builder) imageVolumes(ctx context.Context, volumes []mount) ([]mount, error) {
	if len(b.rootfs.Config.Volumes) == 0 {
		return nil, nil
	}
	dir := b.box.copies(b.ID)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	taken := sets.New("/")
	for _, m := range volumes {
		taken.Insert(b.inImage(m.Destination))
	}
	var mounts []mount
	for i, name := range slices.Sorted(maps.Keys(b.rootfs.Config.Volumes)) {
		resolved := b.inImage(path.Join("/", name))
		if taken.Has(resolved) {
			continue
		}
		taken.Insert(resolved)
		source := filepath.Join(dir, "image-"+strconv.Itoa(i))
		isFile, err := copyOut(ctx, b.rootfs.Path, resolved, source, 0o755)
		if err != nil {
			return nil, fmt.Errorf("the image's volume %s: %w", name, err)
		}
		mounts = append(mounts, mount{Mount: bind(source, name, false), isFile: isFile})
	}
	return mounts, nil
}
