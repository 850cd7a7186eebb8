//go:build linux

package csidriver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// volume is what the caller owes the driver. A call that may have had an effect
// counts from its beginning, and its undoing only once that has been answered.
type volume struct {
	attached    bool
	stagingPath string
	targets     map[string]bool
}

func (v *volume) began(call Call) {
	if call.Method == Stage {
		v.stagingPath = call.StagingPath
	}
	if call.Method == Publish {
		v.targets[call.TargetPath] = true
	}
}

func (v *volume) succeeded(call Call) {
	switch call.Method {
	case Attach, Detach:
		v.attached = call.Method == Attach
	case Unpublish:
		delete(v.targets, call.TargetPath)
	case Unstage:
		v.stagingPath = ""
	case Registered, Stage, Publish, Expand:
	}
}

// Outstanding returns the paths at which a volume was staged or published, and that has not been undone.
func (d *Driver) Outstanding() (paths []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, v := range d.volumes {
		paths = slices.AppendSeq(paths, maps.Keys(v.targets))
		if v.stagingPath != "" {
			paths = append(paths, v.stagingPath)
		}
	}
	slices.Sort(paths)
	return paths
}

// Attach stands in for ControllerPublishVolume, and returns the publish context.
func (d *Driver) Attach(ctx context.Context, handle, nodeID string) (map[string]string, error) {
	if nodeID != d.NodeID {
		return nil, fmt.Errorf("there is no node %q", nodeID)
	}
	return publishContext(handle), d.handle(ctx, Call{Method: Attach, Volume: handle}, func() error { return nil })
}

// Detach stands in for ControllerUnpublishVolume.
func (d *Driver) Detach(ctx context.Context, handle string) error {
	return d.handle(ctx, Call{Method: Detach, Volume: handle}, func() error { return nil })
}

func publishContext(handle string) map[string]string {
	return map[string]string{"device": "/dev/" + handle}
}

// inline goes by the IDs that the kubelet makes up, since only a driver with podInfoOnMount is told.
func (c Call) inline() bool { return strings.HasPrefix(c.Volume, "csi-") }

// check returns the rule that the call breaks, if any. The caller holds the lock.
func (d *Driver) check(call Call) error {
	if call.Volume == "" {
		return errors.New("it has no volume ID")
	}
	for other, ctx := range d.inFlight {
		// Only calls for different targets may overlap. One that its caller gave up does not count.
		differentTargets := other.TargetPath != "" && call.TargetPath != "" && other.TargetPath != call.TargetPath
		if other.Volume == call.Volume && !differentTargets && ctx.Err() == nil {
			return fmt.Errorf("%s is still under way", other.Method)
		}
	}
	v := d.volumes[call.Volume]
	switch call.Method {
	case Stage:
		return errors.Join(d.checkUse(call, v), d.checkStagingPath(call, v), checkFolder(call.StagingPath))
	case Publish:
		return errors.Join(d.checkUse(call, v), d.checkStaged(call, v), checkFolder(filepath.Dir(call.TargetPath)))
	case Expand:
		if !mounted(call.TargetPath) {
			return fmt.Errorf("it is not published at %q", call.TargetPath)
		}
		return d.checkStaged(call, v)
	case Unstage:
		return errors.Join(d.checkStagingPath(call, v), checkUnpublished(v))
	case Detach:
		if v.stagingPath != "" {
			return errors.New("it is still staged")
		}
		return checkUnpublished(v)
	case Registered, Attach, Unpublish:
	}
	return nil
}

func (d *Driver) checkUse(call Call, v *volume) error {
	switch {
	case call.Capability.GetMount() == nil || call.Capability.GetAccessMode().GetMode() == 0:
		return errors.New("it has no mount capability with an access mode")
	case !d.Attaches || call.inline():
		return nil
	case !v.attached:
		return errors.New("it is not attached")
	case !maps.Equal(call.PublishContext, publishContext(call.Volume)):
		return fmt.Errorf("its publish context is %v", call.PublishContext)
	}
	return nil
}

func (d *Driver) checkStagingPath(call Call, v *volume) error {
	if d.NoStaging {
		return errors.New("the driver does not stage")
	}
	if v.stagingPath != "" && v.stagingPath != call.StagingPath {
		return fmt.Errorf("it is staged at %s, not %s", v.stagingPath, call.StagingPath)
	}
	return nil
}

func (d *Driver) checkStaged(call Call, v *volume) error {
	if d.NoStaging || call.inline() {
		return nil
	}
	if !mounted(call.StagingPath) {
		return fmt.Errorf("it is not staged at %q", call.StagingPath)
	}
	return d.checkStagingPath(call, v)
}

func checkUnpublished(v *volume) error {
	if len(v.targets) > 0 {
		return fmt.Errorf("it is still published at %v", slices.Sorted(maps.Keys(v.targets)))
	}
	return nil
}

func checkFolder(path string) error {
	if info, err := os.Stat(path); err != nil || !info.IsDir() || !filepath.IsAbs(path) {
		return fmt.Errorf("the caller has made no folder %q", path)
	}
	return nil
}

func mounted(path string) bool {
	is, _ := mountinfo.Mounted(path) // A missing path is not.
	return is
}
