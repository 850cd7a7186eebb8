package node

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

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
		time.Sleep(2 * minWriteInterval)
		same(t, "the provider's answer", "10.1.0.0/24", findCondition(c.Node(), v1.NodeDiskPressure).Message)
		same(t, "notices of the new range and of the new pressure", 2, len(changes))
	})
}

func TestFeaturesThatTheServerDropsAreNotWrittenAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		client.PrependReactor("create", "nodes", func(action clienttesting.Action) (bool, runtime.Object, error) {
			action.(clienttesting.CreateAction).GetObject().(*v1.Node).Status.DeclaredFeatures = nil
			return false, nil, nil
		})
		c := New(Options{
			Settings: sample().Settings, Client: client, Log: slog.New(slog.DiscardHandler), Event: func(_, _, _ string) {}, Changed: func() {},
		})
		info := sample().info
		info.Features = provider.Features{Runtime: &v1.NodeFeatures{SupplementalGroupsPolicy: new(true)}, Declared: []string{"New"}}
		same(t, "error", nil, c.Describe(t.Context(), describerFunc(func() provider.NodeInfo { return info })))
		same(t, "error", nil, c.Register(t.Context(), 1))
		stored := func() *v1.Node {
			node, err := client.CoreV1().Nodes().Get(t.Context(), "edge", metav1.GetOptions{})
			same(t, "error", nil, err)
			return node
		}
		c.Observe(stored())
		go func() { _ = c.Run(t.Context()) }()
		time.Sleep(heartbeatPeriod / 2)
		same(t, "before the heartbeat", provider.Features{Runtime: info.Features.Runtime}, featuresOf(stored()))
		time.Sleep(heartbeatPeriod)
		same(t, "once the server takes them", info.Features, featuresOf(stored()))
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

func TestOnlyAStuckHeartbeatIsUnhealthy(t *testing.T) {
	for name, stuckIn := range map[string]string{"server away": "", "provider stuck": "provider", "Lease stuck": "leases"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var troubled atomic.Bool
				hang := func(where string) {
					if troubled.Load() && where == stuckIn {
						<-t.Context().Done()
					}
				}
				client := fake.NewSimpleClientset()
				client.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
					if create, ok := action.(clienttesting.CreateAction); ok && action.GetResource().Resource == "nodes" {
						create.GetObject().(*v1.Node).UID = "uid"
					}
					hang(action.GetResource().Resource)
					return troubled.Load() && stuckIn == "", nil, errors.New("connection refused")
				})
				c := New(Options{
					Settings: sample().Settings, Client: client, Lease: true, Log: slog.New(slog.DiscardHandler),
					Event: func(_, _, _ string) {}, Changed: func() {},
				})
				same(t, "error", nil, c.Describe(t.Context(), describerFunc(func() provider.NodeInfo { hang("provider"); return sample().info })))
				same(t, "error", nil, c.Register(t.Context(), 1))
				go func() { _ = c.Run(t.Context()) }()
				time.Sleep(time.Minute)
				same(t, "at first", nil, errors.Join(c.CheckLive(), c.CheckReach()))

				troubled.Store(true)
				if stuckIn == "provider" {
					c.ProviderChanged()
				}
				time.Sleep(2 * stuckTimeout)
				same(t, "stuck", stuckIn != "", c.CheckLive() != nil)
				same(t, "cut off", stuckIn != "provider", c.CheckReach() != nil)
			})
		})
	}
}
