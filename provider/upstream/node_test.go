package upstream_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

type fakeNode struct {
	away   atomic.Bool
	notify chan func(*v1.Node)
}

func (n *fakeNode) NotifyNodeStatus(_ context.Context, notify func(*v1.Node)) { n.notify <- notify }

func (n *fakeNode) Ping(context.Context) error {
	if n.away.Load() {
		return errors.New("no route")
	}
	return nil
}

func nodeInfo(t *testing.T, agent *providertest.Agent) provider.NodeInfo {
	t.Helper()
	info, err := agent.Provider.Node(t.Context())
	want(t, "Node's error", err, nil)
	return info
}

func TestConstructorDescribesTheNode(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		f.configure = func(n *v1.Node) {
			n.Status.NodeInfo.OperatingSystem = "Windows"
			n.Status.Capacity = v1.ResourceList{v1.ResourceCPU: resource.MustParse("8")}
			n.Status.Allocatable = v1.ResourceList{v1.ResourceCPU: resource.MustParse("6"), v1.ResourcePods: resource.MustParse("3")}
		}
		info := nodeInfo(t, f.start(t))
		want(t, "the OS", info.OS, "windows")
		want(t, "cpu, reserved cpu and pods", []int64{info.Capacity.Cpu().Value(), info.Reserved.Cpu().Value(), info.Capacity.Pods().Value()}, []int64{8, 2, 3})
		want(t, "the problem without a node provider", info.NotReady, nil)
	})
}

func TestNodeProviderIsFollowed(t *testing.T) {
	withStyle(t, style{}, func(t *testing.T, f *fake) {
		n := &fakeNode{notify: make(chan func(*v1.Node), 1)}
		f.nodeProvider = n
		agent := f.start(t)
		want(t, "the first reason", nodeInfo(t, agent).NotReady.Reason, "ProviderNotReady")

		update := f.config.Node
		update.Status.Conditions = []v1.NodeCondition{
			{Type: v1.NodeReady, Status: v1.ConditionTrue},
			{Type: v1.NodeDiskPressure, Status: v1.ConditionTrue, Reason: "Full"},
		}
		(<-n.notify)(update)
		update.Status.Conditions[0].Status = v1.ConditionFalse
		n.away.Store(true)
		pass(11 * time.Second)
		info := nodeInfo(t, agent)
		want(t, "the problems", []*provider.Problem{info.NotReady, info.DiskPressure, info.Unreachable},
			[]*provider.Problem{nil, {Reason: "Full"}, {Reason: "ProviderPingFailed", Message: "no route"}})
		n.away.Store(false)
		pass(11 * time.Second)
		want(t, "the problem after a good ping", nodeInfo(t, agent).Unreachable, nil)
	})
}
