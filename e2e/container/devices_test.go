package container

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider/container/devices/devicetest"
)

// widgetSpec is a CDI spec. Its verbs are the host's /dev/fuse, a folder to mount, and a file for the hooks.
// The first hook looks for a plugin's annotation in the container's state. The second reads that
// too, or crun could die of SIGPIPE as it writes it, and the removal would be repeated.
const widgetSpec = `{"cdiVersion": "0.7.0", "kind": "example.com/widget",
 "containerEdits": {"additionalGids": [4242], "hooks": [
  {"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", "grep -q example.com/note && echo created >>%[3]s"]},
  {"hookName": "poststop", "path": "/bin/sh", "args": ["sh", "-c", "cat >/dev/null; echo stopped >>%[3]s"]}]},
 "devices": [
  {"name": "field", "containerEdits": {"deviceNodes": [{"path": "/dev/by-cdi", "hostPath": %[1]q, "permissions": "w"}]}},
  {"name": "annotation", "containerEdits": {"env": ["BY_CDI=yes"], "mounts": [{"hostPath": %[2]q, "containerPath": "/by-cdi", "options": ["rbind", "ro"]}]}}]}`

func TestDevicesReachContainersAndOutliveBothSides(t *testing.T) {
	t.Parallel()
	// The runtime allows no container this device by itself, and opening it changes nothing.
	const fuse = "/dev/fuse"
	if !exists(fuse) {
		t.Skip("this host has no " + fuse)
	}
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			if runtime == "runc" {
				long(t)
			}
			t.Parallel()
			n := newNode(t, "VKUBELET_OCI_RUNTIME="+runtime)
			n.Env = append(n.Env, "VKUBELET_CDI_SPEC_DIRS="+n.path("absent")+":"+n.path("cdi"))
			driver := filepath.Dir(n.write("driver/version", "7"))
			n.write("cdi/widget.json", fmt.Sprintf(widgetSpec, fuse, driver, n.Scratch("hooks")))
			n.write("cdi/broken.yaml", "{")
			plugin := &devicetest.Plugin{Resource: widget, Allocate: func(_ context.Context, ids []string) ([]*pluginapi.ContainerAllocateResponse, error) {
				responses := devicetest.Response(ids)
				response := responses[0]
				response.Envs["OVERRIDDEN"] = "plugin"
				response.Mounts = []*pluginapi.Mount{{HostPath: driver, ContainerPath: "/driver", ReadOnly: true}}
				response.Devices = []*pluginapi.DeviceSpec{{HostPath: fuse, ContainerPath: "/dev/widget", Permissions: "r"}}
				if ids[0] == "b" {
					response.Devices = nil
					response.CdiDevices = []*pluginapi.CDIDevice{{Name: widget + "=field"}}
					response.Annotations = map[string]string{"cdi.k8s.io/widget": widget + "=annotation", "example.com/note": "for the runtime"}
				}
				return responses, nil
			}}
			onNUMA := devicetest.Healthy("a")
			onNUMA[0].Topology = &pluginapi.TopologyInfo{Nodes: []*pluginapi.NUMANode{{ID: 1}}}
			plugin.SetDevices(onNUMA, devicetest.Healthy("b"), devicetest.Unhealthy("c"))
			n.Start()
			n.plugIn(plugin)
			n.awaitDevices(widget, 2, 3)

			const access = `can() { for way in '<' '>'; do test -c $1 && (eval "true $way $1") 2>/dev/null && echo -n $way; done; }; `
			first := n.pod(access + `note first "$0:$DEVICES:$OVERRIDDEN:$REFERS:$BY_CDI:$(can /dev/widget):` +
				`$(cat /driver/version):$(touch /driver/x 2>/dev/null || echo ro)"; ` + idle)
			harness.MainOf(first).Args = []string{"$(DEVICES)"}
			first.Annotations = map[string]string{"cdi.k8s.io/mine": widget + "=annotation"}
			first.Spec.InitContainers = []v1.Container{n.container("init", `note init $DEVICES`)}
			limitTo(&first.Spec.InitContainers[0], widget, 1)
			limitTo(harness.MainOf(first), widget, 1)
			harness.MainOf(first).Env = append(harness.MainOf(first).Env, v1.EnvVar{Name: "OVERRIDDEN", Value: "pod"}, v1.EnvVar{Name: "REFERS", Value: "$(DEVICES)"})
			first = n.Run(first)
			expect.Equal(t, "what the containers got", append(n.Notes("init", 1), n.Notes("first", 1)...), []string{"a", "a:a:pod:$(DEVICES)::<:7:ro"})

			withCDI := func() *v1.Pod {
				pod := n.pod(access + `note cdi "$DEVICES:$BY_CDI:$(can /dev/by-cdi):$(cat /by-cdi/version):$(id -G | tr ' ' ,)"; ` + idle)
				limitTo(harness.MainOf(pod), widget, 1)
				return pod
			}
			second := n.Run(withCDI())
			expect.Equal(t, "what CDI gave", n.Notes("cdi", 1), []string{"b:yes:>:7:0,4242"})
			expect.Equal(t, "owners", n.deviceOwners(), []string{widgetOf("a", first), widgetOf("b", second)})
			n.checkPodResources(first)
			surplus := n.Await(n.Create(withCDI()), "be refused", harness.Finished)
			expect.Equal(t, "the reason of a pod too many", surplus.Status.Reason, "OutOf"+widget)

			// The next pod arrives while neither side is there, and the device that it needs is still in use.
			n.Kill()
			n.DeleteWithin(second, 0)
			third := n.Create(withCDI())
			n.Start()
			n.awaitDevices(widget, 0, 3)
			n.AwaitEvent(third, "OutOf"+widget)
			n.plugIn(plugin)
			expect.Equal(t, "what the next pod got", n.Notes("cdi", 2)[1], "b:yes:>:7:0,4242")
			expect.Equal(t, "hooks", n.Notes("hooks", 3), []string{"created", "stopped", "created"})
			expect.Equal(t, "owners", n.deviceOwners(), []string{widgetOf("a", first), widgetOf("b", third)})
			expect.Equal(t, "the first pod's container", harness.StatusOf(n.Get(first), "main").State, harness.StatusOf(first, "main").State)

			plugin.Stop()
			n.Kill()
			harness.Succeed(t, n.Subcommand("reset"))
			expect.Equal(t, "what reset left", []bool{exists(n.KubeletDir()), exists(filepath.Join(n.StateDir(), "devices"))}, []bool{false, false})
			// The clean-up's agent would wait to take the Node over.
			expect.NoError(t, n.Admin.CoreV1().Nodes().Delete(t.Context(), n.Name, metav1.DeleteOptions{}))
		})
	}
}

// checkPodResources expects the pod to have the widget a, which is on NUMA node 1.
func (n node) checkPodResources(pod *v1.Pod) {
	n.T.Helper()
	t, client := n.T, n.podResources()
	asJSON := func(response any, err error) string {
		expect.NoError(t, err)
		text, err := json.Marshal(response)
		expect.NoError(t, err)
		return string(text)
	}
	const a = `{"resource_name":"example.com/widget","device_ids":["a"],"topology":{"nodes":[{"ID":1}]}}`
	expect.Equal(t, "allocatable devices", asJSON(client.GetAllocatableResources(t.Context(), &podresources.AllocatableResourcesRequest{})),
		`{"devices":[`+a+`,{"resource_name":"example.com/widget","device_ids":["b"]}]}`)
	expect.Equal(t, "the pod's devices", asJSON(client.Get(t.Context(), &podresources.GetPodResourcesRequest{PodNamespace: pod.Namespace, PodName: pod.Name})),
		fmt.Sprintf(`{"pod_resources":{"name":%q,"namespace":%q,"containers":[{"name":"main","devices":[%s]}]}}`, pod.Name, pod.Namespace, a))
	_, err := client.Get(t.Context(), &podresources.GetPodResourcesRequest{PodNamespace: "other", PodName: pod.Name})
	expect.Contains(t, "the answer for another namespace", fmt.Sprint(err), "not found")
}

func TestPodsWaitForTheirDevicePluginAfterAnOfflineBoot(t *testing.T) {
	long(t)
	n := newBridgeNode(t)
	expect.NoError(t, os.Mkdir(n.path("manifests"), 0o700))
	n.Env = append(n.Env, "VKUBELET_STATIC_POD_PATH="+n.path("manifests"))
	n.Start()
	plugin := &devicetest.Plugin{Resource: widget}
	plugin.SetDevices(devicetest.Healthy("b", "c"))
	n.plugIn(plugin)
	n.awaitDevices(widget, 2, 2)
	noting := func(name string, count int64) *v1.Pod {
		pod := harness.Pin(n.pod(`note ` + name + ` "got:$DEVICES"; ` + idle))
		limitTo(harness.MainOf(pod), widget, count)
		return pod
	}
	pinned := n.Run(noting("pinned", 1))
	n.Run(noting("plain", 0))
	static := noting("static", 1)
	static.APIVersion, static.Kind, static.Namespace, static.Spec.NodeName = "v1", "Pod", n.Name, ""
	manifest, err := json.Marshal(static)
	expect.NoError(t, err)
	n.write("manifests/static.json", string(manifest))
	n.Notes("static", 1)

	n.Proxy.Cut()
	n.CutPower()
	n.Launch()
	n.Notes("plain", 2)
	n.AwaitLog("waiting for the device plugin of " + widget)
	expect.Equal(t, "the runs without a plugin", []int{len(n.Notes("pinned", 1)), len(n.Notes("static", 1))}, []int{1, 1})
	plugin.SetDevices(devicetest.Healthy("a", "b", "c"))
	n.plugIn(plugin)
	expect.Equal(t, "the pinned pod's runs", n.Notes("pinned", 2), []string{"got:b", "got:b"})
	expect.Equal(t, "the static pod's runs", n.Notes("static", 2), []string{"got:c", "got:c"})

	n.Proxy.Restore()
	n.awaitDevices(widget, 3, 3)
	n.Await(pinned, "report its restart", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
}

func TestExtendedResourcesWithoutAPluginAreOnlyCounted(t *testing.T) {
	long(t)
	t.Parallel()
	const bySetting, byPatch = "example.com/licence", "example.com/dongle"
	n := newNode(t, "VKUBELET_EXTENDED_RESOURCES="+bySetting+"=1")
	n.Start()
	_, err := n.Admin.CoreV1().Nodes().Patch(t.Context(), n.Name, types.MergePatchType, []byte(`{"status": {"capacity": {"`+byPatch+`": "1"}}}`), metav1.PatchOptions{}, "status")
	expect.NoError(t, err)
	plugin := &devicetest.Plugin{Resource: widget}
	plugin.SetDevices(devicetest.Healthy("a"))
	n.plugIn(plugin)
	for _, name := range []v1.ResourceName{bySetting, byPatch, widget} {
		n.awaitDevices(name, 1, 1)
		pod := n.pod(idle)
		limitTo(harness.MainOf(pod), name, 1)
		another := pod.DeepCopy()
		another.Name += "-surplus"
		expect.Equal(t, "whether it got a device", n.exec(n.Run(pod), "echo $DEVICES") != "", name == widget)
		expect.Equal(t, "the reason of a pod too many", n.Await(n.Create(another), "be refused", harness.Finished).Status.Reason, "OutOf"+string(name))
	}
}

func TestContainerWaitsForItsCDISpec(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t)
	n.Env = append(n.Env, "VKUBELET_CDI_SPEC_DIRS="+n.path("cdi"))
	n.write("cdi/widget.yaml", "cdiVersion: 0.6.0\nkind: "+widget+"\ndevices: []")
	n.Start()
	plugin := &devicetest.Plugin{Resource: widget, Allocate: func(context.Context, []string) ([]*pluginapi.ContainerAllocateResponse, error) {
		return []*pluginapi.ContainerAllocateResponse{{
			CdiDevices: []*pluginapi.CDIDevice{{Name: widget + "=a"}},
			Devices:    []*pluginapi.DeviceSpec{{HostPath: "/dev/zero", ContainerPath: "/dev/fuse", Permissions: "rwm"}},
		}}, nil
	}}
	plugin.SetDevices(devicetest.Healthy("a"))
	n.plugIn(plugin)
	n.awaitDevices(widget, 1, 1)
	pod := n.pod(`echo $BY_CDI; stat -c %t:%T /dev/fuse`)
	harness.MainOf(pod).SecurityContext.Privileged = new(true)
	limitTo(harness.MainOf(pod), widget, 1)
	pod = n.Create(pod)
	expect.Contains(t, "the message", n.waits(pod, "CreateContainerError"), "unresolvable CDI devices "+widget+"=a", "widget.yaml")
	n.write("cdi/widget.yaml", "cdiVersion: 0.6.0\nkind: "+widget+"\ndevices: [{name: a, containerEdits: {env: [BY_CDI=yes]}}]")
	expect.Equal(t, "output", strings.Fields(n.Logs(n.Await(pod, "end", harness.Finished))), []string{"yes", "1:5"})
}

func TestANetworkCardIsAwaitedByANewStateAndHeldUntilItIsUnwired(t *testing.T) {
	long(t)
	t.Parallel()
	n := newUnwiredNode(t)
	state := filepath.Join(n.StateDir(), "devices")
	cni := n.write("bin/card", fmt.Sprintf(`#!/bin/sh
case $CNI_COMMAND in
ADD) echo '{"cniVersion": "1.0.0", "ips": [{"address": "%s2/24"}]}' ;;
DEL) echo held:$(ls %s/pods) >>%s ;;
*) echo '{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}' ;;
esac`, n.subnet(), state, n.Scratch("unwired")))
	expect.NoError(t, os.Chmod(cni, 0o755))
	n.write("net.d/10-card.conflist", `{"cniVersion": "1.0.0", "name": "card", "plugins": [{"type": "card"}]}`)
	n.Env = append(n.Env, "VKUBELET_CNI_BIN_DIR="+filepath.Dir(cni)+":"+os.Getenv("CNI_PATH"))
	plugin := &devicetest.Plugin{Resource: widget}
	plugin.SetDevices(devicetest.Healthy("a"))
	n.Start()
	n.plugIn(plugin)
	n.awaitDevices(widget, 1, 1)

	n.Kill()
	expect.NoError(t, os.RemoveAll(state))
	pod := n.pod(`note got "got:$DEVICES"; ` + idle)
	limitTo(harness.MainOf(pod), widget, 1)
	pod = n.Create(pod)
	n.Start()
	n.awaitDevices(widget, 0, 1)
	n.plugIn(plugin)
	expect.Equal(t, "the pod's device", n.Notes("got", 1), []string{"got:a"})
	n.remove(pod)
	expect.Equal(t, "the records while the card is unwired", n.Notes("unwired", 1)[0], "held:"+string(pod.UID)+".json")
}
