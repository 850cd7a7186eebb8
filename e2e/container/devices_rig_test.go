package container

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	podresources "k8s.io/kubelet/pkg/apis/podresources/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/provider/container/devices/devicetest"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

const widget = "example.com/widget"

// plugIn does what a plugin does when it starts, or sees that the agent has.
func (n node) plugIn(p *devicetest.Plugin) {
	n.T.Helper()
	ctx, cancel := context.WithTimeout(n.T.Context(), expect.Patience)
	defer cancel()
	// The agent clears the folder before it listens there.
	expect.Eventually(n.T, "kubelet.sock to answer", func(ctx context.Context) error {
		conn, err := unixsocket.Dial(ctx, filepath.Join(n.KubeletDir(), "device-plugins"), "kubelet.sock")
		if err != nil {
			return err
		}
		return conn.Close()
	})
	expect.NoError(n.T, p.Start(filepath.Join(n.KubeletDir(), "device-plugins", "widget.sock")))
	n.T.Cleanup(p.Stop)
	expect.NoError(n.T, p.Register(ctx))
}

func (n node) awaitDevices(name v1.ResourceName, allocatable, capacity int64) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprintf("%d of %d %s to be allocatable", allocatable, capacity, name), func(context.Context) error {
		status := n.Object().Status
		if status.Allocatable.Name(name, "").Value() != allocatable || status.Capacity.Name(name, "").Value() != capacity {
			return fmt.Errorf("%s of %s are", status.Allocatable.Name(name, ""), status.Capacity.Name(name, ""))
		}
		return nil
	})
}

func limitTo(container *v1.Container, name v1.ResourceName, count int64) {
	container.Resources.Limits = v1.ResourceList{name: *resource.NewQuantity(count, resource.DecimalSI)}
}

func (n node) podResources() podresources.PodResourcesListerClient {
	n.T.Helper()
	conn, err := plugins.Dial(filepath.Join(n.KubeletDir(), "pod-resources", "kubelet.sock"))
	expect.NoError(n.T, err)
	n.T.Cleanup(func() { _ = conn.Close() })
	return podresources.NewPodResourcesListerClient(conn)
}

// deviceOwners reads the pod-resources API as dcgm-exporter does. Each line is "resource [ID] namespace/pod/container".
func (n node) deviceOwners() (lines []string) {
	n.T.Helper()
	ctx, cancel := context.WithTimeout(n.T.Context(), expect.Patience)
	defer cancel()
	list, err := n.podResources().List(ctx, &podresources.ListPodResourcesRequest{}, grpc.WaitForReady(true))
	expect.NoError(n.T, err)
	for _, pod := range list.PodResources {
		for _, container := range pod.Containers {
			for _, device := range container.Devices {
				lines = append(lines, fmt.Sprintf("%s %s %s/%s/%s", device.ResourceName, device.DeviceIds, pod.Namespace, pod.Name, container.Name))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func widgetOf(id string, pod *v1.Pod) string {
	return fmt.Sprintf("%s [%s] %s/%s/main", widget, id, pod.Namespace, pod.Name)
}
