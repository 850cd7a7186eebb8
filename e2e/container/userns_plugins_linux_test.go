package container

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/vkubelet/vkubelet/e2e/csidriver"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider/container/devices/devicetest"
)

// hookedSpec is a CDI spec whose hook reads the bundle from inside the namespace, as NVIDIA's do.
const hookedSpec = `{"cdiVersion": "0.7.0", "kind": "example.com/widget", "devices": [{"name": "one", "containerEdits": {
 "mounts": [{"hostPath": %q, "containerPath": "/by-cdi", "options": ["rbind", "ro"]}],
 "hooks": [{"hookName": "createContainer", "path": "/bin/sh",
  "args": ["sh", "-c", "grep -q ociVersion $(grep -o '/[^\"]*/bundle')/config.json"], "env": ["PATH=/usr/bin:/bin"]}]}}]}`

func TestDevicesAndCSIVolumesInAUserNamespace(t *testing.T) {
	long(t)
	t.Parallel()
	if !exists("/dev/fuse") {
		t.Skip("this host has no /dev/fuse")
	}
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "VKUBELET_OCI_RUNTIME="+runtime).withUserNamespaces()
			n.Env = append(n.Env, "VKUBELET_CDI_SPEC_DIRS="+n.path("cdi"))
			files := filepath.Dir(n.write("driver/version", "7"))
			n.write("cdi/widget.json", fmt.Sprintf(hookedSpec, files))
			plugin := &devicetest.Plugin{Resource: widget, Allocate: func(_ context.Context, ids []string) ([]*pluginapi.ContainerAllocateResponse, error) {
				responses := devicetest.Response(ids)
				responses[0].Mounts = []*pluginapi.Mount{{HostPath: files, ContainerPath: "/driver", ReadOnly: true}}
				responses[0].Devices = []*pluginapi.DeviceSpec{{HostPath: "/dev/fuse", ContainerPath: "/dev/widgets/0", Permissions: "r"}}
				responses[0].CdiDevices = []*pluginapi.CDIDevice{{Name: widget + "=one"}}
				return responses, nil
			}}
			plugin.SetDevices(devicetest.Healthy("a"))
			n.Start()
			n.plugIn(plugin)
			n.awaitDevices(widget, 1, 1)
			d := n.startDriver("plain", unattached(), csidriver.Options{})
			d.volume("data")

			pod := n.podWith(claimed("data"), `set -e; stat -c %u /dev/widgets/0 /driver/version /by-cdi/version /data; true </dev/widgets/0
				(true >/dev/widgets/0) 2>/dev/null || echo denied; touch /data/new; chown 5:6 /data/new`)
			limitTo(harness.MainOf(pod), widget, 1)
			n.prints(pod, "0", "0", "0", "0", "denied")
			d.awaitUndone()
			expect.Equal(t, "the owner on the host", owner(t, filepath.Join(d.Data("data"), "new")), "5:6")
		})
	}
}
