//go:build linux

package container

import (
	"context"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// pins holds the mounts of a run's subPaths and recursively read-only volumes.
func (d podDirs) pins(id string) string { return filepath.Join(d.bundle(id), "pins") }

// mappedPins holds the ID-mapped mounts of a run's volumes.
func (d podDirs) mappedPins(id string) string { return filepath.Join(d.root(id), "volumes") }

// Inspect releases the pins of a run that has started, even if an earlier agent started it.
func (r *ociRuntime) Inspect(ctx context.Context, id string) (supervisor.State, error) {
	state, err := r.Runner.Inspect(ctx, id)
	if err == nil && state.Phase != supervisor.Absent {
		uid, _, _ := strings.Cut(id, "_")
		r.releasePins(ctx, types.UID(uid), id)
	}
	return state, err
}

// releasePins is for a run whose pins the OCI runtime has used, or never will. The pin of a
// hostPath such as / has a copy of every mount below it. While that is in the host's mount
// table, no other pod's mount point can be deleted, and each such pin doubles the table.
func (r *ociRuntime) releasePins(ctx context.Context, uid types.UID, id string) {
	dirs := r.podDirs(uid)
	for _, dir := range []string{dirs.mappedPins(id), dirs.pins(id)} {
		if !exists(dir) {
			continue
		}
		// Another run's pin may keep the empty folder busy. What stays goes with the run.
		if err := r.mountCalls.Run(ctx, dir, mount.RemovalTimeout, func(context.Context, func()) error { return mount.Remove(dir) }); err != nil {
			r.host.Log.Debug("could not release a container's pinned mounts", "path", dir, "error", err)
		}
	}
}
