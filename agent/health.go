package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/node"
)

// newHealth counts as liveness only what a restart could cure.
// An agent that is still waiting to start is alive, and a standby is
// ready while it could take over.
func (a *agent) newHealth() httpapi.Health {
	check := func(name string, whileStarting error, run func(*servedNode) error) httpapi.Check {
		return httpapi.Check{Name: name, Run: func(context.Context) error {
			if n := a.served.Load(); n != nil {
				return run(n)
			}
			if election := a.standby(); election != nil && whileStarting != nil {
				return election.Check()
			}
			return whileStarting
		}}
	}
	starting := errors.New("the agent is starting")
	return httpapi.Health{
		Live: []httpapi.Check{
			check("heartbeat", nil, func(n *servedNode) error { return n.nodes.Check((*node.Controller).CheckLive) }),
			{Name: "pods", Run: func(context.Context) error {
				if s := a.link.standalone.Load(); s != nil {
					return s.pods.CheckLive()
				}
				if n := a.served.Load(); n != nil {
					return n.pods.CheckLive()
				}
				return nil
			}},
		},
		Ready: []httpapi.Check{
			check("started", starting, func(*servedNode) error { return nil }),
			check("api-server", starting, func(n *servedNode) error { return n.nodes.Check((*node.Controller).CheckReach) }),
			check("node", starting, func(n *servedNode) error { return n.nodes.Check((*node.Controller).CheckReady) }),
		},
	}
}

func (a *agent) serveHealth() error {
	if a.Config.MetricsAddr == "" {
		return nil
	}
	listen := func(ctx context.Context) error {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", string(a.Config.MetricsAddr))
		if err != nil {
			return err
		}
		a.Log.Info("serving health checks", "address", listener.Addr().String())
		a.launch("health listener", func(ctx context.Context) error { return httpapi.ServeHealth(ctx, listener, &a.health, a.Metrics) })
		return nil
	}
	err := listen(a.running)
	_, unresolved := errors.AsType[*net.DNSError](err)
	if (unresolved || errors.Is(err, syscall.EADDRNOTAVAIL)) && a.opensOffline() {
		// The address may come with the uplink, for which pods must not wait.
		a.launch("wait for the health listener", func(ctx context.Context) error {
			_ = kube.Await(ctx, a.Log, "the address in VKUBELET_METRICS_ADDR", listen) // The only error is the end of ctx.
			return nil
		})
	} else if err != nil {
		return fmt.Errorf("cannot serve health checks: %w; set VKUBELET_METRICS_ADDR to a free address, or to off", err)
	}
	return nil
}

// status is the line that `systemctl status` shows.
func (a *agent) status() string {
	if election := a.standby(); election != nil {
		if err := election.Check(); err != nil {
			return err.Error()
		}
		return "standing by for node " + a.Config.NodeName
	}
	if s := a.link.standalone.Load(); s != nil {
		return s.status()
	}
	n := a.served.Load()
	if n == nil {
		return "starting"
	}
	if err := cmp.Or(n.nodes.Check((*node.Controller).CheckReach), n.nodes.Check((*node.Controller).CheckReady)); err != nil {
		return fmt.Sprintf("node %s: %v", a.Config.NodeName, err)
	}
	return fmt.Sprintf("node %s is Ready; pods: %d", a.Config.NodeName, len(n.pods.Pods()))
}
