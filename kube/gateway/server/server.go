// Package server is the gateway. It takes the agents' links, and carries connections over them:
// from the API server to a node's kubelet API, from a Service to a pod, and from a pod to a Service.
//
// It keeps nothing on disk. What the next process must know is in the gateway's EndpointSlices.
package server

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
	"github.com/vkubelet/vkubelet/kube/leader"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// A new pod waits out the Lease of one that died, so it must be short for service to be back in 10 seconds.
	leaseDuration, renewDeadline, retryPeriod = 5 * time.Second, 3 * time.Second, 500 * time.Millisecond
	// requestTimeout is for each batch of requests to the API server.
	requestTimeout = 10 * time.Second
	// withdrawTimeout keeps an absent API server from delaying the exit.
	withdrawTimeout = 3 * time.Second
	// windowBudget is by how much the windows of all streams together may grow.
	windowBudget = 32 << 20
	// tidyPeriod is how often the ends of quarantines are acted on.
	tidyPeriod = time.Minute
)

// Settings are the operator's choices.
type Settings struct {
	Pod services.Pod
	// Address is where the API server finds the kubelet ports. If it is not valid, that is the Service's cluster IP.
	Address                netip.Addr
	LinkPort               int32
	KubeletPorts, PodPorts ports.Range
	MaxConnections         int
}

// Options is what New needs.
type Options struct {
	Settings
	Client services.Client
	// Leases' requests must have a time limit.
	Leases coordinationclient.LeasesGetter
	Events *kube.Recorder
	Log    *slog.Logger
}

// Server is one gateway process, which leads or stands by.
type Server struct {
	opts     Options
	key      *gateway.Key
	election *leader.Election

	nodes *kube.Informer[node]
	// nodesChanged follows each change to nodes.
	nodesChanged broadcast
	// watches are nodes, and those that wake the publisher.
	watches []cache.SharedIndexInformer

	handshakes tunnel.Handshakes[netip.Addr]
	links      *links
	budget     *tunnel.Budget
	limiter    *limiter
	metrics    *instruments

	ledger    *ledger
	podPorts  *ports.Pool
	kubelets  *kubeletPorts
	publisher *publisher
	services  *services.Controller

	// serving is true from the first publication of the Record.
	serving atomic.Bool
}

// New sends nothing yet.
func New(opts Options) (*Server, error) {
	key, err := gateway.NewKey()
	if err != nil {
		return nil, err
	}
	s := &Server{opts: opts, key: key, budget: tunnel.NewBudget(windowBudget), limiter: newLimiter(opts.MaxConnections)}
	s.handshakes.Max = maxHandshakes
	namespace, core := opts.Pod.Namespace, opts.Client.CoreV1()
	ownSlices := opts.Client.DiscoveryV1().EndpointSlices(namespace)

	s.election = leader.New(leader.Options{
		Client: opts.Leases, Namespace: namespace, Name: gateway.Name, Log: opts.Log,
		Timings:  leader.Timings{LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod},
		Identity: opts.Pod.Name, UntilReplaced: true,
	})
	s.nodes = kube.NewInformer(kube.ListWatch(opts.Client, core.Nodes(), ""), &v1.Node{}, trimNode, s.nodeChanged)
	s.links = newLinks(func(name string) { s.services.NodeChanged(name) })
	s.ledger = newLedger(ownSlices, opts.Pod.IPs[0], s.election.Confirm)
	s.podPorts = ports.New(ports.Options{Range: opts.PodPorts, Save: s.ledger.saver(podLedgerAnnotation)})
	s.kubelets = newKubeletPorts(kubeletPortsOptions{
		Pool:     ports.New(ports.Options{Range: opts.KubeletPorts, Save: s.ledger.saver(kubeletLedgerAnnotation), Avoid: s.isAdvertised}),
		Listen:   s.Listen,
		IsMember: s.isMember,
		Changed:  func() { s.publisher.wake.Notify() },
		Log:      opts.Log,
	})
	s.publisher = &publisher{
		settings: opts.Settings, key: key.Fingerprint, log: opts.Log,
		services: core.Services(namespace), slices: ownSlices, ledger: s.ledger,
		owners: s.kubelets.owners, confirmLead: s.election.Confirm, wake: kube.NewSignal(),
	}
	s.services = services.New(services.Options{
		Client: opts.Client, Nodes: s, Ports: s.podPorts, Pod: opts.Pod, ConfirmLead: s.election.Confirm, Events: opts.Events, Log: opts.Log,
	})

	wake := func(_, _ *metav1.ObjectMeta) { s.publisher.wake.Notify() }
	s.watches = []cache.SharedIndexInformer{
		s.nodes,
		kube.NewInformer(kube.ListWatch(opts.Client, core.Services(namespace), "metadata.name="+gateway.Name), &v1.Service{}, kube.Identity, wake),
		kube.NewInformer(kube.ListWatch(opts.Client, ownSlices, ""), &discoveryv1.EndpointSlice{}, kube.Identity, wake),
	}
	if s.metrics, err = newInstruments(s); err != nil {
		return nil, err
	}
	return s, nil
}

// Run stands by, and then serves until ctx ends. It returns an error that wraps leader.ErrLost if another gateway takes over.
func (s *Server) Run(ctx context.Context) error {
	// The term outlasts ctx, so that the Lease is held until the endpoints are withdrawn.
	term, endTerm := context.WithCancelCause(context.WithoutCancel(ctx))
	var background sync.WaitGroup
	for _, watch := range s.watches {
		go watch.RunWithContext(term) // an informer may be slow to stop, and the exit need not wait
	}
	go s.services.Watch(term)
	won := make(chan struct{})
	background.Go(func() { endTerm(s.election.Run(term, func() { close(won) })) })

	running, stop := context.WithCancel(term)
	defer stop()
	defer context.AfterFunc(ctx, stop)()
	var err error
	select {
	case <-won:
		err = s.lead(running, term)
	case <-running.Done():
	}
	switch {
	case term.Err() != nil:
		err = context.Cause(term)
	case ctx.Err() != nil:
		err = nil
	}
	endTerm(nil)
	background.Wait()
	s.election.Release()
	return err
}

// lead serves until ctx ends. Then it withdraws the endpoints, unless they are another gateway's because the term is over.
func (s *Server) lead(ctx, term context.Context) error {
	defer s.links.closeAll()
	defer s.kubelets.closeAll()
	defer s.services.Close()
	if err := s.recoverPorts(ctx); err != nil {
		return err
	}
	// A port-forward arrives on loopback, so nothing else may listen there.
	ips := s.opts.Pod.IPs
	if loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1}); !slices.Contains(ips, loopback) {
		ips = append(slices.Clone(ips), loopback)
	}
	listener, err := listen(ips, s.opts.LinkPort, s.opts.Log, s.serveLink)
	if err != nil {
		return fmt.Errorf("cannot take links: %w", err)
	}
	defer listener.Close()

	if err := kube.Await(ctx, s.opts.Log, "the gateway's Service to be written", s.publisher.publish); err != nil {
		return err
	}
	s.serving.Store(true)
	s.opts.Log.Info("serving", "address", s.publisher.address().String(), "linkPort", s.opts.LinkPort)
	s.links.startGrace(s.members)

	ctx, stop := context.WithCancel(ctx)
	var loops sync.WaitGroup
	loops.Go(func() { s.publisher.run(ctx) })
	loops.Go(func() { wait.UntilWithContext(ctx, s.tidy, tidyPeriod) })
	err = s.services.Run(ctx)
	stop()
	loops.Wait()

	if term.Err() == nil {
		leaving, cancel := context.WithTimeout(term, withdrawTimeout)
		defer cancel()
		loops.Go(func() { s.publisher.withdraw(leaving) })
		s.services.Withdraw(leaving)
		loops.Wait()
	}
	return err
}

// recoverPorts listens on the ports of the last gateway, each for the node or pod that had it.
func (s *Server) recoverPorts(ctx context.Context) error {
	synced := func(context.Context) (bool, error) { return s.hasSynced(), nil }
	if err := wait.PollUntilContextCancel(ctx, 20*time.Millisecond, true, synced); err != nil {
		return err
	}
	var published []discoveryv1.EndpointSlice
	if err := kube.Await(ctx, s.opts.Log, "the gateway's Service", func(ctx context.Context) (err error) {
		_, published, err = s.publisher.read(ctx)
		return err
	}); err != nil {
		return err
	}
	ledgers := s.ledger.restore(published)
	owners, err := recordedOwners(published)
	if err := errors.Join(err, s.kubelets.opts.Pool.Restore(ledgers[kubeletLedgerAnnotation]), s.podPorts.Restore(ledgers[podLedgerAnnotation])); err != nil {
		s.opts.Log.Warn("skipping a damaged record of ports", "error", err)
	}
	s.kubelets.restore(owners, s.advertisedPorts())
	s.services.Recover()
	return kube.Await(ctx, s.opts.Log, "the ledger of ports to be written", s.syncLedgers)
}

func (s *Server) syncLedgers(ctx context.Context) error {
	return errors.Join(s.kubelets.opts.Pool.Sync(ctx), s.podPorts.Sync(ctx))
}

// tidy drops rested ports from the ledgers, and has nodes that found no free port ask again.
func (s *Server) tidy(ctx context.Context) {
	if err := s.syncLedgers(ctx); err != nil && ctx.Err() == nil {
		s.opts.Log.Warn("cannot update the ledger of ports", "error", err)
	}
	if s.kubelets.opts.Pool.Free() == 0 {
		return
	}
	for _, name := range s.members() {
		s.links.cutIf(name, func(l *link) bool { return l.hello.KubeletAPI && l.kubeletPort == 0 })
	}
}

func (s *Server) hasSynced() bool {
	return s.services.HasSynced() && !slices.ContainsFunc(s.watches, func(watch cache.SharedIndexInformer) bool { return !watch.HasSynced() })
}

// CheckReady returns nil for a leader that serves, and for a standby that could take over.
func (s *Server) CheckReady() error {
	switch {
	case s.serving.Load():
		return nil
	case !s.hasSynced():
		return errors.New("the gateway has not read the cluster's objects yet")
	case s.election.Leading():
		return errors.New("the gateway has not published its Service yet")
	}
	return s.election.Check()
}
