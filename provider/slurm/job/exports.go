//go:build linux

package job

import (
	"context"
	"errors"
	"io"
	"net"
	"reflect"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/exports"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/dns"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

const (
	// exportLinkTimeout is how long a connection waits for an agent that is away, and exportDialTimeout for its answer.
	exportLinkTimeout = 10 * time.Second
	exportDialTimeout = 40 * time.Second

	// The kernel doubles readBuffer, to what a socket starts with.
	readBuffer, maxUnsent = 64 << 10, 16 << 10
)

// serveExports lets the pod reach the Services of each Manifest. It returns the name servers that know them, if any.
func (p *podProcess) serveExports(ctx context.Context, first *spool.Manifest) (clusterDNS []string) {
	warn := func(why string) {
		p.reports.addEvent(provider.Event{Warning: true, Reason: exports.ReasonUnreachable, Message: "The pod cannot reach the cluster's Services: " + why})
	}
	switch {
	case first.Exports == nil:
		warnOnce := sync.OnceFunc(func() { warn("its job began before the node's pods could. A new pod will") })
		go p.followExports(ctx, nil, func(*spool.Exports) { warnOnce() })
		return nil
	case p.setup.HostNetwork:
		warn("it is on the compute node's network, where the node's other users could reach them too")
		return nil
	}
	server, err := exports.Start(ctx, exports.Options{
		Namespace: first.Pod.Namespace, Domain: first.Site.ClusterDomain,
		Upstream: dns.Options{ResolvConfPath: setting.Path(p.setup.ResolvConf)}.HostServers(),
		Carry:    p.carry, Event: p.reports.addEvent, Log: p.log,
	})
	if err != nil {
		warn("this compute node refuses what that takes: " + err.Error())
		return nil
	}
	server.Set(ctx, first.Exports.Services)
	go p.followExports(ctx, first.Exports, func(next *spool.Exports) { server.Set(ctx, ptr.Deref(next, spool.Exports{}).Services) })
	return []string{egress.NameServerIP}
}

// followExports calls changed whenever a Manifest brings others than the last.
func (p *podProcess) followExports(ctx context.Context, last *spool.Exports, changed func(*spool.Exports)) {
	for {
		manifest, replaced := p.manifests.latest.watch()
		if !reflect.DeepEqual(manifest.Exports, last) {
			last = manifest.Exports
			changed(last)
		}
		select {
		case <-replaced:
		case <-ctx.Done():
			return
		}
	}
}

// carry passes a connection of the pod's to the agent.
func (p *podProcess) carry(ctx context.Context, conn net.Conn, service types.NamespacedName, port int32) error {
	var agent *link.Agent
	if !p.uplink.state.await(ctx, exportLinkTimeout, func(state linkState) bool {
		agent = state.agent
		return agent != nil
	}) {
		return errors.New("the agent is away")
	}
	ctx, cancel := context.WithTimeout(ctx, exportDialTimeout)
	defer cancel()
	far, err := agent.DialExport(ctx, service, port)
	if err != nil {
		return err
	}
	limitBuffers(conn)
	far.Splice(conn)
	return nil
}

// DialPod implements provider.ServiceDialer.
func (p servedPod) DialPod(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	p.beforeDialPod()
	conn, err := p.Supervisor.DialPod(ctx, uid, port)
	limitBuffers(conn)
	return conn, err
}

// reusePorts is needed as all of a Service's clients come from the pod's one address. If each connection kept
// its port for the minute of TIME_WAIT, there could be no more than 470 a second.
func (p *podProcess) reusePorts() {
	if p.setup.HostNetwork {
		return
	}
	if err := sysctls.Write("net.ipv4.tcp_tw_reuse", "1"); err != nil {
		p.log.Warn("many short connections from Services may use up the pod's ports", "error", err)
	}
}

// limitBuffers keeps the kernel from holding megabytes of the pod's memory for a connection that is stalled.
// A small send buffer would stall a fast one too, as a segment has 64 KiB here.
func limitBuffers(conn io.Closer) {
	socket, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	// These fail only on a socket that is closed.
	_ = socket.SetReadBuffer(readBuffer)
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent) })
	}
}
