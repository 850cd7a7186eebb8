//go:build linux

package job

import (
	"context"
	"errors"
	"net"
	"reflect"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/setting"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/exports"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor/dns"
)

const (
	// exportLinkTimeout is how long a connection waits for an agent that is away, and exportDialTimeout for its answer.
	exportLinkTimeout = 10 * time.Second
	exportDialTimeout = 40 * time.Second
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
	far.Splice(conn)
	return nil
}
