//go:build linux

package container

import (
	"context"

	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

// watchPlugins registers the plugins that announce themselves in the kubelet's folder.
func (r *ociRuntime) watchPlugins(ctx context.Context) error {
	return r.plugins.Watch(ctx, map[string]plugins.Handler{registerapi.DevicePlugin: r.devices, registerapi.CSIPlugin: r.csi})
}
