package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/offline"
	"github.com/vkubelet/vkubelet/agent/pods"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// describePeriod is how often a standalone node looks at its host, whose address may come late.
const describePeriod = 10 * time.Second

// standaloneNode runs pods until the Node is registered: static pods at once, and the last
// known ones if that takes too long. The servedNode then adopts them, as after a restart.
type standaloneNode struct {
	agent    *agent
	provider provider.Provider
	inputs   offline.Inputs
	pods     *pods.Controller

	// node is the last known Node, with the agent's own fields as they are now.
	node              atomic.Pointer[v1.Node]
	reachesClusterIPs atomic.Bool
	providerChanged   kube.Signal
	// resumed says that the agent has gone on without the API server.
	resumed atomic.Bool

	cancel context.CancelFunc
	done   chan struct{}
}

// startStandalone opens the provider, and starts a standaloneNode on it.
func (a *agent) startStandalone(ctx context.Context) error {
	config := a.Config
	a.link.findLocalIP()
	opened, err := a.openProvider(ctx, string(config.ClusterID))
	if err != nil {
		return err
	}
	a.contact.begin()

	s := &standaloneNode{agent: a, provider: opened, providerChanged: kube.NewSignal(), done: make(chan struct{})}
	node := func(string) *v1.Node { return s.node.Load() }
	s.inputs = a.lastKnown.Offline(inputs.Options{
		Node:              node,
		APIServer:         config.APIServerForPods(config.Credentials),
		ReachesClusterIPs: s.reachesClusterIPs.Load,
		Changed:           a.link.PodChanged,
		Event:             a.link.Event,
		Log:               a.Log,
	})
	options := a.podOptions()
	options.Node, options.Inputs, options.Event = node, s.inputs, a.link.Event
	s.pods = pods.New(options)

	running, cancel := context.WithCancel(a.running)
	s.cancel = cancel
	a.link.standalone.Store(s)
	a.launch("standalone pod controller", func(context.Context) error {
		defer close(s.done)
		if err := s.run(running); running.Err() == nil {
			return err
		}
		return nil
	})
	return nil
}

// stop returns once the node makes no more calls of the provider. It stops no pod.
func (s *standaloneNode) stop() {
	s.cancel()
	<-s.done
}

func (s *standaloneNode) run(ctx context.Context) error {
	log := s.agent.Log
	if err := kube.Await(ctx, log, "the provider to describe the node", s.describe); err != nil {
		return err
	}
	if err := kube.Await(ctx, log, "the provider's pods", func(ctx context.Context) error { return s.pods.Adopt(ctx, s.provider) }); err != nil {
		return err
	}
	if s.agent.Config.AwaitsCredentials {
		s.agent.service.Ready()
	}
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { s.follow(ctx); return nil })
	tasks.Go(func() error { return s.pods.Run(ctx) })
	return tasks.Wait()
}

// follow keeps the Node's description fresh, and resumes the pods when it is time.
func (s *standaloneNode) follow(ctx context.Context) {
	resumeCheck, refresh := time.Tick(contactPeriod), time.Tick(describePeriod)
	for {
		resume := false
		select {
		case <-ctx.Done():
			return
		case <-s.providerChanged:
		case <-refresh:
		case <-resumeCheck:
			if resume = s.agent.contact.away() || s.agent.contact.stalled(); !resume {
				continue
			}
		}
		if err := s.describe(ctx); err != nil && ctx.Err() == nil {
			s.agent.Log.Warn("the Node keeps its last description", "error", err)
		}
		if resume && ctx.Err() == nil {
			resumeCheck = nil
			s.resume()
		}
	}
}

func (s *standaloneNode) describe(ctx context.Context) error {
	settings := s.agent.Config.NodeSettings()
	settings.IP = s.agent.link.findLocalIP()
	node, info, err := settings.Describe(ctx, s.provider, s.agent.lastKnown.Node())
	if err != nil {
		return err
	}
	s.reachesClusterIPs.Store(info.ReachesClusterIPs)
	s.node.Store(node)
	s.pods.NodeChanged(settings.Name)
	return nil
}

// resume starts the last known pods that the cluster would have kept on this node.
func (s *standaloneNode) resume() {
	s.resumed.Store(true)
	s.agent.contact.hadOutage.Store(true)
	log := s.agent.Log
	var resumed []*v1.Pod
	for _, pod := range s.unsyncedPods() {
		switch {
		case pod.heldBecause == nil && isUnfinished(pod.KnownPod):
			resumed = append(resumed, pod.last)
		case pod.waits():
			log.Info("pod waits for the API server", "pod", pod.Pod.Namespace+"/"+pod.Pod.Name, "uid", pod.Pod.UID, "reason", pod.heldBecause)
		}
	}
	log.Warn("going on without the API server", "resumedPods", len(resumed))
	s.pods.Resume(resumed)
	// Otherwise `systemctl restart` would hang for as long as the outage lasts.
	s.agent.service.Ready()
}

// unsyncedPod is a pod of the cluster's that the provider knows, and that the standalone controller does not run.
type unsyncedPod struct {
	provider.KnownPod
	// last is the pod as the agent kept it, or nil.
	last *v1.Pod
	// heldBecause is nil if the pod may start with no API server.
	heldBecause error
}

func isUnfinished(p provider.KnownPod) bool { return !p.Terminating && !p.Status.Finished() }

// waits reports whether the pod is down for want of the API server.
func (p unsyncedPod) waits() bool {
	// A container in back-off will be restarted by the provider itself.
	goesOn := func(c v1.ContainerStatus) bool {
		return c.State.Running != nil || c.State.Waiting != nil && c.State.Waiting.Reason == "CrashLoopBackOff"
	}
	return isUnfinished(p.KnownPod) && !slices.ContainsFunc(slices.Concat(p.Status.InitContainers, p.Status.Containers), goesOn)
}

// unsyncedPods goes by the provider's records, so that a pod which it has forgotten never runs a second time.
func (s *standaloneNode) unsyncedPods() []unsyncedPod {
	store := s.agent.lastKnown
	kept, running := byUID(store.Pods()), byUID(s.pods.Pods())
	// The API server may have listed the node's pods before it fell silent.
	var clusterPods map[types.UID]*v1.Pod
	if n := s.agent.link.node.Load(); n != nil {
		clusterPods = byUID(n.pods.Pods())
	}
	var unsynced []unsyncedPod
	for _, known := range provider.KnownPods(s.provider) {
		if running[known.Pod.UID] != nil || podspec.IsStatic(known.Pod) {
			continue
		}
		pod := unsyncedPod{KnownPod: known, last: kept[known.Pod.UID]}
		if pod.last != nil {
			pod.heldBecause = store.WhyHeld(pod.last)
		} else if pod.heldBecause = store.WhyHeld(known.Pod); pod.heldBecause == nil {
			pod.heldBecause = errors.New("the agent has no record of it")
		}
		if clusterPods != nil && (clusterPods[known.Pod.UID] == nil || clusterPods[known.Pod.UID].DeletionTimestamp != nil) {
			pod.heldBecause = errors.New("it has been deleted")
		}
		unsynced = append(unsynced, pod)
	}
	return unsynced
}

func byUID(pods []*v1.Pod) map[types.UID]*v1.Pod {
	found := make(map[types.UID]*v1.Pod, len(pods))
	for _, pod := range pods {
		found[pod.UID] = pod
	}
	return found
}

// allPods returns the pods that the node runs, and those that it holds.
func (s *standaloneNode) allPods() []*v1.Pod {
	all := s.pods.Pods()
	for _, pod := range s.unsyncedPods() {
		var reason string
		if pod.waits() && pod.heldBecause != nil {
			reason = pod.heldBecause.Error()
		}
		all = append(all, pods.Show(pod.KnownPod, pod.last, reason))
	}
	return all
}

// status is for `systemctl status`.
func (s *standaloneNode) status() string {
	if !s.resumed.Load() && !s.agent.Config.AwaitsCredentials {
		return "starting"
	}
	return fmt.Sprintf("node %s is offline; pods: %d", s.agent.Config.NodeName, len(s.pods.Pods()))
}
