package gateway

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/shirou/gopsutil/v4/process"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/gatewaysite"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

// killGateway is kill -9 for the process of that pod. The machine shows no processes but its own.
func killGateway(t *testing.T, pod string) {
	t.Helper()
	all, err := process.Processes()
	expect.NoError(t, err)
	i := slices.IndexFunc(all, func(p *process.Process) bool {
		env, _ := p.Environ() // It may have ended.
		return slices.Contains(env, "VKUBELET_GATEWAY_POD_NAME="+pod)
	})
	if i < 0 {
		t.Fatalf("pod %s has no process", pod)
	}
	expect.NoError(t, all[i].Kill())
}

func awaitNextGateway(t *testing.T, last gateway.Record) {
	t.Helper()
	expect.Eventually(t, "the next gateway", func(ctx context.Context) error {
		record, _, err := site.Gateway(ctx)
		if err == nil && record.Key == last.Key {
			return errors.New("the record is the last one's")
		}
		return err
	})
}

func TestRestartsCostOnlyOpenConnections(t *testing.T) {
	long(t)
	n := startOffloading(t)
	n.StartPostgres("db", "true")
	web, service := n.serveWeb()
	client := n.Run(n.Pod("client", gatewaysite.Idle))
	n.awaitQuery(client, "db")
	before, podPorts, since := n.Object(), n.podPorts(service), len(n.NodeHistory.All())

	onGateway := func(args ...string) {
		n.Kubectl(append(args, "--namespace="+gateway.DefaultNamespace, "deployment/"+gateway.Name)...)
	}
	for _, fault := range []struct {
		name  string
		cause func(gateway.Record)
	}{
		{"kill -9 of the gateway", func(last gateway.Record) {
			killGateway(t, last.Pod)
			awaitNextGateway(t, last)
		}},
		{"a rollout of the gateway", func(last gateway.Record) {
			onGateway("rollout", "restart")
			awaitNextGateway(t, last)
		}},
		{"kill -9 of the agent", func(gateway.Record) {
			n.Kill()
			n.Launch()
		}},
		{"a restart of the agent while the gateway is away", func(last gateway.Record) {
			onGateway("scale", "--replicas=0")
			awaitNoAnswer(t, service.Spec.ClusterIP)
			n.Kill()
			n.Launch()
			n.Run(n.Pod("meanwhile", gatewaysite.Idle))
			onGateway("scale", "--replicas=1")
			awaitNextGateway(t, last)
		}},
	} {
		record, _ := servingGateway(t)
		start := time.Now()
		fault.cause(record)
		running := time.Now()
		awaitAnswers(t, service.Spec.ClusterIP, "web")
		n.awaitWebLogs(web)
		n.awaitQuery(client, "db")
		t.Logf("%s: both run after %s, and all works %s later", fault.name, running.Sub(start), time.Since(running))
		expect.Equal(t, "the pod's ports after "+fault.name, n.podPorts(service), podPorts)
	}

	for _, v := range n.NodeHistory.All()[since:] {
		expect.Equal(t, "Ready", harness.NodeCondition(v.Object, v1.NodeReady).Status, v1.ConditionTrue)
		expect.Equal(t, "the Node's addresses", v.Object.Status.Addresses, before.Status.Addresses)
		expect.Equal(t, "the Node's port", kubeletPort(v.Object), kubeletPort(before))
	}
	for _, pod := range []*v1.Pod{web, client} {
		expect.Equal(t, pod.Name+" restarted", harness.Restarted(n.Get(pod)), false)
	}
}

func TestDeletingTheManifestLeavesNoEndpoint(t *testing.T) {
	long(t)
	n := startOffloading(t)
	web, service := n.serveWeb()

	// The gateway loses its rights before its pod stops, so it withdraws nothing itself.
	n.Kubectl("delete", "--namespace="+gateway.DefaultNamespace, "--filename="+site.GatewayManifest())
	n.awaitNoSlices(service)

	expect.NoError(t, site.ApplyGateway(t.Context()))
	awaitAnswers(t, service.Spec.ClusterIP, "web")
	n.awaitWebLogs(web)
}
