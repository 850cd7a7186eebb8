package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/agent/gates"
	"github.com/vkubelet/vkubelet/agent/pods"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

// A watch that has not synced within syncTimeout is reported.
const syncTimeout, syncCheckPeriod = 5 * time.Second, 5 * time.Millisecond

// servedNode joins the parts that serve the Node, or the mock provider's several, and is their provider.Observer.
type servedNode struct {
	*agent
	client *kube.Client
	ip     netip.Addr
	events *kube.Events
	nodes  *node.Group
	inputs *inputs.Resolver
	pods   *pods.Controller

	provider provider.Provider
	port     int32
	// startGates launches the controllers that prepareGates made.
	startGates func()
}

func (n *servedNode) PodChanged(uid types.UID) { n.pods.PodChanged(uid) }
func (n *servedNode) NodeChanged()             { n.nodes.ProviderChanged() }
func (n *servedNode) Event(event provider.Event) {
	n.events.Recorder(event.Pod.Spec.NodeName).Pod(event)
}

func (a *agent) newNode(client *kube.Client, server kube.Server, events *kube.Events) *servedNode {
	config := a.Config
	settings := config.NodeSettings()
	if !settings.IP.IsValid() {
		settings.IP = server.LocalIP
		if settings.IP.IsLoopback() {
			a.Log.Warn("the Node's address is a loopback one; unless the API server runs on this host, set VKUBELET_NODE_IP", "ip", settings.IP)
		}
	}
	settings.AgentID, settings.ServerVersion = config.AgentID(a.state.AgentID(), settings.IP), server.Version

	n := &servedNode{agent: a, client: client, ip: settings.IP, events: events}
	names := config.NodeNames()
	options := make([]node.Options, len(names))
	for i, name := range names {
		options[i] = n.nodeOptions(settings, name)
	}
	n.nodes = node.NewGroup(client, options)
	podAPIServer := client.URL
	if config.PodAPIServer != "" {
		podAPIServer = config.PodAPIServer.URL()
	}
	n.inputs = inputs.New(inputs.Options{
		Client:            client,
		Node:              n.nodes.Node,
		APIServer:         podAPIServer,
		ReachesClusterIPs: n.nodes.First().ReachesClusterIPs,
		Changed:           n.PodChanged,
		Event:             n.Event,
		Log:               a.Log,
	})
	var podInputs pods.Inputs = n.inputs
	if config.Kind.Capabilities.Simulated {
		podInputs = noInputs{}
	}
	n.pods = pods.New(pods.Options{
		Client:         client,
		NodeNames:      names,
		Trim:           config.Kind.TrimPod,
		Namespace:      config.Namespace,
		Workers:        config.PodSyncWorkers,
		Resync:         config.ResyncPeriod,
		AwaitRoom:      !config.Kind.Capabilities.NoQueue,
		SkipDaemonPods: !config.Kind.Capabilities.DaemonSetPods,
		Taint:          settings.Taint,
		Node:           n.nodes.Node,
		RereadNode:     n.nodes.Reread,
		Inputs:         podInputs,
		Event:          n.Event,
		Log:            a.Log,
	})
	return n
}

// noInputs is for a provider that reads none. It saves a second copy of each pod.
type noInputs struct{}

func (noInputs) For(*v1.Pod) provider.Inputs { return nil }
func (noInputs) Release(types.UID)           {}

func (n *servedNode) nodeOptions(settings node.Settings, name string) node.Options {
	settings.Name = name
	recorder := n.events.Recorder(name)
	options := node.Options{
		Settings: settings,
		Client:   n.client.Heartbeat,
		Lease:    n.Config.NodeLease,
		Event:    recorder.Node,
		Changed:  func() { n.pods.NodeChanged(name) },
		Log:      n.Log,
	}
	if n.Config.NodeCount > 1 {
		options.Client, options.Log = n.client.ManyHeartbeats, n.Log.With("member", name)
		// The five routine events of each start would be most of the agent's writes.
		options.Event = func(kind, reason, message string) {
			if kind == v1.EventTypeWarning {
				recorder.Node(kind, reason, message)
			}
		}
	}
	return options
}

func (n *servedNode) syncWatches(ctx context.Context) error {
	n.launch("Node watch", n.nodes.Watch)
	n.launch("Service watch", n.inputs.Run)
	n.launch("pod watch", n.pods.Watch)

	for _, w := range []struct {
		of     string
		synced func() bool
	}{{"the Node", n.nodes.HasSynced}, {"Services", n.inputs.HasSynced}, {"the node's pods", n.pods.HasSynced}} {
		if err := n.awaitSync(ctx, w.of, w.synced); err != nil {
			return err
		}
	}
	return nil
}

func (n *servedNode) awaitSync(ctx context.Context, of string, synced func() bool) error {
	return kube.Await(ctx, n.Log, "the watch of "+of, func(ctx context.Context) error {
		done := func(context.Context) (bool, error) { return synced(), nil }
		if wait.PollUntilContextTimeout(ctx, syncCheckPeriod, syncTimeout, true, done) != nil {
			return errors.New("the API server has not sent its first list")
		}
		return nil
	})
}

func (n *servedNode) adoptPods(ctx context.Context) error {
	err := n.state.Bind()
	if err != nil {
		return err
	}
	host := provider.Host{
		NodeName:  n.Config.NodeName,
		ClusterID: string(n.Config.ClusterID),
		Journal:   podsync.Journal{Client: n.client.CoreV1()},
		NodeIP:    n.ip.String(),
		PodCIDRs:  n.nodes.First().PodCIDRs,
		Pods:      n.pods.Pods,
		Services:  n.inputs.Services,
		StateDir:  n.state.Path(),
		Log:       n.Log,
		Observer:  n,
	}
	if second := n.Config.NodeSecondIP; second.IsValid() {
		host.NodeSecondIP = second.String()
	}
	if host.ClusterID == "" && n.Config.Kind.Capabilities.NeedsClusterID {
		err = kube.Await(ctx, n.Log, "the Service that identifies this cluster", func(context.Context) (err error) {
			host.ClusterID, err = n.inputs.ClusterID()
			return err
		})
		if err != nil {
			return err
		}
	}
	if n.provider, err = n.Config.ProviderSettings.Open(ctx, host); err != nil {
		return fmt.Errorf("cannot open the %s provider: %w", n.Config.Provider, err)
	}
	n.launch(n.Config.Provider+" provider", n.provider.Run)
	if err := n.nodes.Describe(ctx, n.provider); err != nil {
		return err
	}
	return kube.Await(ctx, n.Log, "the provider's pods", func(ctx context.Context) error { return n.pods.Adopt(ctx, n.provider) })
}

func (n *servedNode) prepareGates(ctx context.Context) (err error) {
	n.startGates, err = gates.Prepare(ctx, gates.Node{
		Config: n.Config, Client: n.client, IP: n.ip, Nodes: n.nodes, Events: n.events, Provider: n.provider, Log: n.Log,
		Launch: n.launch, AwaitSync: n.awaitSync,
	})
	return err
}

// register starts the work on pods only once the Node is this agent's: of two
// agents that found no Node, one loses here.
func (n *servedNode) register(ctx context.Context) error {
	launch := func(run func(context.Context) error) { n.tasks.Go(func() error { return run(n.running) }) }
	if err := n.nodes.Register(ctx, n.port, launch); err != nil {
		return err
	}
	n.launch("pod controller", n.pods.Run)
	n.startGates()
	return n.nodes.PublishMetrics(n.running)
}
