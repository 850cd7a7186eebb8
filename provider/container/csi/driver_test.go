//go:build linux

package csi

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	stage, unstage     = "stage", "unstage"
	publish, unpublish = "publish", "unpublish"
	getStats           = "stats"
)

// interceptor stands between a call and its effect, which do has.
type interceptor func(method, path string, do func() error) error

// testDriver bind-mounts a folder for each volume, and fails the test if the node breaks the specification's order.
type testDriver struct {
	spec.UnimplementedNodeServer
	t testingT
	// data has a folder for each volume.
	data     string
	listener *net.UnixListener

	mu           sync.Mutex
	info         *spec.NodeGetInfoResponse
	capabilities []spec.NodeServiceCapability_RPC_Type
	intercept    interceptor
	// mounts has the volume that is at each path.
	mounts    map[string]string
	calls     []string
	staged    *spec.NodeStageVolumeRequest
	published *spec.NodePublishVolumeRequest
}

func (d *testDriver) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *testDriver) setInterceptor(f interceptor) { d.locked(func() { d.intercept = f }) }

// fail makes each call of a method fail, with no effect.
func (d *testDriver) fail(failing string, code codes.Code, message string) {
	d.setInterceptor(func(method, _ string, do func() error) error {
		if method == failing {
			return status.Error(code, message)
		}
		return do()
	})
}

// hold blocks the calls of a method until release is called. Each is announced on arrived.
func (d *testDriver) hold(held string) (arrived <-chan struct{}, release func()) {
	arrivals, released := make(chan struct{}, 100), make(chan struct{})
	d.setInterceptor(func(method, _ string, do func() error) error {
		if method == held {
			arrivals <- struct{}{}
			<-released
		}
		return do()
	})
	release = sync.OnceFunc(func() { close(released) })
	d.t.Cleanup(release)
	return arrivals, release
}

// takeCalls returns the calls since it was last called.
func (d *testDriver) takeCalls() (calls []string) {
	d.locked(func() { calls, d.calls = d.calls, nil })
	return calls
}

func (d *testDriver) mounted() (mounts map[string]string) {
	d.locked(func() { mounts = maps.Clone(d.mounts) })
	return mounts
}

func (d *testDriver) lastRequests() (staged *spec.NodeStageVolumeRequest, published *spec.NodePublishVolumeRequest) {
	d.locked(func() { staged, published = d.staged, d.published })
	return staged, published
}

// handle calls effect with mu held.
func (d *testDriver) handle(method, path string, effect func() error) error {
	var intercept interceptor
	d.locked(func() { intercept, d.calls = d.intercept, append(d.calls, method) })
	do := func() (err error) {
		d.locked(func() { err = effect() })
		return err
	}
	if intercept != nil {
		return intercept(method, path, do)
	}
	return do()
}

func (d *testDriver) mount(volume, path string) error {
	if d.mounts[path] != "" {
		return nil
	}
	if _, err := os.Stat(filepath.Join(filepath.Dir(path), dataName)); err != nil {
		d.t.Errorf("asked to mount what is not on record: %v", err)
	}
	source := filepath.Join(d.data, volume)
	d.mounts[path] = volume
	return errors.Join(os.MkdirAll(source, 0o755), unix.Mount(source, path, "", unix.MS_BIND, ""))
}

func (d *testDriver) unmount(path string) error {
	if d.mounts[path] == "" {
		return nil
	}
	delete(d.mounts, path)
	return unix.Unmount(path, 0)
}

func (d *testDriver) NodeGetInfo(context.Context, *spec.NodeGetInfoRequest) (info *spec.NodeGetInfoResponse, _ error) {
	d.locked(func() { info = d.info })
	return info, nil
}

func (d *testDriver) NodeGetCapabilities(context.Context, *spec.NodeGetCapabilitiesRequest) (*spec.NodeGetCapabilitiesResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	answer := &spec.NodeGetCapabilitiesResponse{}
	for _, kind := range d.capabilities {
		answer.Capabilities = append(answer.Capabilities, &spec.NodeServiceCapability{
			Type: &spec.NodeServiceCapability_Rpc{Rpc: &spec.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return answer, nil
}

func (d *testDriver) NodeStageVolume(_ context.Context, r *spec.NodeStageVolumeRequest) (*spec.NodeStageVolumeResponse, error) {
	return &spec.NodeStageVolumeResponse{}, d.handle(stage, r.GetStagingTargetPath(), func() error {
		d.staged = r
		return d.mount(r.GetVolumeId(), r.GetStagingTargetPath())
	})
}

func (d *testDriver) NodeUnstageVolume(_ context.Context, r *spec.NodeUnstageVolumeRequest) (*spec.NodeUnstageVolumeResponse, error) {
	return &spec.NodeUnstageVolumeResponse{}, d.handle(unstage, r.GetStagingTargetPath(), func() error {
		err := d.unmount(r.GetStagingTargetPath())
		if slices.Contains(slices.Collect(maps.Values(d.mounts)), r.GetVolumeId()) {
			d.t.Errorf("%s was unstaged while it is published: %v", r.GetVolumeId(), d.mounts)
		}
		return err
	})
}

func (d *testDriver) NodePublishVolume(_ context.Context, r *spec.NodePublishVolumeRequest) (*spec.NodePublishVolumeResponse, error) {
	return &spec.NodePublishVolumeResponse{}, d.handle(publish, r.GetTargetPath(), func() error {
		d.published = r
		if staging := r.GetStagingTargetPath(); staging != "" && d.mounts[staging] != r.GetVolumeId() {
			d.t.Errorf("%s was published while it is not staged", r.GetVolumeId())
		}
		if err := os.Mkdir(r.GetTargetPath(), 0o750); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		return d.mount(r.GetVolumeId(), r.GetTargetPath())
	})
}

func (d *testDriver) NodeUnpublishVolume(_ context.Context, r *spec.NodeUnpublishVolumeRequest) (*spec.NodeUnpublishVolumeResponse, error) {
	return &spec.NodeUnpublishVolumeResponse{}, d.handle(unpublish, r.GetTargetPath(), func() error { return d.unmount(r.GetTargetPath()) })
}

func (d *testDriver) NodeGetVolumeStats(_ context.Context, r *spec.NodeGetVolumeStatsRequest) (*spec.NodeGetVolumeStatsResponse, error) {
	return &spec.NodeGetVolumeStatsResponse{Usage: []*spec.VolumeUsage{
		{Unit: spec.VolumeUsage_BYTES, Total: 100, Used: 30, Available: 70},
		{Unit: spec.VolumeUsage_INODES, Total: 10, Used: 4, Available: -1},
	}}, d.handle(getStats, r.GetVolumePath(), func() error { return nil })
}
