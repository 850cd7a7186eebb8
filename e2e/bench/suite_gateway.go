package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/kube/gateway"
)

const (
	// In the test of memory, all connections exchange messageSize bytes each way at the same moment, so many times.
	messageSize, messages = 16 << 10, 10
	// firstBytes is how many new connections are timed in a round.
	firstBytes = 10
	// So many pods share the connections, as one may have only a quarter of the gateway's. Each listens at a port of this machine.
	serverCount, firstPort = 4, 8000
)

func (b *bench) gatewaySuite(ctx context.Context) (table, error) {
	t := newTable("the gateway", []string{vkubelet, kubectl})
	err := b.inArena(ctx, machine.IP, func(ctx context.Context, a *arena) error {
		g := &gatewayBench{arena: a}
		defer g.stop()
		return g.measure(ctx, &t)
	})
	if err != nil {
		return t, err
	}
	t.compare(upload, "one stream, to a pod", "MiB/s", kubectl, atLeastTimes(1))
	t.compare(download, "one stream, from the pod", "MiB/s", kubectl, atLeastTimes(1))
	t.compare(firstByte, "a new connection's first byte", "ms", kubectl, nil)
	t.compare(directUpload, "direct: one stream, to a pod", "MiB/s", kubectl, nil)
	t.compare(directDownload, "direct: one stream, from the pod", "MiB/s", kubectl, nil)
	t.compare(directFirstByte, "direct: a new connection's first byte", "ms", kubectl, nil)
	nodes := fmt.Sprint(b.links, " nodes")
	t.compare(linkedMemory, "peak memory (RSS), "+nodes, "MiB", kubectl, nil)
	t.compare(peakMemory, fmt.Sprintf("peak memory (RSS), %s and %d busy connections", nodes, b.connections), "MiB", kubectl, atMost(150))
	t.compare(afterCrash, nodes+" served again, after a crash", "s", kubectl, atMost(10))
	t.compare(afterDeletion, nodes+" served again, in a new pod", "s", kubectl, atMost(10))
	t.Notes = append(t.Notes,
		"vkubelet's streams go through a Service, and links through the API server. "+
			"In the direct rows the node has VKUBELET_GATEWAY_URL, and the API server calls it without the gateway.",
		"The last two times run from the start of the new process.")
	return t, nil
}

func (g *gatewayBench) measure(ctx context.Context, t *table) error {
	say("gateway: starting it, and two nodes behind it")
	if err := g.startHome(ctx); err != nil {
		return err
	}
	usual, err := g.startServer(ctx, "usual", firstPort)
	if err != nil {
		return err
	}
	url := netip.AddrPortFrom(g.record.Address, uint16(g.record.LinkPort))
	direct, err := g.startServer(ctx, "direct", firstPort+1, fmt.Sprint("VKUBELET_GATEWAY_URL=", url), "VKUBELET_GATEWAY_KUBELET_API=false")
	if err != nil {
		return err
	}
	say("gateway: measuring streams")
	if err := g.measureStreams(ctx, usual, t, upload, download, firstByte); err != nil {
		return err
	}
	if err := g.measureStreams(ctx, direct, t, directUpload, directDownload, directFirstByte); err != nil {
		return err
	}

	say("gateway: linking %d nodes", g.links)
	servers, ours := []server{usual, direct}, t.Samples[vkubelet]
	for i := len(servers); i < serverCount; i++ {
		another, err := g.startServer(ctx, fmt.Sprint("usual-", i), firstPort+i)
		if err != nil {
			return err
		}
		servers = append(servers, another)
	}
	kubeletAPIs, err := g.startLinkedMocks(ctx, g.links-len(servers))
	if err != nil {
		return err
	}
	awaitService := func(ctx context.Context) error { return g.awaitService(ctx, servers, kubeletAPIs) }
	if err := errors.Join(awaitService(ctx), recordPeak(ours, linkedMemory)); err != nil {
		return err
	}
	say("gateway: keeping %d connections busy", g.connections)
	if err := errors.Join(g.keepBusy(ctx, servers), recordPeak(ours, peakMemory)); err != nil {
		return err
	}
	say("gateway: restarting it")
	crash := func(_ context.Context, old procfs.Proc) error { return syscall.Kill(old.PID, syscall.SIGKILL) }
	if err := g.measureRestart(ctx, crash, awaitService, ours, afterCrash); err != nil {
		return err
	}
	return g.measureRestart(ctx, g.deleteGatewayPod, awaitService, ours, afterDeletion)
}

func (g *gatewayBench) measureStreams(ctx context.Context, s server, t *table, up, down, first measure) error {
	forwarder, err := g.portForward(ctx, s)
	if err != nil {
		return err
	}
	defer forwarder.stop()
	ctx, cancel := context.WithTimeout(ctx, g.stepPatience)
	defer cancel()
	size := int64(g.stream) << 20
	for range g.rounds {
		for name, address := range map[string]string{vkubelet: s.service, kubectl: s.forwarded} {
			for m, e := range map[measure]exchange{up: {Up: size, Down: 1}, down: {Down: size}} {
				took, err := e.timeAt(ctx, address)
				if err != nil {
					return err
				}
				t.Samples[name].add(m, float64(g.stream)/took.Seconds())
			}
			for range firstBytes {
				took, err := exchange{Down: 1}.timeAt(ctx, address)
				if err != nil {
					return err
				}
				t.Samples[name].add(first, milliseconds(took))
			}
		}
	}
	return nil
}

// startLinkedMocks returns the addresses that the gateway gave the nodes.
func (g *gatewayBench) startLinkedMocks(ctx context.Context, count int) (addresses []string, err error) {
	const name = "mock"
	nodes := numbered(name, count)
	env := []string{"VKUBELET_PROVIDER=mock", "VKUBELET_GATEWAY=true", fmt.Sprint("VKUBELET_NODE_COUNT=", count)}
	if err := g.keep(g.startVkubelet(ctx, name, nodes, controlplane.Admin(), env)); err != nil {
		return nil, err
	}
	atGateway := v1.NodeAddress{Type: v1.NodeInternalIP, Address: g.record.Address.String()}
	for _, name := range nodes {
		if err := g.eventually(ctx, "the gateway's port of "+name, func(ctx context.Context) error {
			node, err := g.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			if !slices.Contains(node.Status.Addresses, atGateway) {
				return fmt.Errorf("its addresses are %v", node.Status.Addresses)
			}
			addresses = append(addresses, netip.AddrPortFrom(g.record.Address, uint16(node.Status.DaemonEndpoints.KubeletEndpoint.Port)).String())
			return nil
		}); err != nil {
			return nil, err
		}
	}
	return addresses, nil
}

// awaitService returns once each Service and each kubelet API has answered through the gateway.
func (g *gatewayBench) awaitService(ctx context.Context, servers []server, kubeletAPIs []string) error {
	// The handshake is the node's own answer, and nothing is sent.
	dialer := tls.Dialer{NetDialer: impatientDialer(), Config: &tls.Config{InsecureSkipVerify: true}}
	return inParallel(ctx, len(servers)+len(kubeletAPIs), func(ctx context.Context, i int) error {
		if i < len(servers) {
			return g.awaitTraffic(ctx, servers[i].service)
		}
		address := kubeletAPIs[i-len(servers)]
		return g.eventually(ctx, "the kubelet API at "+address, func(ctx context.Context) error {
			conn, err := dialer.DialContext(ctx, "tcp", address)
			if err != nil {
				return err
			}
			return conn.Close()
		})
	})
}

func (g *gatewayBench) keepBusy(ctx context.Context, servers []server) error {
	ctx, cancel := context.WithTimeout(ctx, g.stepPatience)
	defer cancel()
	conns := make([]net.Conn, g.connections)
	defer func() {
		for _, conn := range conns {
			if conn != nil {
				_ = conn.Close()
			}
		}
	}()
	if err := inParallel(ctx, len(conns), func(ctx context.Context, i int) (err error) {
		if conns[i], err = dial(ctx, servers[i%len(servers)].service); err != nil {
			return err
		}
		return exchange{Down: 1}.over(ctx, conns[i])
	}); err != nil {
		return err
	}
	busy, ctx := errgroup.WithContext(ctx)
	for _, conn := range conns {
		busy.Go(func() (err error) {
			for i := 0; i < messages && err == nil; i++ {
				err = exchange{Up: messageSize, Down: messageSize}.over(ctx, conn)
			}
			return err
		})
	}
	return busy.Wait()
}

// recordPeak takes the kernel's high-water mark, which misses no moment.
func recordPeak(into samples, m measure) error {
	process, err := gatewayProcess()
	if err != nil {
		return err
	}
	status, err := process.NewStatus()
	into.add(m, float64(status.VmHWM)/(1<<20))
	return err
}

func (g *gatewayBench) deleteGatewayPod(ctx context.Context, _ procfs.Proc) error {
	return g.client.CoreV1().Pods(gateway.DefaultNamespace).Delete(ctx, g.record.Pod, metav1.DeleteOptions{})
}

func (g *gatewayBench) measureRestart(ctx context.Context, end func(context.Context, procfs.Proc) error, awaitService func(context.Context) error, into samples, m measure) error {
	old, err := gatewayProcess()
	if err != nil {
		return err
	}
	if err := end(ctx, old); err != nil {
		return err
	}
	var began time.Time
	// An answer counts only once the old one cannot have given it.
	if err := g.eventually(ctx, "a new gateway to replace the old", func(context.Context) error {
		running, err := gatewayProcesses()
		if began.IsZero() && slices.ContainsFunc(running, func(p procfs.Proc) bool { return p.PID != old.PID }) {
			began = time.Now()
		}
		if began.IsZero() || len(running) != 1 {
			return errors.Join(fmt.Errorf("%d are running", len(running)), err)
		}
		return nil
	}); err != nil {
		return err
	}
	err = awaitService(ctx)
	into.add(m, time.Since(began).Seconds())
	return err
}
