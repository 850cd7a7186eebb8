package podresources

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	api "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/kubelet/pkg/apis/podresources/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/container/devices"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

// namedAfterPods gives each pod the device whose ID is its UID.
type namedAfterPods struct{ Devices }

func (namedAfterPods) Assigned(uid types.UID, _ string) map[v1.ResourceName][]devices.Device {
	return map[v1.ResourceName][]devices.Device{"example.com/vf": {{ID: string(uid), NUMANodes: []int64{1}}}}
}

func pod(namespace string, uid types.UID, created int64) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "db-0", UID: uid, CreationTimestamp: metav1.Unix(created, 0)},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "main"}}},
	}
}

func connect(t *testing.T, pods ...*v1.Pod) *grpc.ClientConn {
	t.Helper()
	dir := plugins.Open(t.TempDir(), slog.New(slog.DiscardHandler))
	t.Cleanup(dir.Close)
	var serving sync.WaitGroup
	serving.Go(func() { _ = Serve(t.Context(), dir, func() []*v1.Pod { return pods }, namedAfterPods{}) })
	t.Cleanup(serving.Wait)
	conn, err := plugins.Dial(dir.Path("pod-resources", "kubelet.sock"))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestBothVersionsShowTheNewestPodOfEachName(t *testing.T) {
	conn := connect(t, pod("a", "old", 1), pod("b", "other", 1), pod("a", "new", 3), pod("a", "older", 0))
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()

	list, err := v1alpha1.NewPodResourcesListerClient(conn).List(ctx, &v1alpha1.ListPodResourcesRequest{}, grpc.WaitForReady(true))
	var listed strings.Builder
	for _, pod := range list.GetPodResources() {
		container := pod.Containers[0]
		fmt.Fprintln(&listed, pod.Namespace, pod.Name, container.Name, container.Devices[0].ResourceName, container.Devices[0].DeviceIds)
	}
	if want := "a db-0 main example.com/vf [new]\nb db-0 main example.com/vf [other]\n"; err != nil || listed.String() != want {
		t.Errorf("List gave %q and %v, want %q", listed.String(), err, want)
	}

	got, err := api.NewPodResourcesListerClient(conn).Get(ctx, &api.GetPodResourcesRequest{PodNamespace: "a", PodName: "db-0"})
	if err != nil || got.PodResources.Containers[0].Devices[0].DeviceIds[0] != "new" {
		t.Errorf("Get gave %v and %v, want the newest pod's device", got, err)
	}
}
