package agent

import (
	"context"
	"errors"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/agent/gates"
	"github.com/vkubelet/vkubelet/agent/pods"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/link"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/kube/storage"
	"github.com/vkubelet/vkubelet/provider"
)

// A watch that has not synced within syncTimeout is reported.
const syncTimeout, syncCheckPeriod = 5 * time.Second, 5 * time.Millisecond

// servedNode holds the parts that serve the Node, or the several of a provider with ManyNodes.
type servedNode struct {
	agent   *agent
	client  *kube.Client
	ip      netip.Addr
	events  *kube.Events
	journal provider.Journal
	nodes   *node.Group
	inputs  *inputs.Resolver
	pods    *pods.Controller
	// fallback is nil unless the provider opened offline.
	fallback *fallbackInputs
	// storage is nil unless the provider declares VolumeClaims.
	storage *storage.Controller
	// gateway is nil without VKUBELET_GATEWAY, and exports unless the provider's pods reach Services through it.
	gateway *link.Group
	exports *link.Exports

	// port is the kubelet API's.
	port int32
	// startGates launches the controllers that prepareGates made.
	startGates func()
}

func (n *servedNode) recordEvent(event provider.Event) {
	n.events.Recorder(event.Pod.Spec.NodeName).Pod(event)
}

func (a *agent) newNode(client *kube.Client, server kube.Server, events *kube.Events) (*servedNode, error) {
	config := a.Config
	settings := config.NodeSettings()
	if !settings.IP.IsValid() {
		settings.IP = server.LocalIP
		if settings.IP.IsLoopback() {
			a.Log.Warn("the Node's address is a loopback one; unless the API server runs on this host, set VKUBELET_NODE_IP", "address", settings.IP)
		}
	}
	settings.AgentID, settings.ServerVersion = config.AgentID(a.state.AgentID(), settings.IP), server.Version
	var key *gateway.Key
	if config.Gateway {
		var err error
		if key, err = gateway.NewKey(); err != nil {
			return nil, err
		}
		settings.GatewayKey, settings.KeepGatewayEndpoint = key.Fingerprint, config.GatewayKubeletAPI
	}

	n := &servedNode{agent: a, client: client, ip: settings.IP, events: events, journal: podsync.Journal{Client: client.CoreV1()}}
	names := config.NodeNames()
	options := make([]node.Options, len(names))
	for i, name := range names {
		options[i] = n.nodeOptions(settings, name)
	}
	options[0].CSIChanged = n.csiChanged
	n.nodes = node.NewGroup(client, options)
	if config.Kind.Capabilities.VolumeClaims {
		n.prepareStorage(names[0])
	}
	inputOptions := inputs.Options{
		Client:            client,
		Node:              n.nodes.Node,
		APIServer:         config.APIServerForPods(client.Credentials),
		ReachesClusterIPs: n.nodes.First().ReachesClusterIPs,
		Changed:           a.link.PodChanged,
		ServiceChanged:    n.serviceChanged,
		Event:             n.recordEvent,
		Log:               a.Log,
	}
	n.inputs = inputs.New(inputOptions)
	podOptions := a.podOptions()
	podOptions.Client, podOptions.Event = client, n.recordEvent
	podOptions.WithholdIPs = config.GatewayHostPods
	podOptions.Node, podOptions.RereadNode = n.nodes.Node, n.nodes.Reread
	switch {
	case config.Kind.Capabilities.Simulated:
		podOptions.Inputs = noInputs{}
	case a.lastKnown != nil:
		podOptions.Inputs = a.lastKnown.Recording(n.inputs)
	default:
		podOptions.Inputs = n.inputs
	}
	if s := a.link.standalone.Load(); s != nil {
		n.fallback = &fallbackInputs{
			cluster: podOptions.Inputs, lastKnown: a.lastKnown.Offline(inputOptions), store: a.lastKnown,
			provider: s.provider, away: a.contact.away, changed: a.link.PodChanged, log: a.Log,
		}
		podOptions.Inputs = n.fallback
	}
	n.pods = pods.New(podOptions)
	if config.Gateway {
		n.prepareGateway(key, options)
	}
	return n, nil
}

// podOptions returns what the pod controller is given with or without an API server.
func (a *agent) podOptions() pods.Options {
	config := a.Config
	options := pods.Options{
		NodeNames:      config.NodeNames(),
		Trim:           config.Kind.TrimPod,
		Namespace:      config.Namespace,
		Workers:        config.PodSyncWorkers,
		Resync:         config.ResyncPeriod,
		AwaitRoom:      !config.Kind.Capabilities.NoQueue,
		SkipDaemonPods: !config.Kind.Capabilities.DaemonSetPods,
		Taint:          config.NodeSettings().Taint,
		Log:            a.Log,
	}
	if config.Kind.Capabilities.HostLocal {
		options.AfterOutage = a.contact.hadOutage.Load
		options.StaticPods = a.staticPods.Pods
	}
	return options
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
		Lease:    n.agent.Config.NodeLease,
		Event:    recorder.Node,
		Changed: func() {
			n.pods.NodeChanged(name)
			n.rememberNode()
		},
		Reconnected: n.agent.reconnected,
		Registered:  func() { n.registered(name) },
		Log:         n.agent.Log,
	}
	if n.agent.Config.NodeCount > 1 {
		options.Client, options.Log = n.client.ManyHeartbeats, n.agent.Log.With("member", name)
		// With many Nodes, the five Normal events of each one's start would be most of the agent's writes.
		options.Event = func(kind, reason, message string) {
			if kind == v1.EventTypeWarning {
				recorder.Node(kind, reason, message)
			}
		}
	}
	return options
}

// rememberNode keeps the Node for a boot with no API server.
func (n *servedNode) rememberNode() {
	if store := n.agent.lastKnown; store != nil {
		store.SetNode(n.nodes.First().Node())
	}
}

func (n *servedNode) syncWatches(ctx context.Context) error {
	n.agent.launch("Node watch", n.nodes.Watch)
	n.agent.launch("Service watch", n.inputs.Run)
	n.agent.launch("pod watch", n.pods.Watch)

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
	return kube.Await(ctx, n.agent.Log, "the watch of "+of, func(ctx context.Context) error {
		done := func(context.Context) (bool, error) { return synced(), nil }
		if wait.PollUntilContextTimeout(ctx, syncCheckPeriod, syncTimeout, true, done) != nil {
			return errors.New("the API server has not sent its first list")
		}
		return nil
	})
}

func (n *servedNode) claim(ctx context.Context) error {
	n.agent.contact.claiming.Store(true)
	defer n.agent.contact.claiming.Store(false)
	return n.nodes.Claim(ctx)
}

// adoptPods opens the provider, unless it opened offline, and takes over what it runs.
func (n *servedNode) adoptPods(ctx context.Context) error {
	a := n.agent
	a.link.connect(n)
	clusterID, err := n.clusterID(ctx)
	if err != nil {
		return err
	}
	opened, err := a.openProvider(ctx, clusterID)
	if err != nil {
		return err
	}
	if err := n.nodes.Describe(ctx, opened); err != nil {
		return err
	}
	return kube.Await(ctx, a.Log, "the provider's pods", func(ctx context.Context) error { return n.pods.Adopt(ctx, opened) })
}

func (n *servedNode) clusterID(ctx context.Context) (string, error) {
	config := n.agent.Config
	id := string(config.ClusterID)
	if id != "" || !config.Kind.Capabilities.NeedsClusterID {
		return id, nil
	}
	err := kube.Await(ctx, n.agent.Log, "the Service that identifies this cluster", func(context.Context) (err error) {
		id, err = n.inputs.ClusterID()
		return err
	})
	return id, err
}

func (n *servedNode) prepareGates(ctx context.Context) (err error) {
	n.startGates, err = gates.Prepare(ctx, gates.Node{
		Config: n.agent.Config, Client: n.client, IP: n.ip, Nodes: n.nodes, Events: n.events, Provider: n.agent.openedProvider(), Log: n.agent.Log,
		Launch: n.agent.launch, AwaitSync: n.awaitSync,
	})
	return err
}

// register starts the work on pods only once the Node is this agent's: of two
// agents that found no Node, one loses here.
func (n *servedNode) register(ctx context.Context) error {
	launch := func(run func(context.Context) error) { n.agent.tasks.Go(func() error { return run(n.agent.running) }) }
	if err := n.nodes.Register(ctx, n.port, launch); err != nil {
		return err
	}
	n.rememberNode()
	if standalone := n.agent.link.standalone.Load(); standalone != nil {
		standalone.stop()
		n.agent.link.standalone.Store(nil)
		down := n.fallback.podsDown()
		n.agent.launch("fallback on the last known inputs", func(ctx context.Context) error {
			n.fallback.run(ctx, down)
			n.agent.contact.ended.Store(true)
			return nil
		})
	}
	n.agent.launch("pod controller", n.pods.Run)
	n.startGates()
	return n.nodes.PublishMetrics(n.agent.running)
}
