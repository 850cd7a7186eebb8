package soak

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/yaml"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// podStory is all that is known of one pod.
type podStory struct {
	// last is nil for a pod that came and went while the watch was broken.
	last *v1.Pod
	gone bool
	// seen is when last was.
	seen time.Time
	// finished is when it was first seen to have.
	finished time.Time
	exits    []exit
	logs     []logSample
	runs     map[string][]run
	// lapses are the times at which a container that had been ready ran on, unready.
	lapses   []time.Time
	sessions []session
}

// exit is the end of a container, as the API server first showed it.
type exit struct {
	container string
	// attempt is the restart count that the container had.
	attempt int
	v1.ContainerStateTerminated
	seen time.Time
	// deadline ends the pod's grace period, and is zero unless it was being deleted.
	deadline time.Time
}

type logSample struct {
	container string
	text      string
	// whole says that the run had ended, and final that no other followed it.
	whole, final bool
	// during covers the run's life up to the reading.
	during span
}

func (n *node) watchPods() {
	// Trying again here keeps the informer from backing off, and so from missing much.
	source := &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (list runtime.Object, err error) {
			err = retry(ctx, func() (err error) {
				list, err = n.Pods.List(ctx, metav1.ListOptions{})
				return err
			})
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (w watch.Interface, err error) {
			_ = retry(ctx, func() error {
				if w, err = n.Pods.Watch(ctx, options); utilnet.IsConnectionRefused(err) {
					return err
				}
				return nil
			})
			return w, err
		},
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: source,
		ObjectType:    &v1.Pod{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(obj any) { n.see(obj.(*v1.Pod), false) },
			UpdateFunc: func(_, obj any) { n.see(obj.(*v1.Pod), false) },
			DeleteFunc: func(obj any) {
				if unseen, ok := obj.(cache.DeletedFinalStateUnknown); ok {
					obj = unseen.Obj
				}
				n.see(obj.(*v1.Pod), true)
			},
		},
	})
	go informer.RunWithContext(n.T.Context())
}

func (n *node) see(pod *v1.Pod, gone bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.pod(pod.Name).see(pod, gone, time.Now())
}

func (p *podStory) see(pod *v1.Pod, gone bool, now time.Time) {
	if p.last != nil && pod.DeletionTimestamp == nil {
		was, is := harness.StatusOf(p.last, mainName), harness.StatusOf(pod, mainName)
		if was.Ready && !is.Ready && is.State.Running != nil && is.ContainerID == was.ContainerID {
			p.lapses = append(p.lapses, now)
		}
	}
	p.last, p.gone, p.seen = pod, gone, now
	if p.finished.IsZero() && harness.Finished(pod) {
		p.finished = now
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		for _, end := range []*v1.ContainerStateTerminated{status.LastTerminationState.Terminated, status.State.Terminated} {
			if end == nil || slices.ContainsFunc(p.exits, func(e exit) bool {
				return e.container == status.Name && e.ContainerID == end.ContainerID && e.ExitCode == end.ExitCode && e.Reason == end.Reason
			}) {
				continue
			}
			e := exit{container: status.Name, attempt: int(status.RestartCount), ContainerStateTerminated: *end, seen: p.seen}
			if end.ContainerID != status.ContainerID {
				e.attempt = max(0, e.attempt-1)
			}
			if pod.DeletionTimestamp != nil {
				e.deadline = pod.DeletionTimestamp.Time
			}
			p.exits = append(p.exits, e)
		}
	}
}

// pod needs n.mu.
func (n *node) pod(name string) *podStory {
	if n.pods[name] == nil {
		n.pods[name] = &podStory{}
	}
	return n.pods[name]
}

// livePods returns a story's pods, or all for an empty name.
func (n *node) livePods(story string) (pods []*v1.Pod) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, p := range n.pods {
		if p.last != nil && !p.gone && (story == "" || p.last.Labels[storyLabel] == story) {
			pods = append(pods, p.last)
		}
	}
	return pods
}

// readLogs takes every log that the story's pods have, as kubectl would.
func (s *story) readLogs() {
	for _, pod := range s.livePods(s.name) {
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			// The pod may have moved on, but only to runs that began later.
			since := pod.CreationTimestamp.Time
			if last := status.LastTerminationState.Terminated; last != nil && !last.StartedAt.IsZero() {
				since = last.StartedAt.Time
				s.readLog(pod, true, logSample{container: status.Name, whole: true, during: span{from: since}})
			}
			if status.ContainerID != "" {
				final := harness.Finished(pod)
				s.readLog(pod, false, logSample{container: status.Name, whole: final, final: final, during: span{from: since}})
			}
		}
	}
}

func (s *story) readLog(pod *v1.Pod, previous bool, sample logSample) {
	s.step("read a log of "+pod.Name, func() error {
		kills := s.agentKills.Load()
		text, err := s.Pods.GetLogs(pod.Name, &v1.PodLogOptions{Container: sample.container, Previous: previous}).DoRaw(s.ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		p := s.pod(pod.Name)
		switch {
		case p.gone || p.last.DeletionTimestamp != nil:
			return nil
		case err != nil:
			return fmt.Errorf("%w: %s", err, text)
		case kills != s.agentKills.Load():
			return fmt.Errorf("the agent was killed after %d bytes", len(text))
		}
		sample.text, sample.during.to = string(text), time.Now()
		p.logs = append(p.logs, sample)
		return nil
	})
}

// judgeRound passes a verdict on each pod of the round, and forgets it.
func (n *node) judgeRound() {
	runs, err := n.collectRuns()
	expect.NoError(n.T, err)
	n.mu.Lock()
	defer n.mu.Unlock()
	for name := range runs {
		n.pod(name).runs = runs[name]
	}
	for _, name := range slices.Sorted(maps.Keys(n.pods)) {
		p := n.pods[name]
		if found := judge(p, n.past, &n.tally); len(found) > 0 {
			n.violate("pod %s: %s\nits runs: %+v\n%s%s", name, strings.Join(found, "; "), p.runs, n.past.describe(p.life()), n.describe(p.last))
		}
	}
	clear(n.pods)
}

// describe gives a pod's status, and what the agent and the keeper logged of it.
func (n *node) describe(pod *v1.Pod) string {
	if pod == nil {
		return ""
	}
	status, _ := yaml.Marshal(pod.Status) // It was decoded from the same form.
	var text strings.Builder
	fmt.Fprintf(&text, "deletionTimestamp: %v\nfinalizers: %v\n%s", pod.DeletionTimestamp, pod.Finalizers, status)
	for _, path := range []string{n.Log(), filepath.Join(n.StateDir(), "keeper", "keeper.log")} {
		log, _ := os.ReadFile(path) // A full disk may have left the keeper without one.
		lines := slices.DeleteFunc(slices.Collect(strings.Lines(string(log))), func(line string) bool { return !strings.Contains(line, string(pod.UID)) })
		text.WriteString(strings.Join(lines[max(0, len(lines)-20):], ""))
	}
	return text.String()
}
