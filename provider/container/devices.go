//go:build linux

package container

import (
	"context"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/devices"
	"github.com/vkubelet/vkubelet/provider/container/podresources"
)

func (r *ociRuntime) openDevices() (err error) {
	r.devices, err = devices.Open(devices.Options{
		Plugins:        r.plugins,
		StateDir:       filepath.Join(r.host.StateDir, "devices"),
		RunDir:         filepath.Join(r.runDir, "devices"),
		HasSandbox:     func(uid types.UID) bool { return exists(r.podDirs(uid).disk) },
		SandboxStarted: func(uid types.UID) bool { return exists(r.podDirs(uid).started()) },
		Pods:           r.activePods,
		Observer:       r.host.Observer,
		Log:            r.host.Log,
	})
	return err
}

func (r *ociRuntime) activePods() (pods []*v1.Pod) {
	for _, active := range r.pods.Active() {
		pods = append(pods, active.Pod)
	}
	return pods
}

func (r *ociRuntime) servePodResources(ctx context.Context) error {
	return podresources.Serve(ctx, r.plugins, r.activePods, r.devices)
}

var _ provider.DeviceExpecter = (*node)(nil)

func (n *node) ExpectDevices(capacities v1.ResourceList) { n.runtime.devices.Expect(capacities) }

// Sync adds the health of the containers' devices.
func (n *node) Sync(ctx context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	status, err := n.Supervisor.Sync(ctx, pod, in)
	n.runtime.devices.AddHealth(pod.UID, status.Containers)
	return status, err
}
