package node

import (
	"context"
	"log/slog"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vkubelet/vkubelet/provider"
)

type describerFunc func() provider.NodeInfo

func (f describerFunc) Node(context.Context) (provider.NodeInfo, error) { return f(), nil }

func TestProviderHearsOfPodCIDRsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, changes := fake.NewSimpleClientset(), make(chan struct{}, 10)
		c := New(Options{
			Settings: sample().Settings, Client: client, Log: slog.New(slog.DiscardHandler),
			Event: func(_, _, _ string) {}, Changed: func() { changes <- struct{}{} },
		})
		err := c.Describe(t.Context(), describerFunc(func() provider.NodeInfo {
			info := sample().info
			if cidrs := c.PodCIDRs(); len(cidrs) > 0 {
				info.DiskPressure = &provider.Problem{Message: cidrs[0]}
			}
			return info
		}))
		same(t, "error", nil, err)
		same(t, "error", nil, c.Register(t.Context(), 1))
		go func() { _ = c.Run(t.Context()) }()

		node, err := client.CoreV1().Nodes().Get(t.Context(), "edge", metav1.GetOptions{})
		same(t, "error", nil, err)
		node.Spec.PodCIDRs = []string{"10.1.0.0/24"}
		c.Observe(node)
		time.Sleep(2 * writeGap)
		same(t, "the provider's answer", "10.1.0.0/24", findCondition(c.Node(), v1.NodeDiskPressure).Message)
		same(t, "notices of the new pressure", 1, len(changes))
	})
}

func TestNodeListsItsLargestImages(t *testing.T) {
	d := sample()
	for size := range 60 {
		d.info.Images = append(d.info.Images, v1.ContainerImage{SizeBytes: int64(size), Names: []string{strconv.Itoa(size), "b", "c", "d", "e", "f"}})
	}
	images := d.compose(nil, at(0)).Status.Images
	same(t, "count", 50, len(images))
	same(t, "first", v1.ContainerImage{SizeBytes: 59, Names: []string{"59", "b", "c", "d", "e"}}, images[0])
}
