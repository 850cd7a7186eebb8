package vm

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// openFuse makes a node of its own, so that only the cgroup's filter can deny it.
const openFuse = "mknod /dev/own$$ c 10 229; if (true <>/dev/own$$) 2>/dev/null; then echo opened; else echo denied; fi"

// createWithDevice starts a plugin too. The pod must have limits.
func (s *story) createWithDevice(t *testing.T, pod *v1.Pod) {
	t.Helper()
	s.create(t, pluginPod("plugin", `generic-device-plugin --domain=example.com --device='{"name": "fuse", "groups": [{"paths": [{"path": "/dev/fuse"}]}]}'`))
	harness.MainOf(pod).Resources.Limits["example.com/fuse"] = resource.MustParse("1")
	s.create(t, pod)
}

// devicePlugin is for cgroup v2, where an eBPF program filters devices.
func (s *story) devicePlugin(t *testing.T) {
	s.createWithDevice(t, limited(newPod("container", "with", "trap 'exit 0' TERM; true <>/dev/fuse && echo opened; idle"), "400m", "64Mi"))
	s.create(t, newPod("container", "without", "trap 'exit 0' TERM; idle"))
	s.awaitLogs(t, "with", "opened\n")
	s.awaitPod(t, "without", "be Ready", harness.Ready)

	// Neither may replace the filter.
	s.resizeTo(t, "with", "300m", "48Mi")
	s.vm.run(t, "systemctl daemon-reload")
	expect.Equal(t, "the device in the pod that asked for it", s.exec(t, "with", openFuse), "opened\n")
	expect.Equal(t, "the device in another", s.exec(t, "without", openFuse), "denied\n")
	s.kubectl(t, "delete", "pod", "with", "without", "plugin")
}
