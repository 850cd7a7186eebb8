package soak

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// lanes is how many Jobs, Deployments and static pods there are at once, on all nodes.
const lanes = 16

// staticLane is the one in which each node has its static pods.
const staticLane = 1

func TestSoak(t *testing.T) {
	if setup.faults < fewestFaults {
		t.Fatalf("it takes %d faults to have every kind", fewestFaults)
	}
	chosen := providers(t)
	seed := cmp.Or(setup.seed, rand.Uint64N(1e9)+1)
	fmt.Printf("soak: seed %d, %d faults, on %s\n", seed, setup.faults, strings.Join(chosen, " and "))
	began := time.Now()
	var nodes []*node
	for _, provider := range chosen {
		nodes = append(nodes, startNode(t, provider))
	}
	// The first pod brings what all share, such as the bridge.
	ctx, cancel := context.WithTimeout(t.Context(), expect.Patience)
	defer cancel()
	each(nodes, func(n *node) { n.tell(ctx, "first", rand.New(rand.NewPCG(seed, 0)), (*story).firstJob) })
	for _, n := range nodes {
		n.noteEmptyState()
	}

	rounds := schedule(seed, setup.faults, slices.Contains(chosen, containerProvider), ownMachine())
	for i, r := range rounds {
		if t.Failed() {
			break
		}
		play(t, nodes, r)
		for _, n := range nodes {
			n.checkAgentRuns()
			if !t.Failed() {
				n.checkForLeaks()
			}
			n.judgeRound()
		}
		fmt.Printf("soak: round %d of %d (%d faults, %s) ended at %s\n", i+1, len(rounds), len(r.faults), r.name, time.Since(began).Round(time.Second))
	}
	for _, n := range nodes {
		n.summarize(seed)
	}
}

// play churns for as long as the round has faults. Then the workloads must end and go with
// no further restart, which would hide a pod that is stuck.
func play(t *testing.T, nodes []*node, r round) {
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	faulty, calm := context.WithCancel(ctx)
	// No story or exec begins while the API server starts: under churn, on a busy machine, that can take minutes.
	var apiServer sync.RWMutex
	goesOn := func() bool {
		apiServer.RLock()
		defer apiServer.RUnlock()
		return faulty.Err() == nil
	}
	var stories, settled sync.WaitGroup
	for _, n := range nodes {
		for i, kind := range []resident{probedByExec, probedByHTTP, noisy} {
			settled.Add(1)
			stories.Go(func() {
				n.tell(ctx, fmt.Sprintf("r%d-%s", r.number, kind), rand.New(rand.NewPCG(r.seed, lanes+uint64(i))), func(s *story) {
					s.moveIn(kind)
					settled.Done()
					for kind != noisy && !s.stuck && goesOn() {
						s.holdSession()
					}
					<-faulty.Done()
					s.moveOut(kind)
				})
			})
		}
	}
	tooSlow := time.AfterFunc(expect.Patience, giveUp)
	settled.Wait()
	tooSlow.Stop()

	for _, n := range nodes {
		for lane := range lanes / len(nodes) {
			stories.Go(func() {
				random := rand.New(rand.NewPCG(r.seed, uint64(lane)))
				for i := 0; goesOn(); i++ {
					plot := (*story).job
					if lane%3 == 0 {
						plot = (*story).deployment
					} else if lane == staticLane {
						plot = (*story).staticPod
					}
					n.tell(ctx, fmt.Sprintf("r%d-%d-%d", r.number, lane, i), rand.New(rand.NewPCG(random.Uint64(), 0)), plot)
				}
			})
		}
	}

	// Faults of different kinds overlap, but none outlasts the power.
	var underWay [kinds]sync.WaitGroup
	awaitAll := func() {
		for k := range underWay {
			underWay[k].Wait()
		}
	}
	for _, f := range r.faults {
		if t.Failed() {
			break
		}
		time.Sleep(f.after)
		underWay[f.kind].Wait()
		if f.kind == cutPower || f.kind == bootOffline {
			awaitAll()
		}
		if f.midExec {
			underWay[restartAPIServer].Wait()
			awaitSessions(nodes)
		}
		switch f.kind {
		case cutPower:
			sufferTogether(nodes, f.kind, func() { powerCycle(t, nodes, func() { time.Sleep(f.lasts) }) })
		case bootOffline:
			playOfflineBoot(t, nodes, r, f)
		case restartAPIServer:
			underWay[f.kind].Go(func() {
				apiServer.Lock()
				defer apiServer.Unlock()
				sufferTogether(nodes, f.kind, func() { restartControlPlane(t) })
			})
		default:
			underWay[f.kind].Go(func() { each(nodes, func(n *node) { n.suffer(f) }) })
		}
	}
	awaitAll()
	calm()
	defer time.AfterFunc(expect.Patience, giveUp).Stop()
	stories.Wait()
}

func restartControlPlane(t *testing.T) {
	cluster := harness.Suite.Cluster
	cluster.StopAPIServer()
	err := cluster.StartAPIServer(t.Context())
	if err == nil {
		err = cluster.RestartControllers(t.Context())
	}
	if err != nil {
		t.Errorf("the control plane, and not the node, failed: %v", err)
	}
}

func each(nodes []*node, do func(*node)) {
	var all sync.WaitGroup
	for _, n := range nodes {
		all.Go(func() { do(n) })
	}
	all.Wait()
}

func (n *node) summarize(seed uint64) {
	var faults []string
	total := 0
	for k := range kinds {
		if count := len(n.past.faults[k]); count > 0 {
			faults, total = append(faults, fmt.Sprintf("%d %s", count, k)), total+count
		}
	}
	c := n.tally
	fmt.Printf(`soak: %s, seed %d: %d violations
  faults  %d: %s
  pods    %d, with %d runs, of which a power cut ended %d; %d containers that may run only once; %d pods lived through a kill of the agent
  offline %d runs began with no API server
  static  %d versions of static pods ran
  exits   %d true, %d unknown after a keeper's crash or a power cut, %d of containers that never began
  logs    %d lines; %d pods checked strictly, %d of them across a kill of the agent; %d logs could have lost lines, and %d had
  probes  %d pods that had to stay ready
  exec    %d sessions true, %d cut short with the agent or the API server
  leaks   looked for %d times
`, n.provider, seed, n.violations.Load(), total, strings.Join(faults, ", "),
		c.pods, c.runs, c.cutRuns, c.onlyOnce, c.outlivedAgent, c.offlineRuns, n.staticVersions.Load(), c.trueExits, c.unknownExits, c.neverBegan,
		c.lines, c.strictPods, c.strictAcrossKill, c.excusedLogs, c.lossyLogs,
		c.healthyPods, c.trueSessions, c.cutSessions, n.leakChecks)
	if !n.T.Failed() && (c.onlyOnce == 0 || c.trueExits == 0 || c.strictPods == 0 || c.healthyPods == 0 || c.trueSessions == 0 ||
		c.strictAcrossKill < setup.faults/50 || n.staticVersions.Load() == 0 || ownMachine() && c.offlineRuns == 0) {
		n.T.Errorf("too little was checked on %s for the run to count", n.provider)
	}
}
